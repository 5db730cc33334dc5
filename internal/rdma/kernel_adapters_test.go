//go:build kernel

package rdma_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/guest"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
)

// onManyThreads makes connections and moves data from threads of their own, which
// after a change of user have different credentials.
func onManyThreads(t *testing.T, n *Node, l *rdma.Listener) {
	const threads = 6
	var waits []func() error
	for range threads {
		waits = append(waits, Start(func() error {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			c, err := n.TryDial(t, l.Addr(), nil, 0)
			if err == nil {
				_, err = c.Write([]byte("hello"))
			}
			return err
		}))
	}
	for _, wait := range waits {
		Check(t, wait())
		Check(t, Read(Accept(t, l), []byte("hello")))
	}
}

func becomeNobody(t *testing.T) {
	Check(t, syscall.Setgid(65534))
	Check(t, syscall.Setuid(65534))
}

func TestKernelChangeOfUser(t *testing.T) {
	roles := []guest.Command{
		guest.Role(t, "before first use", func() {
			becomeNobody(t)
			n := kernelNode(t)
			onManyThreads(t, n, n.ListenAnywhere(t))
		}),
		guest.Role(t, "while serving", func() {
			n := kernelNode(t)
			l := n.ListenOn(t, netip.AddrPortFrom(n.Addr, 80))
			a, b := n.MustDial(t, l.Addr()), Accept(t, l)
			Check(t, syscall.Setgroups(nil))
			onManyThreads(t, n, l)
			becomeNobody(t)
			onManyThreads(t, n, l) // on a port that it could not bind again
			Exchange(t, a, b)
			a.Link.Reset()
			WantError(t, ReadError(b), syscall.ECONNRESET)

			low := n.Listen(Protocols, netip.AddrPortFrom(n.Addr, 81), rdma.ListenOptions{IWARP: true})
			defer low.Close()
			WantError(t, low.Live(), syscall.EACCES, "rdma_bind_addr")
		}),
		guest.Role(t, "with a request waiting", func() {
			l := kernelNode(t).ListenAnywhere(t)
			becomeNobody(t)
			fmt.Println("listening", l.Addr())
			Check(t, Read(Accept(t, l), []byte("hello")))
		}),
		guest.Role(t, "to one without access", func() {
			l := kernelNode(t).ListenAnywhere(t)
			becomeNobody(t)
			WantReason(t, l.Live(), report.NoPermission, "rdma_cm")
		}),
	}
	here := guest.Local(t)
	guest.Require(t)
	start := func(role guest.Command) *guest.Process { return here.Start(t, role.Env("GOMAXPROCS=4")) }
	start(roles[0]).Finish(t)
	start(roles[1]).Finish(t)

	server := start(roles[2])
	Write(t, kernelNode(t).MustDial(t, netip.MustParseAddrPort(server.Await(t, "listening"))), []byte("hello"))
	server.Finish(t)

	here.Change(t, "chmod 600 /dev/infiniband/rdma_cm", "chmod 666 /dev/infiniband/rdma_cm")
	start(roles[3]).Finish(t)
}

// The request's address has no zone, and is the first that the listener's Node learns.
func TestKernelFirstRequestIsLinkLocal(t *testing.T) {
	guest.RequireRoCE(t, "siw cannot place a link-local request")
	guest.Local(t).Change(t, "ip address add fe80::99/64 dev eth0 nodad", "ip address del fe80::99/64 dev eth0")
	l := kernelNode(t).ListenOn(t, netip.MustParseAddrPort("[::]:0"))
	var a End
	guest.Eventually(t, "the address to get its GID", func() bool {
		var err error
		a, err = kernelNode(t).TryDial(t, netip.AddrPortFrom(netip.MustParseAddr("fe80::99%eth0"), l.Addr().Port()), nil, 0)
		if err != nil && report.ReasonOf(err) != report.NoRoute {
			t.Fatal(err)
		}
		return err == nil
	})
	Exchange(t, a, Accept(t, l))
}

func TestKernelSilentPeerOnAVLAN(t *testing.T) {
	guest.RequireRoCE(t, "siw serves only its own interface")
	guest.Local(t).Change(t, `ip link add link eth0 name eth0.100 up type vlan id 100
		ip address add 203.0.113.1/24 dev eth0.100`, "ip link del eth0.100")
	_, err := kernelNode(t).TryDial(t, netip.MustParseAddrPort("203.0.113.2:9000"), nil, time.Second)
	WantReason(t, err, report.Timeout)
}

// addIWARP puts Soft-iWARP on an interface that swallows whatever it is sent.
func addIWARP(t *testing.T) netip.Addr {
	guest.RequireRoCE(t, "the test adds an iWARP device beside a RoCE one")
	guest.Local(t).Change(t, `ip link add side up type dummy
		ip address add 203.0.113.1/24 dev side
		rdma link add siw1 type siw netdev side`, "rdma link del siw1; ip link del side")
	return netip.MustParseAddr("203.0.113.1")
}

func TestKernelIWARPBesideRoCE(t *testing.T) {
	iwarp := addIWARP(t)
	tcp, err := net.Listen("tcp", ":0")
	Check(t, err)
	defer tcp.Close()
	port := tcp.Addr().(*net.TCPAddr).AddrPort().Port()
	n := kernelNode(t)
	l := n.Listen(Protocols, netip.AddrPortFrom(netip.IPv6Unspecified(), port), rdma.ListenOptions{})
	defer l.Close()
	Check(t, l.Live())
	Exchange(t, n.MustDial(t, netip.AddrPortFrom(n.Addr, port)), Accept(t, l))

	_, _, err = n.Dial(t.Context(), Protocols[0], netip.AddrPortFrom(iwarp, port), rdma.DialOptions{})
	WantReason(t, err, report.Unsupported, "VERBLINE_IWARP")

	// Asked for, both devices serve a wildcard, over IPv4 too.
	both := n.ListenOn(t, netip.MustParseAddrPort("[::]:0"))
	for _, addr := range []netip.Addr{n.Addr, iwarp} {
		Exchange(t, n.MustDial(t, netip.AddrPortFrom(addr, both.Addr().Port())), Accept(t, both))
	}
}

// Soft-iWARP connects inside a system call, which lasts 127 s if the peer is silent.
func TestKernelSilentIWARPPeerHoldsNothingUp(t *testing.T) {
	iwarp := addIWARP(t)
	n := kernelNode(t)
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		for range 3 * rdma.MaxSlowCalls {
			ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
			if _, _, err := n.Dial(ctx, Protocols[0], netip.AddrPortFrom(iwarp.Next(), 9000), rdma.DialOptions{IWARP: true}); ctx.Err() == nil {
				t.Errorf("the dial ended before its deadline: %v", err)
			}
			cancel()
		}
		n.Close()
	}()
	select {
	case <-finished:
	case <-time.After(guest.Patience / 2):
		t.Error("the dials, or closing the engine, wait for the kernel")
		<-finished
	}
}
