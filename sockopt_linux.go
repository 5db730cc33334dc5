package verbline

import (
	"errors"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// boundToDevice reports whether a socket is tied to one interface or VRF.
func boundToDevice(socket syscall.RawConn) (bound bool) {
	_ = socket.Control(func(fd uintptr) {
		name, err := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		bound = err == nil && name != ""
	})
	return bound
}

// onlyIPv6 reports whether a socket is an IPv6 one that takes no IPv4.
func onlyIPv6(socket syscall.RawConn) bool { return isSet(socket, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) }

// reusesPort reports whether a socket shares its port with others by SO_REUSEPORT.
func reusesPort(socket syscall.RawConn) bool {
	return isSet(socket, unix.SOL_SOCKET, unix.SO_REUSEPORT)
}

func isSet(socket syscall.RawConn, level, option int) (set bool) {
	_ = socket.Control(func(fd uintptr) {
		value, err := unix.GetsockoptInt(int(fd), level, option)
		set = err == nil && value != 0
	})
	return set
}

// inOtherNamespace reports whether a listening socket belongs to another network
// namespace than the one in which the fast paths would listen.
func inOtherNamespace(socket syscall.RawConn) bool {
	answer := make(chan bool)
	go func() { // the caller's own thread may have entered the socket's namespace
		other := false
		_ = socket.Control(func(fd uintptr) { other = !inThreadNamespace(int(fd)) })
		answer <- other
	}()
	return <-answer
}

func inThreadNamespace(socket int) bool {
	cookie, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return listedInProc(socket)
	}
	fresh, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return listedInProc(socket)
	}
	defer unix.Close(fresh)
	own, _ := unix.GetsockoptUint64(fresh, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return own == cookie
}

// listedInProc serves kernels before 5.14. It looks for a socket's inode in the lists
// of this thread's namespace, and reports true if it cannot read any of them.
func listedInProc(socket int) bool {
	var stat unix.Stat_t
	_ = unix.Fstat(socket, &stat)
	inode, readable := strconv.FormatUint(stat.Ino, 10), false
	for list, column := range map[string]int{"tcp": 9, "tcp6": 9, "unix": 6} {
		text, err := os.ReadFile("/proc/thread-self/net/" + list)
		readable = readable || err == nil
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > column && fields[column] == inode {
				return true
			}
		}
	}
	return !readable
}

// reservePort binds addr without listening, and fills in its port if that is 0.
func reservePort(addr *net.TCPAddr, v6only bool) (release func(), err error) {
	family, at := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: addr.Port, Addr: addr.AddrPort().Addr().As16(), ZoneId: zoneIndex(addr.Zone)})
	if ip := addr.IP.To4(); ip != nil {
		family, at = unix.AF_INET, &unix.SockaddrInet4{Port: addr.Port, Addr: [4]byte(ip)}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	release = func() { _ = unix.Close(fd) }
	if only := 0; family == unix.AF_INET6 {
		if v6only {
			only = 1
		}
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, only)
	}
	if err = unix.Bind(fd, at); errors.Is(err, unix.EADDRINUSE) {
		// SO_REUSEADDR gets past connections in TIME_WAIT; left on, it would let a listener in.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		err = unix.Bind(fd, at)
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0)
	}
	if err == nil {
		at, err = unix.Getsockname(fd)
	}
	if err != nil {
		release()
		return nil, os.NewSyscallError("bind", err)
	}
	switch at := at.(type) {
	case *unix.SockaddrInet4:
		addr.Port = at.Port
	case *unix.SockaddrInet6:
		addr.Port = at.Port
	}
	return release, nil
}

func zoneIndex(zone string) uint32 {
	index, err := strconv.Atoi(zone)
	if err != nil && zone != "" {
		if named, err := net.InterfaceByName(zone); err == nil {
			index = named.Index
		}
	}
	return uint32(index)
}

// hasBacklog reports whether a connection waits at a listening socket.
func hasBacklog(s socket) (waits bool) {
	if raw, err := s.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			waits = n > 0
		})
	}
	return waits
}
