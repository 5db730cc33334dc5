package native

import (
	"io"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// fixedTimer is a device that, like an adapter, sends again only on a NAK or its ACK timeout.
var fixedTimer = Both(simnet.Profile{FixedTimer: true})

func call(t *testing.T, a, b End, size int) {
	t.Helper()
	Transfer(t, a, b, size)
	Transfer(t, b, a, size)
}

// Whichever packet of a run of calls is lost, nobody waits for the ACK timeout.
func TestOneLostPacketCostsMilliseconds(t *testing.T) {
	const near, far = 5 * time.Microsecond, slowAnswer
	for _, c := range []struct {
		size, warm, packets int
		delay               time.Duration
	}{{64, 2, 60, near}, {64, 2 * signaledWrites, 20, near}, {16 << 10, 1, 120, near}, {64, 2, 20, far}, {64, 2 * signaledWrites, 20, far}} {
		for victim := range int32(c.packets) {
			Simulate(t, fixedTimer, func(t *testing.T, w *World) {
				w.Network.SetFaults(simnet.Faults{Delay: c.delay})
				a, b := w.Pair()
				for range c.warm {
					call(t, a, b, c.size)
				}
				var seen atomic.Int32
				w.Network.SetFilter(func(_, _ netip.Addr, _ *wire.Packet) bool { return seen.Add(1) != victim+1 })
				began := time.Now()
				for seen.Load() <= victim {
					call(t, a, b, c.size)
				}
				if call(t, a, b, c.size); time.Since(began) > 20*time.Millisecond {
					t.Errorf("%+v: losing packet %d cost %v", c, victim, time.Since(began))
				}
			})
		}
	}
}

func countProbes(w *World) *atomic.Int32 {
	reads := new(atomic.Int32)
	w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
		if p.Opcode == wire.ReadRequest {
			reads.Add(1)
		}
		return true
	})
	return reads
}

func TestHealthyLinkIsNotProbed(t *testing.T) {
	for _, delay := range []time.Duration{5 * time.Microsecond, 20 * time.Millisecond} {
		Simulate(t, fixedTimer, func(t *testing.T, w *World) {
			w.Network.SetFaults(simnet.Faults{Delay: delay})
			a, b := w.Pair()
			reads := countProbes(w)
			for range 30 {
				call(t, a, b, 64)
				Pass(10 * time.Millisecond)
			}
			if n := reads.Load(); n != 0 {
				t.Errorf("%d probes with a delay of %v", n, delay)
			}
		})
	}
}

func TestFarReaderCausesNoOverflow(t *testing.T) {
	Simulate(t, fixedTimer, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Delay: 2 * peerStall})
		a, b := w.Pair()
		call(t, a, b, 64)
		const size = 4 * baseWindow
		read := Start(func() error {
			_, err := io.CopyN(io.Discard, struct{ io.Reader }{b.Conn}, size)
			return err
		})
		c := a.Link.(*conn)
		for sent := 0; sent < size; sent += cell {
			Write(t, a, make([]byte, cell))
			c.Lock()
			held := c.tx.overflow.length
			c.Unlock()
			if held > 0 {
				t.Errorf("after %d bytes, the sender's overflow holds %d", sent, held)
				break
			}
		}
		if !t.Failed() {
			Check(t, read())
		}
	})
}

func TestPatienceIgnoresProbesAndIsBounded(t *testing.T) {
	var c conn
	c.tail.trips.Sample(time.Millisecond)
	c.tail.trips.BackOff()
	if got := c.patience(writePause); got != writePause+patientTrips*time.Millisecond {
		t.Errorf("a pause lasts %v", got)
	}
	if c.tail.trips.Sample(time.Minute); c.patience(0) != maxPatience {
		t.Errorf("after one very long trip, %v is added", c.patience(0))
	}
}

// An answer that takes one round trip is no pause, however far away the peer is.
func TestRunOfCallsToAFarPeerIsNotProbed(t *testing.T) {
	Simulate(t, fixedTimer, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Delay: 2 * writePause})
		a, b := w.Pair()
		reads := countProbes(w)
		for range 2 * signaledWrites {
			call(t, a, b, 64)
		}
		if n := reads.Load(); n != 0 {
			t.Errorf("%d probes", n)
		}
	})
}

func TestPauseSignalsFewWritesOnlyAfterALongRun(t *testing.T) {
	for before, want := range map[int]int{signaledWrites + provenRun - 1: signaledWrites, signaledWrites + provenRun: resumingWrites} {
		Simulate(t, fixedTimer, func(t *testing.T, w *World) {
			a, b := w.Pair()
			for range before {
				call(t, a, b, 64)
			}
			Pass(4 * writePause)
			c := a.Link.(*conn)
			c.Lock()
			defer c.Unlock()
			signaled := 0
			for signaled <= signaledWrites && c.signalWrite() {
				signaled++
			}
			if signaled != want {
				t.Errorf("after %d writes and a pause, %d writes are signaled, want %d", before, signaled, want)
			}
		})
	}
}

// A timer that fired between slow calls would wake the process as often as they do.
func TestSlowCallsLeaveNoTimerSet(t *testing.T) {
	Simulate(t, fixedTimer, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Delay: slowAnswer})
		a, b := w.Pair()
		c := a.Link.(*conn)
		for i := range 2 * signaledWrites {
			call(t, a, b, 64)
			Pass(slowAnswer)
			c.Lock()
			tail, pause := c.tail.running, c.tx.run.pause.timing
			c.Unlock()
			if i > signaledWrites/2 && (tail || pause) { // the handshake's timer has run out by then
				t.Fatalf("after call %d, the tail's timer is set: %v, and the run's: %v", i, tail, pause)
			}
		}

		if writes := c.tx.run.writes; writes <= signaledWrites {
			t.Fatalf("the calls made a run of only %d writes", writes)
		}

		// The pause is noticed all the same, so the next write asks for a completion.
		Pass(2 * writePause)
		Transfer(t, a, b, 10)
		Pass(5 * slowAnswer)
		w.Network.Blackhole(w.Server.Addr, true)
		if pending := c.Delivery().Pending; pending != 0 {
			t.Errorf("%d bytes are not known to have arrived", pending)
		}
	})
}
