package native

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/wait"
)

// fill writes in pieces of one size until a Write has blocked for a second.
func fill(t *testing.T, e End, piece int) (total int) {
	t.Helper()
	defer func() { Check(t, e.SetWriteDeadline(time.Time{})) }()
	for total < len(Pattern()) {
		Check(t, e.SetWriteDeadline(time.Now().Add(time.Second)))
		n, err := e.Write(Pattern()[total:min(total+piece, len(Pattern()))])
		if total += n; err != nil {
			WantError(t, err, os.ErrDeadlineExceeded)
			break
		}
	}
	return total
}

func wantHeld(t *testing.T, n, least, most int) {
	t.Helper()
	if n < least || n > most {
		t.Fatalf("%d bytes were taken with nobody reading, want %d to %d", n, least, most)
	}
}

func chunks(e End) int {
	c := inner(e)
	c.Lock()
	defer c.Unlock()
	return len(c.rx.overflow.chunks) + len(c.tx.overflow.chunks)
}

// version1 makes a host speak as the first release did.
func version1(t *testing.T, w *World, h Host) {
	h.Protocols = []rdma.Protocol{Protocol{Version1: true}}
	w.Listener = w.Server.ListenAnywhere(t)
}

func TestUnreadBytesAreHeldByThePeer(t *testing.T) {
	for name, test := range map[string]struct {
		piece  int
		limits string
	}{
		"one write":       {8 << 20, "pinned_bytes=max"},
		"small writes":    {61, "pinned_bytes=max"},
		"no window":       {8 << 20, "pinned_bytes=100k"},
		"no send buffers": {1000, "mr=2"},
	} {
		t.Run(name, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				Check(t, w.Client.Quota.SetLimits("soft0 "+test.limits))
				a, b := w.Pair()
				Transfer(t, a, b, 1)
				n := fill(t, a, test.piece)
				wantHeld(t, n, defaultBuffer, defaultBuffer+2<<20)
				Check(t, a.Close()) // so all of it was delivered
				Check(t, Read(b, Pattern()[:n]))
				WantError(t, ReadError(b), io.EOF)
			})
		})
	}
}

func TestBuffersShrink(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		for range 2 {
			n := fill(t, a, 1<<20)
			wantHeld(t, n, defaultBuffer, defaultBuffer+2<<20)
			Check(t, Read(b, Pattern()[:n]))
			if Pass(5 * time.Second); chunks(a)+chunks(b) != 0 || windowOf(a) != baseWindow {
				t.Fatalf("%d and %d chunks and a window of %d are left", chunks(a), chunks(b), windowOf(a))
			}
		}
	})
}

func TestReaderThatKeepsUpNeedsNoOverflow(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		written := StartWrite(a, Pattern())
		for piece := range slices.Chunk(Pattern(), 64<<10) {
			Check(t, Read(b, piece))
			if time.Sleep(readerStall / 4); chunks(a)+chunks(b) != 0 {
				t.Fatal("bytes are copied to an overflow")
			}
		}
		Check(t, written())
	})
}

func TestWriterDoesNotWaitForAPausedPeer(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		w.Network.Blackhole(w.Server.Addr, true)
		n := fill(t, a, 5000)
		wantHeld(t, n, defaultBuffer, defaultBuffer)
		w.Network.Blackhole(w.Server.Addr, false)
		Check(t, a.Close())
		Check(t, Read(b, Pattern()[:n]))
		WantError(t, ReadError(b), io.EOF)
	})
}

func TestLoanIsNotMovedOrOverwritten(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Write(t, a, []byte("lent"))
		Pass(0)
		loan, err := b.Link.Peek()
		Check(t, err)
		n := fill(t, a, 1<<20)
		if wantHeld(t, n+len(loan), defaultBuffer, defaultBuffer); string(loan) != "lent" {
			t.Errorf("the loan now reads %q", loan)
		}
		b.Link.Release(len(loan))
		Check(t, Read(b, Pattern()[:n]))
	})
}

func TestSetBuffer(t *testing.T) {
	for _, size := range []int{64 << 10, 6 << 20} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			a, b := w.Pair()
			b.Link.SetBuffer(link.Recv, size)
			wantHeld(t, fill(t, a, 1<<20), size, size+min(size, 2<<20))

			c, _ := w.Pair()
			c.Link.SetBuffer(link.Send, size)
			w.Network.Blackhole(w.Server.Addr, true)
			wantHeld(t, fill(t, c, 1<<20), size, size)
		})
	}
}

func TestLackOfMemoryOnlyBlocksTheWriter(t *testing.T) {
	var short atomic.Bool
	short.Store(true)
	Simulate(t, Options{Tune: func(c *rdma.Config) {
		c.Spend = func(cost sys.Cost, spend func() error) error {
			if short.Load() && cost.Memory >= minChunk {
				return syscall.ENOMEM
			}
			return spend()
		}
	}}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		wantHeld(t, fill(t, a, 1<<20), baseWindow, baseWindow)
		short.Store(false)
		Write(t, a, Pattern()[baseWindow:2<<20])
		Check(t, Read(b, Pattern()[:2<<20]))
	})
}

