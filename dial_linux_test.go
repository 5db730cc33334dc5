package verbline_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/quota"
)

func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "vl") //nolint:usetesting // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "s")
}

func eachFastPath(t *testing.T, test func(t *testing.T, path verbline.Path)) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) { test(t, path) })
	}
}

func TestConformance(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s, dialer := newSite(t, path), verbline.Dialer{Node: openNode(t, configFor(path))}
		conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) { return dial(t, dialer, "tcp", s.address, path), s.accept(t) })
	})
}

func TestHTTPChoosesSharedMemoryUnasked(t *testing.T) {
	s := listenOn(t, openNode(t, verbline.Config{}), "tcp", "127.0.0.1:0")
	serveHello(t, s.listener)
	fetchHello(t, &http.Transport{DialContext: verbline.DialContext}, s.address)
	if got := s.Stats().Paths; got[0].Accepts != 1 || got[0].BytesRead == 0 || got[2].Accepts != 0 {
		t.Errorf("stats %+v", got)
	}
}

// unsharedPort returns a port that is free on each address that the test dials, so that only its
// own listener can answer. It lies below the ports that other tests get from the kernel.
func unsharedPort(t *testing.T) string {
	t.Helper()
	for range 100 {
		port := strconv.Itoa(20000 + rand.IntN(10000))
		taken := func(host string) bool {
			probe, err := net.Listen("tcp", net.JoinHostPort(host, port))
			if err == nil {
				_ = probe.Close()
			}
			return errors.Is(err, syscall.EADDRINUSE)
		}
		if !taken("127.0.0.1") && !taken("127.0.0.9") && !taken("::1") {
			return port
		}
	}
	t.Fatal("no port is free")
	return ""
}

// Each case runs on package net too, which says what is right. The listeners
// on wildcards take only shared memory, so that no port is opened.
func TestAddressesWorkAsInPackageNet(t *testing.T) {
	node := openNode(t, verbline.Config{Paths: only(shm)})
	hosts := []string{"127.0.0.1", "127.0.0.9", "localhost", "", "0.0.0.0"}
	listens := []string{"127.0.0.1", "localhost"}
	if probe, err := net.Listen("tcp6", "[::1]:0"); err == nil {
		_ = probe.Close()
		hosts, listens = append(hosts, "::1", "::ffff:127.0.0.1"), append(listens, "::1")
	}
	describe := func(l net.Listener, connect func(network, address string) (net.Conn, error), host string) string {
		_, port, _ := net.SplitHostPort(l.Addr().String())
		a, err := connect("tcp", net.JoinHostPort(host, port))
		if err != nil {
			return fmt.Sprint("refused: ", errors.Is(err, syscall.ECONNREFUSED))
		}
		defer a.Close()
		b, err := l.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer b.Close()
		return fmt.Sprint(a.LocalAddr().(*net.TCPAddr).IP, a.RemoteAddr().(*net.TCPAddr).IP,
			a.LocalAddr().String() == b.RemoteAddr().String(), a.RemoteAddr().String() == b.LocalAddr().String())
	}
	ourDial := (&verbline.Dialer{Node: node}).Dial
	for _, at := range listens {
		ours := listenOn(t, node, "tcp", net.JoinHostPort(at, unsharedPort(t))).listener
		plain, err := net.Listen("tcp", net.JoinHostPort(at, unsharedPort(t)))
		if err != nil {
			t.Fatal(err)
		}
		for _, host := range hosts {
			if got, want := describe(ours, ourDial, host), describe(plain, net.Dial, host); got != want {
				t.Errorf("listen %v, dial %q: %s; package net: %s", at, host, got, want)
			}
		}
		_, _ = ours.Close(), plain.Close()
	}
	for network, want := range map[string][2]bool{"tcp": {true, true}, "tcp4": {true, false}, "tcp6": {false, true}} {
		l := listenOn(t, node, network, ":"+unsharedPort(t)).listener
		for i, host := range []string{"127.0.0.9", "::1"}[:len(listens)-1] {
			if got := describe(l, ourDial, host); strings.HasSuffix(got, "true true") != want[i] {
				t.Errorf("wildcard on %s, dial %s: %s", network, host, got)
			}
		}
		_ = l.Close()
	}
}

func TestUnixNetwork(t *testing.T) {
	for _, paths := range [][]verbline.Path{only(shm, rdma, tcp), only(shm)} {
		node := openNode(t, verbline.Config{Paths: paths})
		for _, name := range []string{socketPath(t), "@verbline-test-" + loopback().String()} {
			s := listenOn(t, node, "unix", name)
			a, b := s.pair(t, shm)
			exchange(t, a, b, []byte("beside"))
			if a.RemoteAddr().(*net.UnixAddr).Name != name || b.LocalAddr().String() != name {
				t.Errorf("addresses %v and %v", a.RemoteAddr(), b.LocalAddr())
			}
			if len(paths) > 1 {
				exchange(t, dial(t, verbline.Dialer{Node: node, Paths: only(rdma, tcp)}, "unix", name, verbline.PathUnix), s.accept(t), []byte("plain"))
			}
			_ = s.listener.Close()
			if left, _ := filepath.Glob(name + "*"); len(left) > 0 {
				t.Errorf("Close left %v", left)
			}
		}
	}
}

