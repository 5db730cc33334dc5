package rdma

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/quota"
)

var profiles = map[string]options{
	"best":      {},
	"iWARP":     both(simnet.Profile{IWARP: true, NoAtomics: true, NoResize: true, MaxInline: 80}),
	"depth 4":   both(simnet.Profile{MaxQPRequests: 4, MaxInline: simnet.None}),
	"different": {client: simnet.Profile{MaxQPRequests: 7, MTU: 1024}, server: simnet.Profile{InitiatorDepth: 1, ResponderResources: 1}},
}

func eachProfile(t *testing.T, test func(*testing.T, *world)) {
	for name, o := range profiles {
		t.Run(name, func(t *testing.T) { simulate(t, o, test) })
	}
}

// unhurried suits tests on the real clock of a machine that may be overloaded.
func unhurried(c *Config) { c.PeerTimeout = 6 * time.Minute }

func conform(t *testing.T, client *node, l *Listener) {
	conntest.Run(t, func(t *testing.T) (dialed, accepted net.Conn) {
		return client.dial(t, l.Addr()), accept(t, l)
	})
}

func TestConformance(t *testing.T) {
	for _, name := range []string{"iWARP", "depth 4"} {
		t.Run(name, func(t *testing.T) {
			o := profiles[name]
			o.tune = unhurried
			w := newWorld(t, o)
			conform(t, w.client.node, w.listener)
		})
	}
	t.Run("UDP", func(t *testing.T) {
		if runtime.GOOS != "linux" {
			t.Skip("the software device has sockets only on Linux")
		}
		onLoopback := func() host {
			n := rand.Uint32()
			driver, err := simnet.OnSocket(netip.AddrFrom4([4]byte{127, byte(n) | 1, byte(n >> 8), byte(n>>16)&0x7f + 1}), simnet.Profile{})
			check(t, err)
			t.Cleanup(func() { _ = driver.Close() })
			return newHost(t, driver, unhurried)
		}
		conform(t, onLoopback().node, onLoopback().listen(t))
	})
}

func TestEndsAgree(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		c, _ := w.pair()
		if a.link.Info().Identity != b.link.Info().Identity || a.link.Info().Identity == c.link.Info().Identity {
			t.Errorf("identities %x and %x, and %x on another link", a.link.Info().Identity, b.link.Info().Identity, c.link.Info().Identity)
		}
		if a.LocalAddr().String() != b.RemoteAddr().String() || a.RemoteAddr().String() != w.listener.Addr().String() ||
			b.LocalAddr().String() != w.listener.Addr().String() {
			t.Errorf("dialer %v to %v, acceptor %v to %v", a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr())
		}
		if a.link.Info().Device != softroce.DeviceName {
			t.Errorf("device %q", a.link.Info().Device)
		}
	})
}

func TestWindowGrowsAndGoesBack(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		idle := int64(os.Getpagesize() + max(32<<10, os.Getpagesize())) // the beacon, and the connection
		for range 2 {
			grow(t, a, b, maxWindow)
			pass(0)
			for _, h := range []host{w.client, w.server} {
				if got := h.stats().PinnedBytes; got < maxWindow || got > maxWindow+idle || got != use(h.quota, quota.PinnedBytes) {
					t.Fatalf("%v pins %d bytes under load, and is charged %d", h.addr, got, use(h.quota, quota.PinnedBytes))
				}
			}
			for range 5 { // small messages are no load
				exchange(t, a, b)
				pass(time.Second)
			}
			for _, h := range []host{w.client, w.server} {
				if got := h.stats().PinnedBytes; got > idle || h.driver.Live().MRs != 2 {
					t.Fatalf("%v pins %d bytes in %d regions when idle", h.addr, got, h.driver.Live().MRs)
				}
			}
		}
	})
}

func TestUnreadWindowIsUnpinnedAndKept(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		idle := w.server.stats().PinnedBytes
		grow(t, a, b, firstWindow)
		pass(0)
		const n = firstWindow / 2
		write(t, a, pattern()[:n])
		pass(5 * time.Second)
		if got := w.server.stats().PinnedBytes; got != idle || a.window() != baseWindow {
			t.Errorf("%d bytes are pinned, not %d, and the window is %d", got, idle, a.window())
		}
		write(t, a, pattern()[n:n+100])
		check(t, read(b, pattern()[:n+100]))
		grow(t, a, b, firstWindow)
	})
}

func TestEndOfStreamGivesWindowBack(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		idle := w.client.stats().PinnedBytes
		grow(t, a, b, firstWindow)
		write(t, a, pattern()[:10000])
		loan, err := a.link.Reserve(100)
		check(t, err)
		check(t, a.CloseWrite())
		pass(0)
		if c, s := w.client.stats().PinnedBytes, w.server.stats().PinnedBytes; c != idle || s != idle {
			t.Errorf("%d and %d bytes are pinned, want %d", c, s, idle)
		}
		clear(loan) // void, but still mapped
		check(t, read(b, pattern()[:10000]))
		wantError(t, readError(b), io.EOF)
		transfer(t, b, a, 1<<20)
	})
}