func TestVersion1PeerGetsNoExtension(t *testing.T) {
	for _, dialer := range []bool{true, false} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			version1(t, w, map[bool]Host{true: w.Client, false: w.Server}[dialer])
			a := w.Client.MustDial(t, w.Listener.Addr())
			if !a.Link.Accepted() {
				t.Error("the dialer waits for an answer that cannot come")
			}
			b := Accept(t, w.Listener)
			for _, ends := range [][2]End{{a, b}, {b, a}} {
				Write(t, ends[0], Pattern()[:defaultBuffer])
				Check(t, Read(ends[1], Pattern()[:defaultBuffer]))
			}
			c := w.Client.MustDial(t, w.Listener.Addr())
			Pass(0)
			w.Listener.Close()
			if err := ReadError(c); !errors.Is(err, syscall.ECONNRESET) || errors.Is(err, link.ErrNotAccepted) {
				t.Errorf("got %v, want a plain reset", err)
			}
		})
	}
}

// dialLink returns a bare link, which the test ends.
func dialLink(t *testing.T, w *World) link.Link {
	l, _, err := w.Client.Dial(t.Context(), Protocol{}, w.Listener.Addr(), rdma.DialOptions{IWARP: true})
	Check(t, err)
	t.Cleanup(func() { link.Discard(l) })
	return l
}

func TestDialerLearnsOfAcceptance(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		l := dialLink(t, w)
		l.Bind(link.Owner{NotAccepted: func() { t.Error("an accepted link is declined") }})
		l.Close()
		taken := <-w.Listener.Accepted()
		if Pass(0); l.Accepted() || !l.Delivery().Done {
			t.Fatal("the link is accepted before Bind, or Close waits for that")
		}
		NewEnd(t, taken.Link, taken.Addrs)
		for !l.Accepted() {
			l.Wait(link.Send)
		}
		w.Listener.Close()
		Pass(0)
	})
}

func TestDialerLearnsThatItIsDeclined(t *testing.T) {
	for _, state := range []string{"idle", "closed", "unbound", "uncommitted", "discarded"} {
		t.Run(state, func(t *testing.T) {
			EachProfile(t, func(t *testing.T, w *World) {
				w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
				var calls atomic.Int32
				l, owner := dialLink(t, w), link.Owner{NotAccepted: func() { calls.Add(1) }}
				if state != "unbound" {
					l.Bind(owner)
				}
				switch state {
				case "closed":
					l.Close()
					Pass(0)
				case "discarded":
					link.Discard((<-w.Listener.Accepted()).Link)
				case "idle", "unbound":
					Pass(0)
				}
				w.Listener.Close()
				Check(t, w.Server.Driver.Close()) // the process exits
				if Pass(0); state == "unbound" {
					l.Bind(owner)
					Pass(0)
				}
				_, err := l.Peek()
				WantError(t, err, link.ErrNotAccepted)
				WantError(t, err, syscall.ECONNRESET)
				if failed := w.Client.Events(report.EventConnFailed); calls.Load() != 1 || l.Accepted() || len(failed) > 0 {
					t.Errorf("the owner was told %d times, with events %v", calls.Load(), failed)
				}
			})
		})
	}
}

func TestListenerCloseIsBoundedWithASilentDialer(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		for range 5 {
			dialLink(t, w)
		}
		Pass(0)
		w.Network.Blackhole(w.Client.Addr, true)
		began := time.Now()
		if w.Listener.Close(); time.Since(began) != declineWait {
			t.Errorf("Close took %v", time.Since(began))
		}
	})
}

func TestSilenceIsSharedByAPeersLinks(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		first, second := dialLink(t, w), dialLink(t, w)
		elsewhere := w.AddHost(w.Options.Client).ListenAnywhere(t)
		other := w.Client.MustDial(t, elsewhere.Addr()).Link
		Pass(0)
		w.Network.Blackhole(w.Server.Addr, true)
		first.Close()
		if d := first.Delivery(); d.Silence != 0 || d.Done {
			t.Fatalf("at first: %+v", d)
		}
		Pass(100 * time.Millisecond)
		second.Close()
		if a, b, c := first.Delivery().Silence, second.Delivery().Silence, other.Delivery().Silence; a != 100*time.Millisecond || b != a || c != 0 {
			t.Errorf("the silences are %v and %v, and %v for another peer", a, b, c)
		}
		w.Network.Blackhole(w.Server.Addr, false)
		if Pass(time.Second); first.Delivery() != (link.Delivery{Done: true}) {
			t.Errorf("in the end: %+v", first.Delivery())
		}
	})
}

