package channel_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

// patience bounds every wait, on a badly overloaded machine too.
const patience = time.Minute

// A path is one way of connecting two Nodes.
type path struct {
	name      string
	via       verbline.Path
	host      string          // "" for a software device at each end
	adapter   *simnet.Profile // that the software devices model, if set
	noAtomics bool
	direct    bool
	slow      bool // keeps transfers short
	wrap      func(t testing.TB, a, b net.Conn) (net.Conn, net.Conn)
	orTCP     bool                                                     // a connection may resume over TCP
	moving    func(t testing.TB, p *pair, a, b net.Conn) (stop func()) // replaces the links after the handshake
}

var (
	overSHM  = path{name: "shm", via: verbline.PathSHM, host: "127.0.0.1", direct: true}
	overTCP  = path{name: "tcp", via: verbline.PathTCP, host: "127.0.0.1"}
	overSoft = path{name: "soft", via: verbline.PathRDMA, direct: true, slow: true}
)

// basicPaths have one implementation each; allPaths adds the wrappers.
func basicPaths() []path {
	if runtime.GOOS != "linux" {
		return []path{overTCP}
	}
	return []path{overSHM, overTCP, overSoft}
}

func allPaths() []path {
	wrapped, secured, piped := basicPaths()[0], overTCP, overTCP
	wrapped.name, wrapped.direct, wrapped.wrap = "wrapped", false, func(_ testing.TB, a, b net.Conn) (net.Conn, net.Conn) {
		return a, struct{ net.Conn }{b}
	}
	secured.name, secured.wrap = "tls", withTLS
	piped.name, piped.wrap = "pipe", func(testing.TB, net.Conn, net.Conn) (net.Conn, net.Conn) { return net.Pipe() }
	return append(basicPaths(), wrapped, secured, piped)
}

func adapterPaths() (paths []path) {
	if runtime.GOOS != "linux" {
		return nil
	}
	for name, profile := range simnet.Adapters {
		p := overSoft
		p.name, p.adapter, p.noAtomics = name, &profile, profile.NoAtomics
		paths = append(paths, p)
	}
	return paths
}

func each(t *testing.T, paths []path, body func(*testing.T, path)) {
	for _, p := range paths {
		t.Run(p.name, func(t *testing.T) { body(t, p) })
	}
}

