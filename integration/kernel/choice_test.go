//go:build kernel

package kernel

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

// The kernel takes a CM listener on loopback for a wildcard.
func TestKernelLoopbackStaysPrivate(t *testing.T) {
	guest.RequireRoCE(t, "its server has the default settings, which leave iWARP out")
	server := guest.Role(t, "server", func() {
		node := open(t, nil)
		for _, address := range []string{"127.0.0.1:0", "[::1]:0", "localhost:0", ":0"} {
			l := listen(t, node, address)
			serve(t, node, l, echo)
			fmt.Println("port", portOf(l))
		}
		guest.Line()
	})
	peer := guest.Peer(t)
	p, node := peer.Start(t, server), open(t, onlyRDMA)
	for range 3 {
		address := at(peer.Addr, p.Await(t, "port"))
		_, err := (&verbline.Dialer{Node: node}).Dial("tcp", address)
		expectReason(t, err, verbline.ReasonNoListener)
		if _, err := (&verbline.Dialer{Node: node, Paths: rdmaThenTCP}).Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("with TCP allowed: %v, want ECONNREFUSED", err)
		}
	}
	check(t, exchange(dialRDMA(t, node, at(peer.Addr, p.Await(t, "port"))), 100))
}

// Each thing that can be missing is hidden in a mount namespace. It must be
// named in the error without TCP, and in an event with it.
func TestKernelNamesWhatIsMissing(t *testing.T) {
	server := echoRole(t)
	client := guest.Role(t, "client", func() {
		address := guest.Line()
		_, err := verbline.Dial("tcp", address)
		failure, ok := errors.AsType[*verbline.PathError](err)
		if !ok {
			t.Fatalf("got %v, want a PathError", err)
		}
		fmt.Println("error", failure.Reason, err)

		node := open(t, rdmaThenTCP)
		feed := node.Events()
		check(t, exchange(dial(t, verbline.Dialer{Node: node}, address, verbline.PathTCP), 100))
		event := passedOver(t, feed)
		fmt.Println("event", event.Reason, event)
	}).Env("VERBLINE_PATHS=rdma")

	peer := guest.Peer(t)
	port := startEcho(t, peer, server, ":0")
	const copyNodes = "mount -t tmpfs tmpfs /mnt; cp -a /dev/infiniband/* /mnt; mount --bind /mnt /dev/infiniband; "
	for _, test := range []struct {
		name, hide string
		addr       netip.Addr
		reason     verbline.Reason
		words      string
	}{
		{"library", "mount --bind /dev/null /usr/lib/*/libibverbs.so.1", peer.Addr, verbline.ReasonNoLibrary, "install libibverbs1"},
		{"provider", "mount -t tmpfs tmpfs /etc/libibverbs.d", peer.Addr, verbline.ReasonNoProvider, "no driver for rxe0; install ibverbs-providers"},
		{"device", "mount -t tmpfs tmpfs /sys/class/infiniband", peer.Addr, verbline.ReasonNoDevice, "/sys/class/infiniband lists none"},
		{"node", "mount -t tmpfs tmpfs /dev/infiniband", peer.Addr, verbline.ReasonNoDevice, "no RDMA device node: /dev/infiniband/uverbs"},
		{"manager", copyNodes + "rm /mnt/rdma_cm", peer.Addr, verbline.ReasonNoDevice, "modprobe rdma_ucm"},
		{"permission", copyNodes + "chmod 600 /mnt/uverbs*", peer.Addr, verbline.ReasonNoPermission, "user 65534 cannot open /dev/infiniband/uverbs"},
		{"route", "", peer.PlainAddr, verbline.ReasonNoRoute, "through eth1"},
	} {
		t.Run(test.name, func(t *testing.T) {
			p := guest.Local(t).Start(t, client.Unprivileged(8<<20).After(test.hide).Under("unshare", "--mount"))
			p.Send(t, at(test.addr, port))
			for _, kind := range []string{"error", "event"} {
				if got := p.Await(t, kind+" "); !strings.HasPrefix(got, string(test.reason)+" ") || !strings.Contains(got, test.words) {
					t.Errorf("the %s is %q, want %s with %q", kind, got, test.reason, test.words)
				}
			}
			p.Finish(t)
		})
	}
}

