package native

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/quota"
)

const stripedSize = 4 << 20

var limitedRate = simnet.Faults{Rate: 100 << 20, Delay: 10 * time.Microsecond}

// stripe moves the regions' bytes until the stripe has all that it needs.
func (e *channelEnd) stripe(t *testing.T) {
	for range 2 {
		Check(t, e.move(t.Context(), link.Read, stripedSize))
		Pass(0)
	}
}

func stripesOf(e End) int {
	c := inner(e)
	c.Lock()
	defer c.Unlock()
	return len(c.striping.stripes)
}

// The times are on the simulated clock, so they do not depend on the machine.
func TestTwoRailsAddUp(t *testing.T) {
	for side := range 2 {
		var took [2][2]time.Duration
		for rails := range took {
			simulateResuming(t, resumeOptions{rails: rails == 1}, func(t *testing.T, w *resuming) {
				p := w.channels(t, stripedSize)
				w.Network.SetFaults(limitedRate)
				p[side].stripe(t)
				for i, verb := range []link.Verb{link.Read, link.Write} {
					copy(p[side].bytes, Pattern()[1+i:])
					began := time.Now()
					Check(t, p[side].move(t.Context(), verb, stripedSize))
					if took[rails][i] = time.Since(began); !bytes.Equal(p[0].bytes, p[1].bytes) {
						t.Errorf("verb %d moved other bytes", verb)
					}
				}
				if conns := Use(w.Server.Quota, quota.Conn); conns != 1 || rails == 1 && Use(w.backups[1].Quota, quota.Conn) != 0 {
					t.Errorf("%d connections are charged", conns)
				}
			})
		}
		for i := range 2 {
			if took[0][i] < took[1][i]*17/10 {
				t.Errorf("side %d, verb %d: %v on one rail and %v on two", side, i+1, took[0][i], took[1][i])
			}
		}
	}
}

func TestOnlyLargeOperationsOpenStripes(t *testing.T) {
	simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
		p := w.channels(t, stripedSize)
		sent := Start(func() error { return p[0].Send(t.Context(), Pattern()[:1<<20]) })
		_, err := p[1].Recv(t.Context(), nil)
		Check(t, errors.Join(err, sent(), p[0].move(t.Context(), link.Read, 256<<10), p[1].move(t.Context(), link.Write, 256<<10)))
		if Pass(time.Second); w.backups[0].Driver.Counters()["sent_pkts"] != 0 {
			t.Error("the second rail was used")
		}
	})
}

func TestReadOutlivesItsStripe(t *testing.T) {
	failures := map[string]func(*resuming, bool){
		"silence":                   func(w *resuming, on bool) { w.Network.Blackhole(w.backups[1].Addr, on) },
		"the dialer's port":         func(w *resuming, on bool) { w.backups[0].Driver.SetPort(!on) },
		"the listener's queue pair": func(w *resuming, _ bool) { failQueuePairs(w.backups[1]) },
	}
	for name, fail := range failures {
		for side := range 2 {
			simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
				p := w.channels(t, stripedSize)
				w.Network.SetFaults(limitedRate)
				p[side].stripe(t)
				copy(p[1-side].bytes, Pattern())
				time.AfterFunc(5*time.Millisecond, func() { fail(w, true) })
				began := time.Now()
				Check(t, p[side].move(t.Context(), link.Read, stripedSize))
				if took := time.Since(began); took > 1500*time.Millisecond || !bytes.Equal(p[0].bytes, p[1].bytes) || moves(p[0].end) != 0 {
					t.Errorf("%s, side %d: after %v and %d moves, or with other bytes", name, side, took, moves(p[0].end))
				}
				fail(w, false)
				if Pass(firstHoldDown - 2*time.Second); stripesOf(p[0].end)+stripesOf(p[1].end) != 0 {
					t.Errorf("%s: a stripe is left, or was not held down", name)
				}
				if Pass(10 * time.Second); stripesOf(p[0].end) != 1 || stripesOf(p[1].end) != 1 {
					t.Errorf("%s: the stripe has not come back", name)
				}
			})
		}
	}
}

// delayedWrite starts a write, of which the part on the stripe takes 500 ms to
// arrive and is sent only once. The other part has landed when it returns.
func delayedWrite(t *testing.T, w *resuming, a End, local link.Registration, remote link.Key) (wait func() error) {
	write := func(offset uint64) func() error {
		return Operate(a, link.Operation{Verb: link.Write, Local: local, Remote: remote, RemoteOffset: offset, Length: 64 << 10})
	}
	w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
	for range 4 { // opens the stripe, pins the memory and fetches the key
		first, second := write(0), write(0)
		Check(t, errors.Join(first(), second()))
		Pass(20 * time.Millisecond)
	}
	direct := write(0)
	w.Network.SetFaults(simnet.Faults{Delay: 500 * time.Millisecond})
	striped := write(64 << 10)
	w.Network.SetFaults(simnet.Faults{})
	w.Network.SetFilter(func(from, _ netip.Addr, _ *wire.Packet) bool { return from != w.backups[0].Addr })
	Check(t, direct())
	return striped
}

