package stream_test

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/shm"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/quota"
)

// A path makes the two ends of a new link.
type path func() (dialed, accepted link.Link)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newQuota returns a group in which nothing may be charged when the test ends.
func newQuota(t *testing.T) *quota.Group {
	group := quota.NewRoot()
	check(t, group.Register(shm.Device, quota.Conn, quota.SharedBytes))
	t.Cleanup(func() {
		for _, u := range group.Usage() {
			if u.Use != 0 {
				t.Errorf("%d of %v are still charged", u.Use, u.Resource)
			}
		}
	})
	return group
}

func shmPath(t *testing.T) path {
	group, transport := newQuota(t), shm.New(shm.Config{Report: func(report.Event) {}})
	t.Cleanup(transport.Close)
	ip := netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(250)), byte(rand.IntN(256)), 1})
	address := shm.Address{TCP: netip.AddrPortFrom(ip, uint16(1024+rand.IntN(60000)))}
	listener := transport.Listen(address, group)
	t.Cleanup(listener.Close)
	return func() (link.Link, link.Link) {
		dialed, _, err := transport.Dial(t.Context(), netip.AddrPort{}, address, group, 0)
		check(t, err)
		return dialed, (<-listener.Accepted()).Link
	}
}

func rdmaPath(t *testing.T) path {
	rdmatest.Protocols = []rdma.Protocol{native.Protocol{}}
	w := rdmatest.NewWorld(t, rdmatest.Options{Tune: rdmatest.Unhurried})
	return func() (link.Link, link.Link) {
		dialed, _, err := w.Client.Dial(t.Context(), native.Protocol{}, w.Listener.Addr(), rdma.DialOptions{})
		check(t, err)
		return dialed, (<-w.Listener.Accepted()).Link
	}
}

func (p path) conns(t *testing.T) (a, b *stream.Conn) {
	dialed, accepted := p()
	config := stream.Config{Linger: time.Minute}
	a, b = stream.New(dialed, config), stream.New(accepted, config)
	t.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

// move puts both ends of a connection on a new link of this path.
func (p path) move(t *testing.T, a, b *stream.Conn) {
	nextA, nextB := p()
	sentA, sentB := a.Suspend(), b.Suspend()
	check(t, a.Replace(nextA, sentB))
	check(t, b.Replace(nextB, sentA))
	if got, want := a.Info().Identity, nextB.Info().Identity; got != want {
		t.Fatalf("the connection is on link %x, want %x", got, want)
	}
}
