package bench

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline"
)

func TestHistogramIsWithinItsPrecision(t *testing.T) {
	if got := new(Histogram).Quantile(0.5); got != 0 {
		t.Errorf("the median of nothing is %v", got)
	}
	for _, unit := range []time.Duration{1, 7, 1001, time.Second, math.MaxInt64 / 100} {
		h := new(Histogram)
		for i := range time.Duration(100) {
			h.Add((i + 1) * unit)
		}
		for _, q := range []float64{0.01, 0.5, 0.99, 1} {
			if got, want := h.Quantile(q), 100*q*float64(unit); math.Abs(got/want-1) > 0.002 {
				t.Errorf("quantile %v is %v, want %v", q, got, want)
			}
		}
	}
}

func TestMedian(t *testing.T) {
	if odd, even := Median([]float64{9, 1, 2}), Median([]float64{9, 1, 2, 4}); odd != 2 || even != 3 {
		t.Errorf("got %v and %v", odd, even)
	}
}

// slowConn takes a set time for each write, and can spoil the one numbered spoilAt.
type slowConn struct {
	net.Conn
	delay           time.Duration
	writes, spoilAt int
	spoil           func([]byte) []byte
}

func (c *slowConn) Write(p []byte) (int, error) {
	time.Sleep(c.delay)
	sent := p
	if c.writes++; c.writes == c.spoilAt {
		sent = c.spoil(slices.Clone(p))
	}
	if len(sent) > 0 {
		if _, err := c.Conn.Write(sent); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// simulate runs one loop against respond, on a clock that only slowConn moves.
func simulate(t *testing.T, loop func(carrier, int) Loop, near, far *slowConn, length time.Duration) (s Sample, err error) {
	synctest.Test(t, func(*testing.T) {
		near.Conn, far.Conn = net.Pipe()
		responded := make(chan error)
		go func() {
			err := respond(streamCarrier{far}, 300)
			_ = far.Close()
			responded <- err
		}()
		s, err = Run(length, loop(streamCarrier{near}, 300))
		_ = near.Close()
		if farErr := <-responded; !errors.Is(farErr, io.EOF) {
			err = farErr
		}
	})
	return s, err
}

func TestARoundTripIsBothDirections(t *testing.T) {
	s, err := simulate(t, roundTrips, &slowConn{delay: 100}, &slowConn{delay: 200}, 30*time.Microsecond)
	if err != nil || s.P50 != 300 || s.P99 != 300 || s.Elapsed != time.Duration(s.Ops)*300 {
		t.Errorf("got %+v, %v; want 300 ns each", s, err)
	}
}

func TestAFlowLastsUntilItIsConfirmed(t *testing.T) {
	s, err := simulate(t, flow, &slowConn{delay: 30}, &slowConn{delay: time.Millisecond}, 30*time.Microsecond)
	if err != nil || s.Ops < 1000 || s.Ops > 1030 || s.Elapsed != time.Duration(s.Ops)*30+time.Millisecond {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestLossAndDamageAreErrors(t *testing.T) {
	lose := func([]byte) []byte { return nil }
	damage := func(p []byte) []byte { p[299]++; return p }
	for name, c := range map[string]struct {
		loop      func(carrier, int) Loop
		near, far slowConn
		want      string
	}{
		"lost":          {flow, slowConn{spoilAt: 1, spoil: lose}, slowConn{}, "sent 2 messages, but 1 arrived"},
		"damaged":       {flow, slowConn{spoilAt: 2, spoil: damage}, slowConn{}, "not those that were sent"},
		"damaged reply": {roundTrips, slowConn{}, slowConn{spoilAt: 2, spoil: damage}, "not those that were sent"},
	} {
		if _, err := simulate(t, c.loop, &c.near, &c.far, 0); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestQuickOperationsAreTimedInBatches(t *testing.T) {
	for each, batch := range map[time.Duration]int{10: 256, 4096: 0} {
		synctest.Test(t, func(t *testing.T) {
			s, err := Run(time.Millisecond, timed(func(n int) error {
				time.Sleep(time.Duration(n) * each)
				return nil
			}))
			if err != nil || s.Batch != batch || math.Abs(s.P50/float64(each)-1) > 0.002 {
				t.Errorf("%v each: got %+v, %v", each, s, err)
			}
		})
	}
}

// mirror answers every read with a marked payload.
type mirror struct{ reply []byte }

func (m mirror) Write(p []byte) (int, error) { return len(p), nil }
func (m mirror) Read(p []byte) (int, error)  { return copy(p, m.reply), nil }

func TestTheLoopAllocatesNothing(t *testing.T) {
	loop, w := roundTrips(streamCarrier{mirror{payload(64, markReply)}}, 64), &Window{start: time.Now()}
	if n := testing.AllocsPerRun(100, func() { _, _ = loop(w) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestRoundsAreInterleavedAndGiveMedians(t *testing.T) {
	var order []string
	fake := func(path verbline.Path, times ...float64) attempt {
		return attempt{path.String(), path, func() (subject, error) {
			return subject{round: func(context.Context, Case, time.Duration) (s Sample, _ error) {
				order = append(order, path.String())
				s.P50, times = times[0], times[1:]
				return s, nil
			}}, nil
		}}
	}
	o := Options{Cases: []Case{{Test: Latency}}, Rounds: 3}
	rows, err := o.interleave(t.Context(), time.Now(), []attempt{fake(verbline.PathSHM, 90, 1, 2), fake(verbline.PathTCP, 5, 7, 6)})
	if err != nil || rows[0].RTTP50 != 2 || rows[1].RTTP50 != 6 || strings.Join(order, " ") != "shm tcp shm tcp shm tcp" {
		t.Errorf("got %+v, %v, in the order %v", rows, err, order)
	}
}

func TestASlowMachineGetsFewerRounds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := attempt{open: func() (subject, error) {
			return subject{round: func(context.Context, Case, time.Duration) (Sample, error) {
				time.Sleep(6 * time.Second)
				return Sample{}, nil
			}}, nil
		}}
		rows, err := Options{Cases: []Case{{Test: Latency}}}.interleave(t.Context(), time.Now(), []attempt{slow})
		if err != nil || rows[0].Rounds != 2 {
			t.Errorf("got %+v, %v", rows, err)
		}
	})
}

func TestServerRefuses(t *testing.T) {
	for name, c := range map[string]struct {
		api, size int
		inUse     int64
		want      string
	}{
		"no such interface": {len(APIs()), 64, 0, "is not 'verbline bench"},
		"empty messages":    {0, 0, 0, "is not 'verbline bench"},
		"huge messages":     {0, MaxSize + 1, 0, "is not 'verbline bench"},
		"memory is taken":   {0, 64, memoryBudget, "taken by other clients"},
	} {
		s := new(server)
		s.memory.Store(c.inUse)
		near, far := net.Pipe()
		served := make(chan error)
		go func() { served <- s.serve(t.Context(), far) }()
		if err := greet(near, requestMagic, c.api, c.size); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v", name, err)
		}
		_ = near.Close()
		if <-served; s.memory.Load() != c.inUse {
			t.Errorf("%s: memory was not given back", name)
		}
	}
}