// Leases rely on this: a write that has returned, and a peer that has closed or
// been cut off, can change nothing more.
func TestLateWriteOfAStripeLandsNowhere(t *testing.T) {
	ends := map[string]func(t *testing.T, w *resuming, a, b End, write func() error){
		"": func(*testing.T, *resuming, End, End, func() error) {},
		"the stripe fails": func(t *testing.T, w *resuming, _, _ End, write func() error) {
			failQueuePairs(w.backups[0])
			WantError(t, write(), link.ErrOutcomeUnknown)
		},
		"the connection moves": func(t *testing.T, w *resuming, _, _ End, write func() error) {
			failQueuePairs(w.Client)
			WantError(t, write(), link.ErrOutcomeUnknown)
		},
		"the holder closes": func(t *testing.T, _ *resuming, a, b End, _ func() error) {
			a.Link.Close()
			_, err := b.Fabric().ReceiveControl(t.Context(), new([link.MaxControl]byte))
			WantError(t, err, io.EOF)
		},
		"the owner resets": func(_ *testing.T, _ *resuming, _, b End, _ func() error) { b.Link.Reset() },
	}
	for name, end := range ends {
		simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			theirs, remote := Register(t, b, 128<<10, link.PeerWrite)
			ours, local := Register(t, a, 64<<10, 0)
			ours[0] = 1
			end(t, w, a, b, delayedWrite(t, w, a, local, remote.Key()))
			early, open := theirs[64<<10], len(w.backups[1].Driver.QPs())
			Pass(time.Second)
			if early != 0 || (theirs[64<<10] == 1) != (name == "") || (open == 1) != (name == "") {
				t.Errorf("%q: the byte was %d and is %d, and the owner had %d stripes", name, early, theirs[64<<10], open)
			}
		})
	}
}

func TestMemoryThatCannotBePinnedTwiceStaysOnTheFirstRail(t *testing.T) {
	for full := range 2 {
		simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
			w.backups[full].Driver.SetMemlock(1 << 20)
			w.Network.SetFaults(limitedRate)
			striping, spread := w.channels(t, stripedSize), w.channels(t, stripedSize)
			striping[0].stripe(t)
			Pass(20 * time.Second)
			wantDevice(t, "soft1", spread[0].end)
			spread[0].stripe(t)
			wantDevice(t, "soft0", spread[0].end)
		})
	}
}

func TestChannelSpreadsUntilItsFirstAtomic(t *testing.T) {
	for side := range 2 {
		simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
			w.pair()
			p := w.channels(t, 4096)
			Pass(20 * time.Second)
			Check(t, p[side].move(t.Context(), link.Write, 8))
			wantDevice(t, "soft1", p[0].end, p[1].end)
			began := time.Now()
			if Check(t, p[side].add(t.Context(), 0)); time.Since(began) > 100*time.Millisecond || binary.NativeEndian.Uint64(p[1-side].bytes) != 1 {
				t.Errorf("after %v, the word is %x", time.Since(began), p[1-side].bytes[:8])
			}
			Pass(time.Minute)
			wantDevice(t, "soft0", p[0].end, p[1].end)
		})
	}
}

func TestAtomicFailsWhileTheFirstRailIsDown(t *testing.T) {
	for side := range 2 {
		simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
			w.pair()
			p := w.channels(t, 4096)
			Pass(20 * time.Second)
			w.Network.Blackhole(w.Server.Addr, true)
			for _, limit := range []time.Duration{(returnSeconds + 1) * time.Second, 0} {
				began := time.Now()
				if WantError(t, p[side].add(t.Context(), 0), link.ErrAtomicsUnavailable); time.Since(began) > limit {
					t.Errorf("it failed after %v", time.Since(began))
				}
			}
			w.Network.Blackhole(w.Server.Addr, false)
			Pass(time.Minute)
			if Check(t, p[side].add(t.Context(), 0)); binary.NativeEndian.Uint64(p[1-side].bytes) != 1 {
				t.Errorf("the word is %x", p[1-side].bytes[:8])
			}
		})
	}
}

func TestStripeNeedsAFreshRequestAndTheFeature(t *testing.T) {
	for _, rails := range []bool{true, false} {
		simulateResuming(t, resumeOptions{rails: rails}, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			ticket := inner(a).resume.ticket
			request := resumeGreeting{receives: minDepth, mtu: 1024, place: placeStripe, number: ticket.number, epoch: 1}.encode(&ticket, macRequest)
			for i, want := range []bool{rails, false} {
				if answer := takeover(t, w, a, request); (answer.Type == verbs.ConnectResponse) != want {
					t.Errorf("with rails %v, request %d is answered with %+v", rails, i, answer)
				}
			}
			Exchange(t, a, b)
			c := inner(a)
			c.Lock()
			c.queueFrame(header{kind: frameWish, length: wishForStripes}) // only a listener may
			c.PostSends()
			c.Unlock()
			WantError(t, ReadError(b), syscall.EPROTO)
		})
	}
}

// The Parted frame takes the connection's own rail, so it can overtake the reply that opens its stripe.
func TestReadOutlivesAStripeThatEndsWhileItOpens(t *testing.T) {
	simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
		w.pair()
		p := w.channels(t, stripedSize)
		Pass(20 * time.Second) // it spreads, so its stripe needs no keys
		w.Network.SetFaults(simnet.Faults{Delay: 10 * time.Millisecond})
		c := inner(p[0].end)
		c.Lock()
		c.wantStripes()
		c.Unlock()
		for i := 0; stripesOf(p[1].end) == 0; i++ {
			if Pass(time.Millisecond); i == 1000 {
				t.Fatal("the listener has no stripe")
			}
		}
		w.Network.SetFaults(simnet.Faults{})
		w.Network.SetFilter(func(from, _ netip.Addr, _ *wire.Packet) bool { return from != w.Server.Addr })
		c = inner(p[1].end)
		c.Lock()
		c.endStripes()
		c.Unlock()
		Pass(20 * time.Millisecond)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		Check(t, p[0].move(ctx, link.Read, stripedSize))
	})
}
