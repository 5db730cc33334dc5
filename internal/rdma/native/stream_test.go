package native

import (
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/quota"
)

func TestConformance(t *testing.T) {
	worlds := map[string]Options{"depth 4": Profiles["depth 4"]}
	for name, profile := range simnet.Adapters {
		worlds[name] = Both(profile)
	}
	for name, o := range worlds {
		t.Run(name, func(t *testing.T) {
			o.Tune = Unhurried
			w := NewWorld(t, o)
			Conform(t, w.Client.Node, w.Listener)
		})
	}
	t.Run("UDP", func(t *testing.T) {
		if runtime.GOOS != "linux" {
			t.Skip("the software device has sockets only on Linux")
		}
		onLoopback := func() Host {
			n := rand.Uint32()
			driver, err := simnet.OnSocket(netip.AddrFrom4([4]byte{127, byte(n) | 1, byte(n >> 8), byte(n>>16)&0x7f + 1}), simnet.Profile{})
			Check(t, err)
			t.Cleanup(func() { _ = driver.Close() })
			return NewHost(t, driver, Unhurried)
		}
		Conform(t, onLoopback().Node, onLoopback().ListenAnywhere(t))
	})
}

func TestWindowGrowsAndGoesBack(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		idle := int64(os.Getpagesize() + max(32<<10, os.Getpagesize())) // the beacon, and the connection
		for range 2 {
			grow(t, a, b, maxWindow)
			Pass(0)
			for _, h := range []Host{w.Client, w.Server} {
				if got := h.DeviceStats().PinnedBytes; got < maxWindow || got > maxWindow+idle || got != Use(h.Quota, quota.PinnedBytes) {
					t.Fatalf("%v pins %d bytes under load, and is charged %d", h.Addr, got, Use(h.Quota, quota.PinnedBytes))
				}
			}
			for range 5 { // small messages are no load
				Exchange(t, a, b)
				Pass(time.Second)
			}
			for _, h := range []Host{w.Client, w.Server} { // each has a block of send buffers
				if got := h.DeviceStats().PinnedBytes; got > idle || h.Driver.Live().MRs != 3 {
					t.Fatalf("%v pins %d bytes in %d regions when idle", h.Addr, got, h.Driver.Live().MRs)
				}
			}
		}
	})
}

func TestUnreadWindowIsUnpinnedAndKept(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		idle := w.Server.DeviceStats().PinnedBytes
		grow(t, a, b, firstWindow)
		Pass(0)
		const n = firstWindow / 2
		Write(t, a, Pattern()[:n])
		Pass(5 * time.Second)
		if got := w.Server.DeviceStats().PinnedBytes; got != idle || windowOf(a) != baseWindow {
			t.Errorf("%d bytes are pinned, not %d, and the window is %d", got, idle, windowOf(a))
		}
		Write(t, a, Pattern()[n:n+100])
		Check(t, Read(b, Pattern()[:n+100]))
		grow(t, a, b, firstWindow)
	})
}

func TestEndOfStreamGivesWindowBack(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		idle := w.Client.DeviceStats().PinnedBytes
		grow(t, a, b, firstWindow)
		Write(t, a, Pattern()[:10000])
		loan, err := a.Link.Reserve(100)
		Check(t, err)
		Check(t, a.CloseWrite())
		Pass(0)
		if c, s := w.Client.DeviceStats().PinnedBytes, w.Server.DeviceStats().PinnedBytes; c != idle+rdma.SendBuffersSize || s != idle {
			t.Errorf("%d and %d bytes are pinned, want %d", c, s, idle)
		}
		clear(loan) // void, but still mapped
		Check(t, Read(b, Pattern()[:10000]))
		WantError(t, ReadError(b), io.EOF)
		Transfer(t, b, a, 1<<20)
	})
}

func TestLoanKeepsItsWindow(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		grow(t, a, b, firstWindow)
		Pass(0)
		loan, err := a.Link.Reserve(5000)
		Check(t, err)
		Pass(10 * time.Second)
		n := copy(loan, Pattern())
		Check(t, a.Link.Commit(n, false))
		Check(t, Read(b, Pattern()[:n]))
		if Pass(time.Second); n == 0 || windowOf(a) != baseWindow {
			t.Errorf("lent %d bytes, and the window is then %d", n, windowOf(a))
		}
	})
}