func TestOrderOfPreference(t *testing.T) {
	s := newSite(t, shm, rdma, tcp)
	for _, paths := range [][]verbline.Path{only(shm, rdma, tcp), only(rdma, shm), only(tcp, shm)} {
		exchange(t, dial(t, verbline.Dialer{Node: s.Node, Paths: paths}, "tcp", s.address, paths[0]), s.accept(t), []byte("first"))
	}
	s = newSite(t, shm)
	exchange(t, dial(t, verbline.Dialer{Node: s.Node, Paths: only(tcp, shm)}, "tcp", s.address, shm), s.accept(t), []byte("second"))
}

func TestPassedPathsHaveReasons(t *testing.T) {
	s, node := newSite(t, tcp), openNode(t, verbline.Config{})
	feed := node.Events()
	dial(t, verbline.Dialer{Node: node}, "tcp", s.address, tcp)
	if e := nextEvent(t, feed, verbline.EventFallback); e.Path != shm || e.Reason != verbline.ReasonNoListener || e.Addr != s.address {
		t.Errorf("event %v", e)
	}
	if e := nextEvent(t, feed, verbline.EventFallback); e.Path != rdma || e.Reason == "" || e.Err == nil {
		t.Errorf("event %v", e)
	}
	if got := node.Stats(); len(got.Fallbacks) != 2 || got.Fallbacks[0].Count != 1 || got.Paths[2].Dials != 1 {
		t.Errorf("stats %+v", got)
	}

	_, err := (&verbline.Dialer{Node: node, Paths: only(shm, rdma)}).Dial("tcp", s.address)
	why, ok := errors.AsType[*verbline.PathError](err)
	if _, op := errors.AsType[*net.OpError](err); !op || !ok || why.Path != shm || !errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), "over rdma: ") {
		t.Errorf("without a fallback: %v", err)
	}
}

func TestNetDialerHoldsOnFastPaths(t *testing.T) {
	s := newSite(t, shm, tcp)
	forbidden := errors.New("forbidden")
	d := verbline.Dialer{Node: s.Node, Net: &net.Dialer{Control: func(_, address string, _ syscall.RawConn) error {
		return fmt.Errorf("%s is %w", address, forbidden)
	}}}
	if _, err := d.Dial("tcp", s.address); !errors.Is(err, forbidden) || !strings.Contains(err.Error(), s.address+" is") {
		t.Errorf("Control: %v", err)
	}
	d.Net = &net.Dialer{Deadline: time.Unix(1, 0)}
	if _, err := d.Dial("tcp", s.address); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Deadline: %v", err)
	}
	d.Net = &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 7)}}
	dial(t, d, "tcp", s.address, shm)
	if got := s.accept(t).RemoteAddr().(*net.TCPAddr); !got.IP.Equal(net.IPv4(127, 0, 0, 7)) || got.Port == 0 {
		t.Errorf("LocalAddr: the listener sees %v", got)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := d.DialContext(ctx, "tcp", s.address); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
}

func TestFabricAddr(t *testing.T) {
	s, service := newSite(t, rdma), netip.AddrPortFrom(loopback(), 9).String()
	d := verbline.Dialer{Node: s.Node, FabricAddr: func(netip.AddrPort) netip.AddrPort { return netip.MustParseAddrPort(s.address) }}
	c := dial(t, d, "tcp", service, rdma)
	exchange(t, c, s.accept(t), []byte("mapped"))
	if c.RemoteAddr().String() != service || c.(*verbline.Conn).Device() != "soft0" {
		t.Errorf("connected to %v on %s", c.RemoteAddr(), c.(*verbline.Conn).Device())
	}
	d.FabricAddr = func(netip.AddrPort) netip.AddrPort { return netip.AddrPort{} }
	if _, err := d.Dial("tcp", s.address); err == nil || !strings.Contains(err.Error(), "FabricAddr") {
		t.Errorf("unmapped: %v", err)
	}
}

func TestPathOfSeesThroughWrappers(t *testing.T) {
	a, _ := newSite(t, shm).pair(t, shm)
	type opaque struct{ net.Conn }
	pipe, _ := net.Pipe()
	for c, want := range map[net.Conn]verbline.Path{
		tls.Client(a, nil): shm, opaque{a}: shm, tls.Client(opaque{tls.Client(a, nil)}, nil): shm, pipe: tcp,
	} {
		if got := verbline.PathOf(c); got != want {
			t.Errorf("%T: %v", c, got)
		}
	}
}

func TestTenantAtItsLimit(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path, tcp)
		tenant, err := s.Quota().NewChild("small")
		if err == nil {
			err = tenant.SetLimits("shm conn=1; soft0 conn=1")
		}
		if err != nil {
			t.Fatal(err)
		}
		d := verbline.Dialer{Node: s.Node, Quota: tenant, Paths: only(path)}
		a, b := dial(t, d, "tcp", s.address, path), s.accept(t)
		_, err = d.Dial("tcp", s.address)
		if limit, ok := errors.AsType[*quota.LimitError](err); !ok || limit.Group != "/small" || limit.Resource != quota.Conn || limit.Use != 1 {
			t.Fatalf("the second dial: %v", err)
		}
		feed := s.Events()
		d.Paths = nil
		exchange(t, dial(t, d, "tcp", s.address, tcp), s.accept(t), []byte("fell back"))
		if e := nextEvent(t, feed, verbline.EventFallback); e.Reason != verbline.ReasonQuota {
			t.Errorf("event %v", e)
		}
		exchange(t, a, b, conntest.Pattern(1, 1<<20))
		s.pair(t, path)

		d.Quota = quota.NewRoot()
		if _, err := d.Dial("tcp", s.address); err == nil || !strings.Contains(err.Error(), "Node's tree") {
			t.Errorf("a foreign group: %v", err)
		}
	})
}