func TestLoanKeepsItsWindow(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		grow(t, a, b, firstWindow)
		pass(0)
		loan, err := a.link.Reserve(5000)
		check(t, err)
		pass(10 * time.Second)
		n := copy(loan, pattern())
		check(t, a.link.Commit(n, false))
		check(t, read(b, pattern()[:n]))
		if pass(time.Second); n == 0 || a.window() != baseWindow {
			t.Errorf("lent %d bytes, and the window is then %d", n, a.window())
		}
	})
}

func TestFailingToGrowIsHarmless(t *testing.T) {
	for _, side := range []string{"sender", "receiver"} {
		t.Run(side, func(t *testing.T) {
			simulate(t, options{}, func(t *testing.T, w *world) {
				h := map[string]host{"sender": w.client, "receiver": w.server}[side]
				a, b := w.pair()
				check(t, h.quota.SetLimits("soft0 pinned_bytes=200k"))
				transfer(t, a, b, 2<<20)
				if pass(0); a.window() != baseWindow || h.stats().RingsRefused != 1 {
					t.Errorf("the window is %d after %d refusals", a.window(), h.stats().RingsRefused)
				}
				if c, s := w.client.driver.Live().MRs, w.server.driver.Live().MRs; c != 2 || s != 2 {
					t.Errorf("%d and %d regions are left", c, s)
				}
				check(t, h.quota.SetLimits("soft0 pinned_bytes=max"))
				pass(2 * restPeriods * time.Second)
				grow(t, a, b, firstWindow)
			})
		})
	}
}

// Sizes, pauses and faults are random, so that every change of window meets
// every state of the queues.
func TestCommitsStayWhole(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		w.network.SetFaults(simnet.Faults{Loss: 0.001, Duplicate: 0.01, Reorder: 0.001, Delay: 50 * time.Microsecond})
		var wg sync.WaitGroup
		for seed, ends := range [][2]*conn{{a.link, b.link}, {b.link, a.link}} {
			var boundaries sync.Map
			data := pattern()[:4<<20]
			wg.Go(func() { commitAtRandom(t, ends[0], data, uint64(seed), &boundaries) })
			wg.Go(func() { peekAtRandom(t, ends[1], data, uint64(seed), &boundaries) })
		}
		wg.Wait()
		if w.client.stats().RingsPinned < 3 {
			t.Errorf("only %d rings were pinned", w.client.stats().RingsPinned)
		}
	})
}

func commitAtRandom(t *testing.T, c *conn, data []byte, seed uint64, boundaries *sync.Map) {
	random := rand.New(rand.NewPCG(seed, 1))
	for at := 0; at < len(data); {
		room, err := c.Reserve(min(1+random.IntN(1<<random.IntN(18)), len(data)-at))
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
			c.fail(faultClosed)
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
	simulate(t, profiles["depth 4"], func(t *testing.T, w *world) {
		a, b := w.pair()
		const writers, rounds, size = 8, 100, 700
		var waits []func() error
		for _, e := range []end{a, b} {
			for range writers {
				waits = append(waits, start(func() (err error) {
					for i := 0; i < rounds && err == nil; i++ {
						_, err = e.Write(pattern()[:size])
					}
					return err
				}))
			}
			waits = append(waits, start(func() (err error) {
				for i := 0; i < writers*rounds && err == nil; i++ {
					err = read(e, pattern()[:size])
				}
				return err
			}))
		}
		for _, wait := range waits {
			check(t, wait())
		}
	})
}

func TestInlineStepsDown(t *testing.T) {
	for _, test := range []struct {
		profile simnet.Profile
		want    int
	}{
		{simnet.Profile{}, 128},
		{simnet.Profile{MaxInline: 64}, 64},
		{simnet.Profile{MaxInline: 60, TrimInline: true}, 60},
		{simnet.Profile{MaxInline: simnet.None}, 0},
	} {
		simulate(t, both(test.profile), func(t *testing.T, w *world) {
			a, b := w.pair()
			if a.link.inline != test.want {
				t.Errorf("inline size %d, want %d", a.link.inline, test.want)
			}
			for n := 1; n < 260; n++ {
				transfer(t, a, b, n)
			}
		})
	}
}

func TestSlowReaderHoldsOnlyItsWriter(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		c, d := w.pair()
		check(t, a.SetWriteDeadline(time.Now().Add(10*peerTimeout)))
		n, err := a.Write(pattern())
		if wantError(t, err, os.ErrDeadlineExceeded); n != baseWindow {
			t.Errorf("wrote %d bytes to a peer that reads nothing, want %d", n, baseWindow)
		}
		transfer(t, c, d, 1<<20)
		transfer(t, b, a, 1<<20)
		check(t, a.SetWriteDeadline(time.Time{}))
		check(t, read(b, pattern()[:n]))
		exchange(t, a, b)
	})
}