func TestFailingToGrowIsHarmless(t *testing.T) {
	for _, side := range []string{"sender", "receiver"} {
		t.Run(side, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				h := map[string]Host{"sender": w.Client, "receiver": w.Server}[side]
				a, b := w.Pair()
				Check(t, h.Quota.SetLimits("soft0 pinned_bytes=200k"))
				Transfer(t, a, b, 2<<20)
				if Pass(0); windowOf(a) != baseWindow || h.DeviceStats().RingsRefused != 1 {
					t.Errorf("the window is %d after %d refusals", windowOf(a), h.DeviceStats().RingsRefused)
				}
				if c, s := w.Client.Driver.Live().MRs, w.Server.Driver.Live().MRs; c != 3 || s != 2 { // the sender has its send buffers
					t.Errorf("%d and %d regions are left", c, s)
				}
				Check(t, h.Quota.SetLimits("soft0 pinned_bytes=max"))
				Pass(2 * restPeriods * time.Second)
				grow(t, a, b, firstWindow)
			})
		})
	}
}

// Sizes, pauses and faults are random, so that every change of window meets
// every state of the queues.
func TestCommitsStayWhole(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		w.Network.SetFaults(simnet.Faults{Loss: 0.001, Duplicate: 0.01, Reorder: 0.001, Delay: 50 * time.Microsecond})
		var wg sync.WaitGroup
		for seed, ends := range [][2]*conn{{inner(a), inner(b)}, {inner(b), inner(a)}} {
			var boundaries sync.Map
			data := Pattern()[:4<<20]
			wg.Go(func() { commitAtRandom(t, ends[0], data, uint64(seed), &boundaries) })
			wg.Go(func() { peekAtRandom(t, ends[1], data, uint64(seed), &boundaries) })
		}
		wg.Wait()
		if w.Client.DeviceStats().RingsPinned < 3 {
			t.Errorf("only %d rings were pinned", w.Client.DeviceStats().RingsPinned)
		}
	})
}

func commitAtRandom(t *testing.T, c *conn, data []byte, seed uint64, boundaries *sync.Map) {
	random := rand.New(rand.NewPCG(seed, 1))
	for at := 0; at < len(data); {
		want := min(1+random.IntN(1<<random.IntN(18)), len(data)-at)
		if boundaries.Store(at+want, true); c.Put(link.Unframed, data[at:at+want]) {
			at += want
			continue
		}
		boundaries.Delete(at + want)
		room, err := c.Reserve(want)
		if room == nil && err == nil {
			c.Wait(link.Send)
			continue
		}
		at += copy(room, data[at:])
		boundaries.Store(at, true)
		if err := errors.Join(err, c.Commit(len(room), at < len(data) && random.IntN(3) == 0)); err != nil {
			t.Error(err)
			return
		}
		if random.IntN(60) == 0 {
			time.Sleep(time.Duration(random.IntN(6)) * time.Second)
		}
	}
}

func peekAtRandom(t *testing.T, c *conn, data []byte, seed uint64, boundaries *sync.Map) {
	random := rand.New(rand.NewPCG(seed, 2))
	for at := 0; at < len(data); {
		p, err := c.Peek()
		if p == nil && err == nil {
			c.Wait(link.Recv)
			continue
		}
		if _, whole := boundaries.Load(at + len(p)); err != nil || !whole || string(p) != string(data[at:at+len(p)]) {
			t.Errorf("Peek at %d gives %d bytes that are wrong or end inside a Commit: %v", at, len(p), err)
			c.Reset()
			return
		}
		if random.IntN(60) == 0 {
			time.Sleep(time.Duration(random.IntN(6)) * time.Second)
		}
		n := min(len(p), 1+random.IntN(2*len(p)))
		c.Release(n)
		at += n
	}
}

func TestShallowQueuesDoNotOverflow(t *testing.T) {
	Simulate(t, Profiles["depth 4"], func(t *testing.T, w *World) {
		a, b := w.Pair()
		const writers, rounds, size = 8, 100, 700
		var waits []func() error
		for _, e := range []End{a, b} {
			for range writers {
				waits = append(waits, Start(func() (err error) {
					for i := 0; i < rounds && err == nil; i++ {
						_, err = e.Write(Pattern()[:size])
					}
					return err
				}))
			}
			waits = append(waits, Start(func() (err error) {
				for i := 0; i < writers*rounds && err == nil; i++ {
					err = Read(e, Pattern()[:size])
				}
				return err
			}))
		}
		for _, wait := range waits {
			Check(t, wait())
		}
	})
}

func TestSlowReaderHoldsOnlyItsWriter(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		c, d := w.Pair()
		Check(t, a.SetWriteDeadline(time.Now().Add(10*PeerTimeout)))
		n, err := a.Write(Pattern())
		if WantError(t, err, os.ErrDeadlineExceeded); n < defaultBuffer || n > defaultBuffer+2<<20 {
			t.Errorf("wrote %d bytes to a peer that reads nothing, want about %d", n, defaultBuffer)
		}
		Transfer(t, c, d, 1<<20)
		Transfer(t, b, a, 1<<20)
		Check(t, a.SetWriteDeadline(time.Time{}))
		Check(t, Read(b, Pattern()[:n]))
		Exchange(t, a, b)
	})
}

