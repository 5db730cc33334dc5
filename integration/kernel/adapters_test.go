//go:build kernel

package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// captureClasses watches the cable. The function that it returns counts, by
// traffic class, the packets of reliable connections that have arrived since.
func captureClasses(t *testing.T) func() map[byte]int {
	cable, err := net.InterfaceByName(guest.Interface)
	check(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	ipv4 := binary.NativeEndian.Uint16([]byte{0x08, 0x00})
	check(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: ipv4, Ifindex: cable.Index}))
	return func() map[byte]int {
		const rocePort, firstUnreliableOpcode, ecn = 4791, 0x20, 3
		classes, p := map[byte]int{}, make([]byte, 64)
		for {
			n, err := unix.Read(fd, p)
			if errors.Is(err, unix.EAGAIN) {
				return classes
			}
			check(t, err)
			if n > 28 && p[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(p[22:]) == rocePort && p[28] < firstUnreliableOpcode {
				classes[p[1]&^ecn]++
			}
		}
	}
}

func TestKernelPacketsCarryTheHostsClass(t *testing.T) {
	const lossless = 104
	client := guest.Role(t, "client", func() {
		// The Config of one Node, passed to another, must not pin the class either.
		node, err := verbline.Open(open(t, onlyRDMA).Config())
		check(t, err)
		defer node.Close()
		check(t, exchange(dialRDMA(t, node, guest.Line()), 10_000))
	})
	peer := guest.Peer(t)
	peer.SetDefaultClass(t, lossless)
	node := open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	serve(t, node, l, echo)
	for setting, want := range map[string]byte{"": lossless, "0": 0, "32": 32} {
		classes := captureClasses(t)
		p := peer.Start(t, client.Env("VERBLINE_TOS="+setting))
		p.Send(t, l.Addr().String())
		p.Finish(t)
		got := classes()
		if !maps.Equal(got, map[byte]int{want: got[want]}) {
			t.Errorf("with VERBLINE_TOS=%q, the packets by class are %v; want only class %d", setting, got, want)
		}
	}
}

// The kernel ties the connection manager's descriptor to the credentials of the
// thread that opened it, and Setuid gives each thread new ones.
func TestKernelServerDropsRoot(t *testing.T) {
	const nobody = 65534
	server := guest.Role(t, "server", func() {
		drop := func() { check(t, errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody))) }
		when := guest.Line()
		if when == "before Listen" {
			drop()
		}
		node := open(t, onlyRDMA)
		l := listen(t, node, anyPort(guest.Local(t).Addr))
		if when == "after Listen" {
			drop()
		}
		serve(t, node, l, echo)
		fmt.Println("user", os.Geteuid())
		fmt.Println("address", l.Addr())
		guest.Line()
	}).Env("GOMAXPROCS=4")
	peer, node := guest.Peer(t), open(t, onlyRDMA)
	for _, when := range []string{"before Listen", "after Listen"} {
		p := peer.Start(t, server)
		p.Send(t, when)
		if user := p.Await(t, "user"); user != fmt.Sprint(nobody) {
			t.Fatalf("the server runs as user %s", user)
		}
		address := p.Await(t, "address")
		for range 12 { // so that the server's calls come from several threads
			conn := dialRDMA(t, node, address)
			check(t, errors.Join(exchange(conn, 5000), conn.Close()))
		}
		p.Finish(t)
	}
}