func TestCloseDeliversEverything(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		w.network.SetFaults(simnet.Faults{Delay: 50 * time.Millisecond})
		closed := start(func() error {
			_, err := a.Write(pattern()[:1<<20])
			err = errors.Join(err, a.Close())
			_ = w.client.driver.Close() // the process exits
			return err
		})
		check(t, read(b, pattern()[:1<<20]))
		wantError(t, readError(b), io.EOF)
		check(t, closed())
		_, err := b.Write([]byte{1})
		wantError(t, err, syscall.EPIPE)
		check(t, b.Close())
		if failed := append(w.client.events(report.EventConnFailed), w.server.events(report.EventConnFailed)...); len(failed) > 0 {
			t.Errorf("an orderly close is reported as %v", failed)
		}
	})
}

func TestCloseNeedsNoReader(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a := w.client.dial(t, w.listener.Addr())
		write(t, a, pattern()[:baseWindow])
		check(t, a.Close())
		if pass(0); w.server.driver.Live().QPs != 0 {
			t.Error("the queue pair outlives the peer's Close")
		}
		b := accept(t, w.listener)
		check(t, read(b, pattern()[:baseWindow]))
		wantError(t, readError(b), io.EOF)
	})
}

func TestCloseReportsUndeliveredData(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		w.client.config.AckTimeout = 2 * time.Second // so that the retries outlast the linger
		a, _ := w.pair()
		w.network.Blackhole(w.server.addr, true)
		write(t, a, []byte("lost"))
		began := time.Now()
		wantError(t, a.Close(), syscall.ETIMEDOUT, "VERBLINE_LINGER")
		if took := time.Since(began); took != linger {
			t.Errorf("Close took %v", took)
		}
	})
}

func TestBothCloseAtOnce(t *testing.T) {
	for _, withhold := range []bool{false, true} {
		eachProfile(t, func(t *testing.T, w *world) {
			w.client.driver.WithholdFlushes(withhold)
			w.server.driver.WithholdFlushes(withhold)
			w.network.SetFaults(simnet.Faults{Delay: time.Millisecond})
			for lag := range 12 {
				a, b := w.pair()
				write(t, a, pattern()[:baseWindow])
				write(t, b, pattern()[:baseWindow])
				began, closed := time.Now(), start(a.Close)
				time.Sleep(time.Duration(lag) * time.Millisecond * 2 / 3)
				check(t, errors.Join(b.Close(), closed()))
				if took := time.Since(began); took > 2*flushWait {
					t.Errorf("closing took %v", took)
				}
			}
		})
	}
}

func TestResetComesAfterTheData(t *testing.T) {
	for _, withhold := range []bool{false, true} {
		eachProfile(t, func(t *testing.T, w *world) {
			a, b := w.pair()
			w.server.driver.WithholdFlushes(withhold)
			write(t, a, pattern()[:5000])
			pass(0)
			a.link.fail(faultClosed)
			pass(2 * flushWait)
			check(t, read(b, pattern()[:5000]))
			wantError(t, readError(b), syscall.ECONNRESET, "soft0 port 1", w.client.addr.String(), "without closing")
			_, err := b.Write([]byte{1})
			wantError(t, err, syscall.ECONNRESET)
			if n := len(w.server.events(report.EventConnFailed)); n != 1 {
				t.Errorf("%d failures are reported", n)
			}
		})
	}
}

func TestSteadyStateCosts(t *testing.T) {
	w := newWorld(t, options{tune: unhurried})
	w.client.clock.perPeriod, w.server.clock.perPeriod = 1<<30, 1<<30 // the windows never go back
	a, b := w.pair()
	buffer := make([]byte, 16<<10)
	move := func(from, to end, n int) {
		_, err := from.Write(buffer[:n])
		check(t, err)
		_, err = io.ReadFull(to.Conn, buffer[:n])
		check(t, err)
	}
	const rounds = 1000
	before := w.client.stats()
	if n := testing.AllocsPerRun(rounds, func() { move(a, b, 64); move(b, a, 64) }); n != 0 {
		t.Errorf("%v allocations for a round trip", n)
	}
	// One post for each send, and one for every fourth receive. One send in six completes.
	after := w.client.stats()
	if posts := after.PostCalls - before.PostCalls; posts > rounds+rounds/4+5 {
		t.Errorf("%d posts for %d round trips", posts, rounds)
	}
	if completions := after.Completions - before.Completions; completions > rounds+rounds/6+5 {
		t.Errorf("%d completions for %d round trips", completions, rounds)
	}
	grow(t, a, b, firstWindow)
	if n := testing.AllocsPerRun(rounds, func() { move(a, b, len(buffer)) }); n != 0 {
		t.Errorf("%v allocations for a bulk write", n)
	}
}
