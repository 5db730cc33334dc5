//go:build linux

package shm

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/quota"
)

// A rig is a transport with one listener.
type rig struct {
	*Transport
	group    *quota.Group
	address  Address
	listener link.Listener
	events   chan report.Event
}

func randomAddress() Address {
	ip := netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(250)), byte(rand.IntN(256)), byte(1 + rand.IntN(250))})
	return Address{TCP: netip.AddrPortFrom(ip, uint16(1024+rand.IntN(60000)))}
}

func newRig(t testing.TB) *rig { return newRigAt(t, randomAddress()) }

func newRigAt(t testing.TB, address Address) *rig {
	t.Helper()
	r := &rig{group: quota.NewRoot(), address: address, events: make(chan report.Event, 64)}
	if err := r.group.Register(Device, quota.Conn, quota.SharedBytes); err != nil {
		t.Fatal(err)
	}
	r.Transport = New(Config{Report: func(e report.Event) {
		select {
		case r.events <- e:
		default:
		}
	}})
	r.listener = r.Listen(address, r.group)
	t.Cleanup(func() {
		r.listener.Close()
		r.Close()
		for _, u := range r.group.Usage() {
			if u.Use != 0 {
				t.Errorf("%d of %v are still charged", u.Use, u.Resource)
			}
		}
	})
	return r
}

// An end is one end of a link, as a net.Conn and from the inside.
type end struct {
	*stream.Conn
	inner *conn
}

func newEnd(t testing.TB, l link.Link, addrs link.Addrs) end {
	c := stream.New(l, stream.Config{
		Network: "tcp", Local: net.TCPAddrFromAddrPort(addrs.Local), Remote: net.TCPAddrFromAddrPort(addrs.Remote),
	})
	t.Cleanup(func() { _ = c.Close() })
	return end{c, l.(*conn)}
}

func (r *rig) pair(t testing.TB) (dialed, accepted end) {
	t.Helper()
	l, addrs, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0)
	if err != nil {
		t.Fatal(err)
	}
	a := <-r.listener.Accepted()
	return newEnd(t, l, addrs), newEnd(t, a.Link, a.Addrs)
}

func mustWrite(t testing.TB, c io.Writer, p []byte) {
	t.Helper()
	if _, err := c.Write(p); err != nil {
		t.Fatal(err)
	}
}

func mustRead(t testing.TB, c io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read of %d bytes: error %v, equal %v", len(want), err, bytes.Equal(got, want))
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

// backed returns how many bytes of an end's segment have pages.
func backed(t testing.TB, e end) int {
	t.Helper()
	mem, err := e.inner.segment.View(0, segmentSize(e.inner.tiers()))
	if err != nil {
		t.Fatal(err)
	}
	defer pool.Unmap(mem)
	page := unix.Getpagesize()
	pages := make([]byte, (len(mem)+page-1)/page)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		t.Fatal(errno)
	}
	return (len(pages) - bytes.Count(pages, []byte{0})) * page
}

func TestConformance(t *testing.T) {
	r := newRig(t)
	conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) { return r.pair(t) })
}

func TestConformanceWithoutGrowth(t *testing.T) {
	conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) {
		r := newRig(t)
		a, b := r.pair(t)
		if err := r.group.SetLimits("shm shared_bytes=0"); err != nil {
			t.Fatal(err)
		}
		return a, b
	})
}
