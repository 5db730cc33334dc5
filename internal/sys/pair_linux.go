package sys

import (
	"errors"
	"net"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SocketPair returns two connected stream sockets that do not block: a TCP
// connection on the loopback interface, or else a pair of Unix sockets.
func SocketPair(tcp bool) ([2]int, error) {
	if !tcp {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return pair, os.NewSyscallError("socketpair", err)
	}
	return loopbackPair()
}

func loopbackPair() (pair [2]int, _ error) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return pair, err
	}
	defer listener.Close()
	dialed, err := net.DialTimeout("tcp4", listener.Addr().String(), time.Second)
	if err != nil {
		return pair, err
	}
	defer dialed.Close()
	accepted, err := listener.AcceptTCP()
	if err != nil {
		return pair, err
	}
	defer accepted.Close()
	if accepted.RemoteAddr().String() != dialed.LocalAddr().String() {
		return pair, errors.New("another process connected to the loopback socket first")
	}
	// The copies are not in Go's netpoller, so their traffic wakes nobody.
	for i, conn := range []*net.TCPConn{dialed.(*net.TCPConn), accepted} {
		if err := WithFD(conn, func(fd int) (err error) {
			pair[i], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
			return os.NewSyscallError("fcntl", err)
		}); err != nil {
			CloseFDs(pair[:i])
			return pair, err
		}
	}
	return pair, nil
}

// ResetTCP aborts a TCP connection and keeps its descriptor open. The peer gets ECONNRESET.
func ResetTCP(socket int) {
	unspecified := unix.RawSockaddr{Family: unix.AF_UNSPEC} // for which package unix has no Sockaddr
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified))
}
