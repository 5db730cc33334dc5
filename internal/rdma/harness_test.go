package rdma

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

const (
	peerTimeout = 30 * time.Second
	linger      = 5 * time.Second
)

// A node is an engine with the defaults, and a record of its events.
type node struct {
	*Engine
	addr  netip.Addr
	quota *quota.Group

	logMu sync.Mutex
	log   []report.Event
}

// newNode returns a node whose quota must be back at zero when the test ends.
func newNode(t testing.TB, driver verbs.Driver, addr netip.Addr, tune ...func(*Config)) *node {
	n := &node{addr: addr, quota: quota.NewRoot()}
	config := Config{
		Driver: driver, CQSize: 1024, RetryCount: 7, RNRRetryCount: 7, AckTimeout: 537 * time.Millisecond,
		PeerTimeout: peerTimeout, Quota: n.quota,
		Report: func(event report.Event) {
			n.logMu.Lock()
			defer n.logMu.Unlock()
			n.log = append(n.log, event)
		},
	}
	for _, f := range tune {
		f(&config)
	}
	n.Engine = New(config)
	t.Cleanup(func() {
		n.Close()
		for _, u := range n.quota.Usage() {
			if u.Use != 0 {
				t.Errorf("%v: %d of %v are still charged after Close", addr, u.Use, u.Resource)
			}
		}
	})
	return n
}

func (n *node) events(kind report.Kind) []report.Event {
	n.logMu.Lock()
	defer n.logMu.Unlock()
	return slices.DeleteFunc(slices.Clone(n.log), func(e report.Event) bool { return e.Kind != kind })
}

// stats returns the figures of the one device, or zeros while it is not open.
func (n *node) stats() DeviceStats {
	return append(n.Stats().Devices, DeviceStats{})[0]
}

func use(g *quota.Group, r quota.Resource) (n int64) {
	for _, u := range g.Usage() {
		if u.Resource == r {
			n += u.Use
		}
	}
	return n
}

func (n *node) listen(t testing.TB) *Listener { return n.listenOn(t, netip.AddrPortFrom(n.addr, 0)) }

func (n *node) listenOn(t testing.TB, addr netip.AddrPort) *Listener {
	t.Helper()
	l := n.Listen(addr, false, nil)
	t.Cleanup(l.Close)
	check(t, l.Live())
	return l
}

// An end is a connection both as users see it and from within.
type end struct {
	*stream.Conn
	link *conn
}

func newEnd(t testing.TB, l link.Link, addrs link.Addrs) end {
	// Tests that allow for an overloaded machine raise the peer timeout, and the linger with it.
	linger := linger * max(1, l.(*conn).engine.config.PeerTimeout/peerTimeout)
	e := end{stream.New(l, stream.Config{
		Linger: linger, Network: "tcp", Local: net.TCPAddrFromAddrPort(addrs.Local), Remote: net.TCPAddrFromAddrPort(addrs.Remote),
	}), l.(*conn)}
	t.Cleanup(func() { _ = e.Close() })
	return e
}

func (n *node) tryDial(t testing.TB, to netip.AddrPort, tenant *quota.Group, patience time.Duration) (end, error) {
	l, addrs, err := n.Dial(t.Context(), netip.AddrPort{}, to, tenant, patience)
	if err != nil {
		return end{}, err
	}
	return newEnd(t, l, addrs), nil
}

func (n *node) dial(t testing.TB, to netip.AddrPort) end {
	t.Helper()
	e, err := n.tryDial(t, to, nil, 0)
	check(t, err)
	return e
}

func accept(t testing.TB, l *Listener) end {
	t.Helper()
	select {
	case a := <-l.Accepted():
		return newEnd(t, a.Link, a.Addrs)
	case <-time.After(2 * time.Minute):
		t.Fatal("nothing to accept")
		return end{}
	}
}

// A host is a node on the software device.
type host struct {
	*node
	driver *simnet.Device
}

