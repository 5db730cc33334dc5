package verbline_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/verbline/verbline"
)

const (
	shm  = verbline.PathSHM
	rdma = verbline.PathRDMA
	tcp  = verbline.PathTCP
)

func only(paths ...verbline.Path) []verbline.Path { return paths }

// loopback returns an address of its own for a test, since the software device
// has one fixed port.
func loopback() netip.Addr {
	if runtime.GOOS != "linux" {
		return netip.MustParseAddr("127.0.0.1")
	}
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(250)), byte(rand.IntN(256)), byte(1 + rand.IntN(250))})
}

func openNode(t testing.TB, config verbline.Config) *verbline.Node {
	t.Helper()
	node, err := verbline.Open(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = node.Close()
		for _, u := range node.Quota().Usage() {
			if u.Use != 0 {
				t.Errorf("a closed Node still holds %d of %s %v", u.Use, u.Device, u.Resource)
			}
		}
	})
	return node
}

// A site is a Node that allows some paths, and a listener on it.
type site struct {
	*verbline.Node
	listener *verbline.Listener
	address  string
}

func configFor(paths ...verbline.Path) verbline.Config {
	config := verbline.Config{Paths: paths}
	for _, path := range paths {
		if path == rdma {
			config.SoftRoCE = loopback()
		}
	}
	return config
}

func newSite(t testing.TB, paths ...verbline.Path) *site {
	t.Helper()
	config := configFor(paths...)
	ip := config.SoftRoCE
	if !ip.IsValid() {
		ip = loopback()
	}
	return listenOn(t, openNode(t, config), "tcp", netip.AddrPortFrom(ip, 0).String())
}

func listenOn(t testing.TB, node *verbline.Node, network, address string) *site {
	t.Helper()
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), network, address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return &site{node, l.(*verbline.Listener), l.Addr().String()}
}

func (s *site) accept(t testing.TB) net.Conn {
	t.Helper()
	c, err := s.listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func dial(t testing.TB, d verbline.Dialer, network, address string, want verbline.Path) net.Conn {
	t.Helper()
	c, err := d.DialContext(t.Context(), network, address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	if got := verbline.PathOf(c); got != want {
		t.Fatalf("dial %s %s took %v, want %v", network, address, got, want)
	}
	return c
}

func (s *site) pair(t testing.TB, want verbline.Path) (dialed, accepted net.Conn) {
	t.Helper()
	dialed = dial(t, verbline.Dialer{Node: s.Node}, s.listener.Addr().Network(), s.address, want)
	return dialed, s.accept(t)
}

func exchange(t testing.TB, from, to net.Conn, message []byte) {
	t.Helper()
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(message)
		written <- err
	}()
	got := make([]byte, len(message))
	if _, err := io.ReadFull(to, got); err != nil || !bytes.Equal(got, message) {
		t.Fatalf("%d bytes did not arrive whole: %v", len(message), err)
	}
	if err := <-written; err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never saw that %s", what)
		}
	}
}

// nextEvent returns the feed's next event of one kind.
func nextEvent(t testing.TB, feed *verbline.Feed, kind verbline.EventKind) verbline.Event {
	t.Helper()
	timeout := time.After(time.Minute)
	for {
		select {
		case e := <-feed.C:
			if e.Kind == kind {
				return e
			}
		case <-timeout:
			t.Fatalf("no %s event", kind)
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