func TestDeliveryIsKnownBeforeThePeerFallsSilent(t *testing.T) {
	for _, writes := range []int{1, 2, signaledWrites + 1, signaledWrites + 2} {
		EachProfile(t, func(t *testing.T, w *World) {
			a, b := w.Pair()
			for range writes {
				Transfer(t, a, b, 10)
			}
			if Pass(time.Microsecond); writes > signaledWrites || w.Options.Client.IWARP {
				Pass(3 * writePause)
			}
			w.Network.Blackhole(w.Server.Addr, true)
			began := time.Now()
			if Check(t, a.Close()); time.Since(began) > 100*time.Millisecond {
				t.Errorf("after %d writes, Close took %v", writes, time.Since(began))
			}
		})
	}
}

func TestPeerThatDoesNotReadIsNotSilent(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Write(t, a, []byte("lent"))
		Pass(0)
		_, _ = b.Link.Peek() // so the receiver cannot empty its window
		Write(t, a, Pattern()[:1<<20])
		a.Link.Close()
		before := w.Client.DeviceStats().WorkRequests
		for range 10 {
			if d := a.Link.Delivery(); d.Silence != 0 || d.Pending < 512<<10 {
				t.Fatalf("%+v", d)
			}
			Pass(0)
		}
		if n := w.Client.DeviceStats().WorkRequests - before; n > 10 {
			t.Errorf("%d requests for ten probes", n)
		}
		b.Link.Release(0)
	})
}

func TestPendingFallsOnASlowLink(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, _ := w.Pair()
		w.Network.SetFaults(simnet.Faults{Delay: 200 * time.Millisecond})
		Write(t, a, Pattern()[:1<<20])
		a.Link.Close()
		for last, still := 2<<20, 0; !a.Link.Delivery().Done; still++ {
			if pending := a.Link.Delivery().Pending; pending < last {
				last, still = pending, 0
			} else if still > 20 {
				t.Fatalf("%d bytes stay pending for 2 s", pending)
			}
			Pass(100 * time.Millisecond)
		}
		Check(t, a.Link.Delivery().Err)
	})
}

func TestAcceptedLinksHaveDistinctAddresses(t *testing.T) {
	var remotes link.RemoteAddrs
	Simulate(t, Options{Tune: func(c *rdma.Config) { c.Remotes = &remotes }}, func(t *testing.T, w *World) {
		from := netip.AddrPortFrom(w.Client.Addr, 40000)
		connect := func() (a, b End) {
			l, addrs, err := w.Client.Dial(t.Context(), Protocol{}, w.Listener.Addr(), rdma.DialOptions{Local: from})
			Check(t, err)
			a, b = NewEnd(t, l, addrs), Accept(t, w.Listener)
			if a.LocalAddr().String() != b.RemoteAddr().String() {
				t.Errorf("the dialer is at %v, and the listener sees %v", a.LocalAddr(), b.RemoteAddr())
			}
			Check(t, a.Close())
			Pass(0)
			return a, b
		}
		_, first := connect()
		_, second := connect()
		Check(t, first.Close())
		Pass(0)
		_, third := connect()
		if want := from.String(); first.RemoteAddr().String() != want || second.RemoteAddr().String() == want || third.RemoteAddr().String() != want {
			t.Errorf("the addresses are %v, %v and %v", first.RemoteAddr(), second.RemoteAddr(), third.RemoteAddr())
		}
	})
}

func TestLongWriteNeedsNoLaterCall(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Exchange(t, a, b)
		// After polling, a reader leaves the completion queue unarmed for a millisecond.
		var waiter wait.Waiter
		wait.SetCPUQuota(64)
		Write(t, b, []byte("x"))
		a.Fabric().Spin(&waiter, func() bool { time.Sleep(time.Microsecond); return true })
		wait.SetCPUQuota(1)
		Write(t, b, []byte("y"))
		Pass(time.Microsecond)
		Write(t, a, Pattern()[:baseWindow])
		began := time.Now()
		if Check(t, Read(b, Pattern()[:baseWindow])); time.Since(began) != 0 {
			t.Errorf("the last frames waited %v", time.Since(began))
		}
	})
}

func TestIdleConnectionsPinThreePages(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		const count = 20
		for range count {
			a, b := w.Pair()
			Transfer(t, a, b, 5000)
		}
		page := int64(os.Getpagesize())
		each := (IdlePinned + page - 1) / page * page
		if got := w.Client.DeviceStats().PinnedBytes; got != page+2*count*each {
			t.Errorf("%d bytes are pinned while all are busy", got)
		}
		Pass(4 * time.Second)
		if got := w.Client.DeviceStats().PinnedBytes; got != page+(count+4)*each || IdlePinned > 12<<10 {
			t.Errorf("%d bytes are pinned while all are idle", got)
		}
		a, b := w.Pair()
		before := w.Client.Driver.Live().MRs
		if Transfer(t, a, b, 5000); w.Client.Driver.Live().MRs != before {
			t.Error("a block was pinned while the pool had one")
		}
	})
}