func newHost(t testing.TB, driver *simnet.Device, tune ...func(*Config)) host {
	t.Cleanup(func() {
		if live := driver.Live(); live != (simnet.Objects{}) {
			t.Errorf("%v: still open after Close: %+v", driver.Addr(), live)
		}
	})
	return host{newNode(t, driver, driver.Addr(), tune...), driver}
}

// A world is a client and a listening server on a network in memory.
type world struct {
	t              *testing.T
	network        *simnet.Network
	client, server host
	listener       *Listener
	hosts          byte
}

type options struct {
	client, server simnet.Profile
	tune           func(*Config)
}

func both(p simnet.Profile) options { return options{client: p, server: p} }

func newWorld(t *testing.T, o options) *world {
	w := &world{t: t, network: simnet.NewNetwork(1)}
	t.Cleanup(w.network.Close)
	if o.tune == nil {
		o.tune = func(*Config) {}
	}
	w.client, w.server = w.addHost(o.client, o.tune), w.addHost(o.server, o.tune)
	w.listener = w.server.listen(t)
	return w
}

// simulate runs test on a clock that jumps whenever everything waits.
func simulate(t *testing.T, o options, test func(*testing.T, *world)) {
	t.Helper()
	// Spinning is wasted on a clock that stands still meanwhile.
	wait.SetCPUQuota(1)
	defer wait.SetCPUQuota(float64(runtime.NumCPU()))
	synctest.Test(t, func(t *testing.T) {
		// A hang would otherwise tick on for ever.
		watchdog := time.AfterFunc(6*time.Hour, func() { panic(t.Name() + " hangs") })
		t.Cleanup(func() { watchdog.Stop() })
		test(t, newWorld(t, o))
	})
}

func (w *world) addHost(profile simnet.Profile, tune ...func(*Config)) host {
	w.hosts++
	driver, err := w.network.Attach(netip.AddrFrom4([4]byte{192, 0, 2, w.hosts}), profile)
	check(w.t, err)
	return newHost(w.t, driver, tune...)
}

func (w *world) pair() (dialed, accepted end) {
	w.t.Helper()
	return w.client.dial(w.t, w.listener.Addr()), accept(w.t, w.listener)
}

// pass lets simulated time go by, and everything come to rest.
func pass(d time.Duration) {
	time.Sleep(cmp.Or(d, 10*time.Millisecond))
	synctest.Wait()
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks that err matches target and has each of words in its text.
func wantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q lacks %q", err, word)
		}
	}
}

func wantReason(t testing.TB, err error, reason report.Reason, words ...string) {
	t.Helper()
	wantError(t, err, nil, words...)
	if got := report.ReasonOf(err); got != reason {
		t.Errorf("error %q has reason %s, want %s", err, got, reason)
	}
}

func write(t testing.TB, c net.Conn, p []byte) {
	t.Helper()
	_, err := c.Write(p)
	check(t, err)
}

func read(c net.Conn, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("the bytes arrived changed")
	}
	return nil
}

func readError(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// start runs f beside the test, and returns a function that waits for it.
func start(f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return sync.OnceValue(func() error { return <-done })
}

func startWrite(c net.Conn, p []byte) (wait func() error) {
	return start(func() error {
		_, err := c.Write(p)
		return err
	})
}

var pattern = sync.OnceValue(func() []byte { return conntest.Pattern(1, 8<<20) })

func transfer(t testing.TB, from, to net.Conn, n int) {
	t.Helper()
	written := startWrite(from, pattern()[:n])
	check(t, read(to, pattern()[:n]))
	check(t, written())
}

func exchange(t testing.TB, a, b net.Conn) {
	t.Helper()
	transfer(t, a, b, 100)
	transfer(t, b, a, 100)
}

func (e end) window() int {
	e.link.mu.Lock()
	defer e.link.mu.Unlock()
	return e.link.tx.size
}

// grow moves data until from's window has at least size bytes.
func grow(t testing.TB, from, to end, size int) {
	t.Helper()
	for range 100 {
		if from.window() >= size {
			return
		}
		transfer(t, from, to, size)
	}
	t.Fatalf("the window stays at %d bytes, want %d", from.window(), size)
}