func TestCloseDeliversEverything(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		w.Network.SetFaults(simnet.Faults{Delay: 10 * time.Millisecond})
		closed := Start(func() error {
			_, err := a.Write(Pattern()[:1<<20])
			err = errors.Join(err, a.Close())
			_ = w.Client.Driver.Close() // the process exits
			return err
		})
		Check(t, Read(b, Pattern()[:1<<20]))
		WantError(t, ReadError(b), io.EOF)
		Check(t, closed())
		_, err := b.Link.Reserve(1)
		WantError(t, err, syscall.EPIPE)
		Check(t, b.Close())
		if failed := append(w.Client.Events(report.EventConnFailed), w.Server.Events(report.EventConnFailed)...); len(failed) > 0 {
			t.Errorf("an orderly close is reported as %v", failed)
		}
	})
}

func TestCloseNeedsNoReader(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a := w.Client.MustDial(t, w.Listener.Addr())
		Write(t, a, Pattern()[:baseWindow])
		Check(t, a.Close())
		if Pass(0); w.Server.Driver.Live().QPs != 0 {
			t.Error("the queue pair outlives the peer's Close")
		}
		b := Accept(t, w.Listener)
		Check(t, Read(b, Pattern()[:baseWindow]))
		WantError(t, ReadError(b), io.EOF)
	})
}

func TestCloseReportsUndeliveredData(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		// The retries must outlast the linger.
		a := w.AddHost(w.Options.Client, func(c *rdma.Config) { c.AckTimeout = 2 * time.Second }).MustDial(t, w.Listener.Addr())
		Accept(t, w.Listener)
		w.Network.Blackhole(w.Server.Addr, true)
		Write(t, a, []byte("lost"))
		began := time.Now()
		WantError(t, a.Close(), syscall.ETIMEDOUT, "VERBLINE_LINGER")
		if took := time.Since(began); took != Linger {
			t.Errorf("Close took %v", took)
		}
	})
}

func TestBothCloseAtOnce(t *testing.T) {
	for _, withhold := range []bool{false, true} {
		EachProfile(t, func(t *testing.T, w *World) {
			w.Client.Driver.WithholdFlushes(withhold)
			w.Server.Driver.WithholdFlushes(withhold)
			w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
			for lag := range 12 {
				a, b := w.Pair()
				Write(t, a, Pattern()[:baseWindow])
				Write(t, b, Pattern()[:baseWindow])
				began, closed := time.Now(), Start(a.Close)
				time.Sleep(time.Duration(lag) * time.Millisecond * 2 / 3)
				Check(t, errors.Join(b.Close(), closed()))
				if took := time.Since(began); took > 2*time.Second {
					t.Errorf("closing took %v", took)
				}
			}
		})
	}
}

func TestSteadyStateCounts(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		const rounds = 1000
		var before rdma.DeviceStats
		for i := range signaledWrites + rounds {
			if i == signaledWrites {
				before = w.Client.DeviceStats()
			}
			Exchange(t, a, b)
		}
		// One post for each send, and one for every fourth receive. Half a queue of sends shares a completion.
		after := w.Client.DeviceStats()
		if posts := after.PostCalls - before.PostCalls; posts > rounds+rounds/4+5 {
			t.Errorf("%d posts for %d round trips", posts, rounds)
		}
		if completions := after.Completions - before.Completions; completions > rounds+rounds/(sendDepth/2)+5 {
			t.Errorf("%d completions for %d round trips", completions, rounds)
		}
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	w := NewWorld(t, Options{Tune: Unhurried})
	a, b := w.Pair()
	buffer := make([]byte, 16<<10)
	move := func(from, to End, n int) {
		_, err := from.Write(buffer[:n])
		Check(t, err)
		_, err = io.ReadFull(to.Conn, buffer[:n])
		Check(t, err)
	}
	const rounds = 1000
	if n := testing.AllocsPerRun(rounds, func() { move(a, b, 64); move(b, a, 64) }); n != 0 {
		t.Errorf("%v allocations for a round trip", n)
	}
	grow(t, a, b, firstWindow)
	if n := testing.AllocsPerRun(rounds, func() { move(a, b, len(buffer)) }); n != 0 {
		t.Errorf("%v allocations for a bulk write", n)
	}
}