func withTLS(t testing.TB, a, b net.Conn) (net.Conn, net.Conn) {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{"test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.NewChaCha8([32]byte{}), template, template, public, private)
	check(t, err)
	leaf, err := x509.ParseCertificate(der)
	check(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return tls.Server(a, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}),
		tls.Client(b, &tls.Config{RootCAs: roots, ServerName: "test"})
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// brief is for a call that must not succeed, however long it is given.
func brief(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// eventually waits for a state that no event announces.
func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// pattern returns n bytes that differ with the seed and with their position.
func pattern(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(b)
	return b
}

func wantBytes(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s: got %d bytes that differ from the %d sent", what, len(got), len(want))
	}
}

// open returns a Node on the path, and the host on which it can listen.
func (p path) open(t testing.TB, cfg verbline.Config) (*verbline.Node, string) {
	t.Helper()
	node, host, _ := p.openDevice(t, cfg)
	return node, host
}

// openDevice is open, and also returns the device if the path models an adapter.
func (p path) openDevice(t testing.TB, cfg verbline.Config) (_ *verbline.Node, host string, device *simnet.Device) {
	t.Helper()
	host = p.host
	if cfg.Paths, cfg.Linger = []verbline.Path{p.via}, patience; p.orTCP {
		cfg.Paths, cfg.FallbackDelay = append(cfg.Paths, verbline.PathTCP), patience
	}
	if host == "" {
		cfg.SoftRoCE = netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
		host = cfg.SoftRoCE.String()
		if p.adapter != nil {
			var err error
			device, err = simnet.OnSocket(cfg.SoftRoCE, *p.adapter)
			check(t, err)
			device.StandIn()
		}
	}
	node, err := verbline.Open(cfg)
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node, host, device
}

// A pair is two Nodes, and the latest channel between them. A accepts, B dials.
type pair struct {
	path         path
	nodeA, nodeB *verbline.Node
	devices      [2]*simnet.Device // of A and B, if the path models an adapter
	listener     net.Listener
	a, b         *verbline.Channel
	stopMoving   func() // a Close in the midst of a move would look like a death
}

func (p path) nodes(t testing.TB, cfg verbline.Config) *pair {
	t.Helper()
	nodeA, host, deviceA := p.openDevice(t, cfg)
	nodeB, _, deviceB := p.openDevice(t, cfg)
	listener, err := (&verbline.ListenConfig{Node: nodeA}).Listen(bounded(t), "tcp", net.JoinHostPort(host, "0"))
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return &pair{path: p, nodeA: nodeA, nodeB: nodeB, devices: [2]*simnet.Device{deviceA, deviceB}, listener: listener, stopMoving: func() {}}
}

func (p path) pair(t testing.TB) *pair {
	t.Helper()
	pair := p.nodes(t, verbline.Config{})
	pair.connect(t)
	return pair
}

func (p *pair) conns(t testing.TB) (a, b net.Conn) {
	t.Helper()
	b, err := (&verbline.Dialer{Node: p.nodeB}).DialContext(bounded(t), "tcp", p.listener.Addr().String())
	check(t, err)
	a, err = p.listener.Accept()
	check(t, err)
	bareA, bareB := a, b
	t.Cleanup(func() { _, _ = bareA.Close(), bareB.Close() })
	if p.path.wrap != nil {
		a, b = p.path.wrap(t, a, b)
	}
	return a, b
}

func (p *pair) handshake(t testing.TB, a, b net.Conn, cfgA, cfgB verbline.ChannelConfig) (errA, errB error) {
	ctx := bounded(t)
	var both sync.WaitGroup
	both.Go(func() { p.a, errA = p.nodeA.NewChannel(ctx, a, cfgA) })
	p.b, errB = p.nodeB.NewChannel(ctx, b, cfgB)
	both.Wait()
	for _, c := range []*verbline.Channel{p.a, p.b} {
		if c != nil {
			t.Cleanup(func() { _ = c.Close() })
		}
	}
	return errA, errB
}

func (p *pair) connect(t testing.TB) {
	t.Helper()
	p.stopMoving()
	a, b := p.conns(t)
	check(t, errors.Join(p.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{})))
	if p.path.moving != nil {
		p.stopMoving = p.path.moving(t, p, a, b)
	}
}

// exchange shows that a message still gets through each way.
func (p *pair) exchange(t testing.TB) {
	t.Helper()
	ctx := bounded(t)
	for _, ends := range [][2]*verbline.Channel{{p.a, p.b}, {p.b, p.a}} {
		check(t, ends[0].Send(ctx, []byte("still here")))
		got, err := ends[1].Recv(ctx, nil)
		check(t, err)
		wantBytes(t, "a plain message", got, []byte("still here"))
	}
}

func newRegion(t testing.TB, node *verbline.Node, size int, rights verbline.Rights) *verbline.Region {
	t.Helper()
	region, err := node.NewRegion(size, rights)
	check(t, err)
	t.Cleanup(func() { _ = region.Close() })
	return region
}

// attach gives B one of A's regions.
func (p *pair) attach(t testing.TB, region *verbline.Region, rights verbline.Rights) *verbline.Remote {
	t.Helper()
	handle, err := region.Handle(rights)
	check(t, err)
	remote, err := p.b.Attach(bounded(t), handle)
	check(t, err)
	return remote
}

// repeating performs a write or an atomic until no resume has left it in doubt.
func repeating(operation func() error) error {
	for {
		if err := operation(); !errors.Is(err, verbline.ErrOutcomeUnknown) {
			return err
		}
	}
}

// background runs f beside the test, which waits for it by calling the result.
func background(t testing.TB, f func() error) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() {
		t.Helper()
		check(t, <-done)
	}
}

// A countdown is a context that ends when it has been consulted so many times,
// which cancels a call at an exact step.
type countdown struct {
	context.Context
	cancel context.CancelFunc
	left   int
}

func cancelAfter(t testing.TB, checks int) *countdown {
	ctx, cancel := context.WithCancel(bounded(t))
	return &countdown{ctx, cancel, checks}
}

func (c *countdown) Err() error {
	if c.left--; c.left < 0 {
		c.cancel()
	}
	return c.Context.Err()
}
