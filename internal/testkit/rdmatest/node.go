// Package rdmatest sets up RDMA engines and connections for tests, on the software
// device or on any other driver.
package rdmatest

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// The settings of a Node, unless a test changes them.
const (
	PeerTimeout = 30 * time.Second
	Linger      = 5 * time.Second
)

// Protocols are what a new Node listens in, and it dials in the first. The test
// package sets them in init, which lets a protocol's own tests import this package.
var Protocols []rdma.Protocol

// A Node is an engine with the defaults, and a record of its events.
type Node struct {
	*rdma.Engine
	Addr      netip.Addr
	Quota     *quota.Group
	Protocols []rdma.Protocol
	Config    rdma.Config

	logMu sync.Mutex
	log   []report.Event
}

// NewNode returns a node whose quota must be back at zero when the test ends.
func NewNode(t testing.TB, driver verbs.Driver, addr netip.Addr, tune ...func(*rdma.Config)) *Node {
	n := &Node{Addr: addr, Quota: quota.NewRoot(), Protocols: Protocols}
	config := rdma.Config{
		Driver: driver, CQSize: 1024, RetryCount: 7, RNRRetryCount: 7, AckTimeout: 537 * time.Millisecond,
		PeerTimeout: PeerTimeout, Quota: n.Quota,
		Report: func(event report.Event) {
			n.logMu.Lock()
			defer n.logMu.Unlock()
			n.log = append(n.log, event)
		},
	}
	for _, f := range tune {
		f(&config)
	}
	n.Engine, n.Config = rdma.New(config), config
	t.Cleanup(func() {
		n.Close()
		for _, u := range n.Quota.Usage() {
			if u.Use != 0 {
				t.Errorf("%v: %d of %v are still charged after Close", addr, u.Use, u.Resource)
			}
		}
	})
	return n
}

// Events returns the events of one kind so far.
func (n *Node) Events(kind report.Kind) []report.Event {
	n.logMu.Lock()
	defer n.logMu.Unlock()
	return slices.DeleteFunc(slices.Clone(n.log), func(e report.Event) bool { return e.Kind != kind })
}

// DeviceStats returns the figures of the one device, or zeros while it is not open.
func (n *Node) DeviceStats() rdma.DeviceStats {
	return append(n.Stats().Devices, rdma.DeviceStats{})[0]
}

// Use returns how much of a resource a group is charged for.
func Use(g *quota.Group, r quota.Resource) (n int64) {
	for _, u := range g.Usage() {
		if u.Resource == r {
			n += u.Use
		}
	}
	return n
}

// ListenAnywhere listens on a free port.
func (n *Node) ListenAnywhere(t testing.TB) *rdma.Listener {
	return n.ListenOn(t, netip.AddrPortFrom(n.Addr, 0))
}

// ListenOn listens until the test ends.
func (n *Node) ListenOn(t testing.TB, addr netip.AddrPort) *rdma.Listener {
	t.Helper()
	l := n.Listen(n.Protocols, addr, rdma.ListenOptions{IWARP: true})
	t.Cleanup(l.Close)
	Check(t, l.Live())
	return l
}

// An End is one end of a connection, with its link.
type End struct {
	*stream.Conn
	Link link.Link
}

// Fabric returns the link's one-sided access.
func (e End) Fabric() link.Fabric { return e.Link.Info().Fabric }

// NewEnd puts a connection on a link, until the test ends.
func NewEnd(t testing.TB, l link.Link, addrs link.Addrs) End {
	linger := time.Minute // on the real clock, the machine may be overloaded
	if simulating.Load() {
		linger = Linger
	}
	e := End{stream.New(l, stream.Config{
		Linger: linger, Network: "tcp", Local: net.TCPAddrFromAddrPort(addrs.Local), Remote: net.TCPAddrFromAddrPort(addrs.Remote),
	}), l}
	t.Cleanup(func() { _ = e.Close() })
	return e
}

// TryDial dials, and returns the error.
func (n *Node) TryDial(t testing.TB, to netip.AddrPort, tenant *quota.Group, fallbackDelay time.Duration) (End, error) {
	l, addrs, err := n.Dial(t.Context(), n.Protocols[0], to, rdma.DialOptions{Tenant: tenant, FallbackDelay: fallbackDelay, IWARP: true})
	if err != nil {
		return End{}, err
	}
	return NewEnd(t, l, addrs), nil
}

// MustDial dials, and fails the test on an error.
func (n *Node) MustDial(t testing.TB, to netip.AddrPort) End {
	t.Helper()
	e, err := n.TryDial(t, to, nil, 0)
	Check(t, err)
	return e
}

// Accept returns the listener's next connection.
func Accept(t testing.TB, l *rdma.Listener) End {
	t.Helper()
	select {
	case a := <-l.Accepted():
		return NewEnd(t, a.Link, a.Addrs)
	case <-time.After(2 * time.Minute):
		t.Fatal("nothing to accept")
		return End{}
	}
}
