package softroce

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

const wantedBuffer = 4 << 20 // the kernel grants what net.core.[rw]mem_max allow

// A socket is the carrier on a real network. In use it is not connected, and always
// sets don't-fragment, because only then is the IPv4 identification, which the
// ICRC covers, known in advance: 0, or counting from 0 within one segmented send.
type socket struct {
	addr  netip.Addr
	scope uint32 // the interface of a link-local address
	file  *os.File
	raw   syscall.RawConn
	out   sendBatch

	mu              sync.Mutex
	paused, stopped bool // pause was called; Serve has returned for that
}

func openSocket(addr netip.Addr) (Carrier, CarrierInfo, error) {
	iface, ok := hostaddr.InterfaceOf(addr)
	if !ok {
		return nil, CarrierInfo{}, fmt.Errorf("no interface has that address; choose one that `ip address` lists: %w", unix.EADDRNOTAVAIL)
	}
	info := CarrierInfo{Interface: iface.Name, MTU: verbs.RoCEMTU(iface.MTU)}
	if info.MTU == 0 {
		return nil, info, fmt.Errorf("the MTU of %s is %d, and RoCE needs %d; raise it with ip link set", iface.Name, iface.MTU, verbs.MinMTU+verbs.RoCEHeaders)
	}
	s := &socket{addr: addr.WithZone("")}
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		s.scope = uint32(iface.Index)
	}
	fd, err := s.bound(wire.UDPPort)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, info, fmt.Errorf("UDP port %d is taken, by another software device on this address or by the kernel's Soft-RoCE "+
			"on every address; give each process an address of its own, or unload rdma_rxe: %w", wire.UDPPort, unix.EADDRINUSE)
	} else if err != nil {
		return nil, info, err
	}
	if info.Buffer, err = configure(fd, addr.Is4()); err != nil {
		unix.Close(fd)
		return nil, info, err
	}
	// An adapter that segments may number the pieces in its own way, so only
	// loopback is trusted to.
	s.out.init(s, fd, iface.Flags&net.FlagLoopback != 0 && unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil)
	s.file = os.NewFile(uintptr(fd), "roce")
	if s.raw, err = s.file.SyscallConn(); err != nil {
		s.Close()
		return nil, info, err
	}
	return s, info, nil
}

func (s *socket) sockaddr(addr netip.Addr, port int) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: port, ZoneId: s.scope}
}

// bound returns a new descriptor on the device's address.
func (s *socket) bound(port int) (int, error) {
	family := unix.AF_INET6
	if s.addr.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	if err := unix.Bind(fd, s.sockaddr(s.addr, port)); err != nil {
		unix.Close(fd)
		return -1, os.NewSyscallError("bind", err)
	}
	return fd, nil
}

// configure returns the smaller of the two buffers that were granted.
func configure(fd int, is4 bool) (buffer int, err error) {
	if is4 {
		err = errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO),
			unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_RECVERR, 1),
		)
	} else {
		err = errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO),
			unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_RECVERR, 1),
			unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1), // RoCE peers send no UDP checksum
		)
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1) // without it, packets come one by one
	buffer = 2 * wantedBuffer
	for _, option := range []int{unix.SO_RCVBUF, unix.SO_SNDBUF} {
		setErr := unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, wantedBuffer)
		granted, getErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, option)
		buffer, err = min(buffer, granted), errors.Join(err, setErr, getErr)
	}
	return buffer, os.NewSyscallError("setsockopt", err)
}

// Route connects a spare socket, which consults the routing table and sends nothing.
func (s *socket) Route(to netip.Addr) (int, error) {
	fd, err := s.bound(0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	// A loopback address can talk only to this host. IPv4 says so with EINVAL,
	// and IPv6 not at all.
	err = unix.Connect(fd, s.sockaddr(to, wire.UDPPort))
	if errors.Is(err, unix.EINVAL) || s.addr == netip.IPv6Loopback() && !hostaddr.IsLocal(to) {
		err = unix.ENETUNREACH
	}
	if err != nil {
		return 0, err
	}
	level, option := unix.SOL_IPV6, unix.IPV6_MTU
	if to.Is4() {
		level, option = unix.SOL_IP, unix.IP_MTU
	}
	mtu, err := unix.GetsockoptInt(fd, level, option)
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	if verbs.RoCEMTU(mtu) == 0 {
		return 0, fmt.Errorf("the route's MTU is %d, and RoCE needs %d: %w", mtu, verbs.MinMTU+verbs.RoCEHeaders, unix.EMSGSIZE)
	}
	return verbs.RoCEMTU(mtu), nil
}

func (s *socket) Reserve(to netip.Addr, tos uint8, size int) ([]byte, uint16) {
	return s.out.reserve(to, tos, size)
}

func (s *socket) Flush() (failed int) {
	s.out.send()
	failed, s.out.failed = s.out.failed, 0
	return failed
}

func (s *socket) Serve(deliver func([]Datagram)) {
	in := newReader()
	read := in.read
	for {
		if s.raw.Read(read) != nil {
			if s.stopIfPaused() {
				return
			}
			// The runtime will not wait on a socket whose last event was an error
			// alone, as when an ICMP message finds the send buffer full.
			if s.raw.Control(func(fd uintptr) { read(fd) }) != nil {
				return // closed
			}
			if len(in.datagrams) == 0 {
				time.Sleep(time.Millisecond)
			}
		}
		sys.RaceAcquire()
		deliver(in.datagrams)
	}
}

func (s *socket) Close() { s.file.Close() }