// A stranger is a program that uses the connection manager for a protocol of its own.
type stranger struct {
	verbs.CM
	id verbs.ID
}

func newStranger(t *testing.T) stranger {
	cm, err := ibverbs.New().OpenCM()
	check(t, err)
	t.Cleanup(func() { _ = cm.Close() })
	id, err := cm.CreateID()
	check(t, err)
	return stranger{cm, id}
}

func (s stranger) await(want verbs.CMType) (verbs.CMEvent, error) {
	for {
		event, ok, err := s.NextEvent()
		if err != nil || ok && event.Type == want {
			return event, err
		}
		if ok {
			continue
		}
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(s.Subscribe(nil)), Events: unix.POLLIN}}, int(guest.Patience.Milliseconds())); n == 0 {
			return event, fmt.Errorf("no event of type %d", want)
		}
	}
}

func foreignTerms(greeting string) verbs.ConnParams {
	return verbs.ConnParams{QP: 0x123456, ResponderResources: 1, InitiatorDepth: 1, Private: []byte(greeting)}
}

func TestKernelStrangerListens(t *testing.T) {
	guest.Require(t) // the adapter may be an iWARP one
	guest.RequireRoCE(t, "it cannot share a port with TCP")
	for name, answer := range map[string]func(verbs.ID) error{
		"rejects":    func(id verbs.ID) error { return id.Reject([]byte("who are you?")) },
		"accepts":    func(id verbs.ID) error { return id.Accept(foreignTerms("220 storage ready")) },
		"is silent":  func(id verbs.ID) error { return id.Accept(foreignTerms("")) },
		"overclaims": func(id verbs.ID) error { return id.Accept(foreignTerms("VBLR\x01\xff")) },
	} {
		t.Run(name, func(t *testing.T) {
			plain, err := net.Listen("tcp", anyPort(guest.Local(t).Addr))
			check(t, err)
			defer plain.Close()
			s := newStranger(t)
			check(t, s.id.Bind(plain.Addr().(*net.TCPAddr).AddrPort(), false))
			check(t, s.id.Listen(1))
			answered := make(chan error, 1)
			go func() {
				request, err := s.await(verbs.ConnectRequest)
				if err == nil {
					err = answer(request.ID)
				}
				answered <- err
			}()
			node := open(t, rdmaThenTCP)
			feed := node.Events()
			dial(t, verbline.Dialer{Node: node}, plain.Addr().String(), verbline.PathTCP)
			check(t, <-answered)
			if event := passedOver(t, feed); event.Reason != verbline.ReasonIncompatible {
				t.Errorf("passed over for %s: %v", event.Reason, event)
			}
		})
	}
}

func TestKernelStrangerDials(t *testing.T) {
	guest.Require(t) // an adapter may check the queue pair's number
	node := open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	for _, greeting := range []string{"", strings.Repeat("\xff", verbs.MaxConnectData), "VBLR\x01\x39"} {
		s := newStranger(t)
		check(t, s.id.ResolveAddr(netip.AddrPort{}, l.Addr().(*net.TCPAddr).AddrPort(), guest.Patience))
		_, err := s.await(verbs.AddrResolved)
		check(t, errors.Join(err, s.id.ResolveRoute(guest.Patience)))
		_, err = s.await(verbs.RouteResolved)
		check(t, errors.Join(err, s.id.Connect(foreignTerms(greeting))))
		if event, err := s.await(verbs.Rejected); err != nil || event.Status != verbs.RejectApplication {
			t.Fatalf("greeting %q: status %d, %v", greeting, event.Status, err)
		}
	}
	dialed := dialRDMA(t, node, l.Addr().String())
	accepted, err := l.Accept()
	check(t, err)
	if accepted.RemoteAddr().String() != dialed.LocalAddr().String() {
		t.Errorf("Accept gave a connection from %v, not from %v", accepted.RemoteAddr(), dialed.LocalAddr())
	}
}
