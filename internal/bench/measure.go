package bench

import (
	"cmp"
	"sync"
	"time"
)

// A Window is the time in which loops run, and where they note what they see.
type Window struct {
	start  time.Time
	Length time.Duration
	Times  Histogram // of single operations, or of batches
}

// Now returns the time since the window opened, from one reading of the clock.
func (w *Window) Now() time.Duration { return time.Since(w.start) }

// A Tally is what a Loop did.
type Tally struct {
	Ops   int64
	Batch int // operations in each time that it noted, if more than one
}

// A Loop repeats one operation, at least once, until the window ends.
type Loop func(*Window) (Tally, error)

// A Sample is the result of one round.
type Sample struct {
	Tally
	Elapsed  time.Duration
	P50, P99 float64 // nanoseconds for one operation; 0 if the loops time none
}

// PerSecond returns the rate of operations.
func (s Sample) PerSecond() float64 { return float64(s.Ops) / s.Elapsed.Seconds() }

// WarmUp runs loops for a quarter of a round of the given length and discards
// the result, so that pages are mapped, windows grown and waiters trained.
func WarmUp(length time.Duration, loops ...Loop) error {
	_, err := Run(length/4, loops...)
	return err
}

// Run runs loops side by side for length. The sample's time lasts until all
// have returned.
func Run(length time.Duration, loops ...Loop) (Sample, error) {
	w := &Window{Length: length}
	w.start = time.Now()
	tally, err := together(loops)(w)
	s := Sample{Tally: tally, Elapsed: max(w.Now(), 1)}
	batch := float64(max(s.Batch, 1))
	s.P50, s.P99 = w.Times.Quantile(0.5)/batch, w.Times.Quantile(0.99)/batch
	return s, err
}

// together returns a Loop that runs loops side by side.
func together(loops []Loop) Loop {
	return func(w *Window) (sum Tally, _ error) {
		tallies, errs := make([]Tally, len(loops)), make([]error, len(loops))
		var running sync.WaitGroup
		for i, loop := range loops {
			running.Go(func() { tallies[i], errs[i] = loop(w) })
		}
		running.Wait()
		for _, tally := range tallies {
			sum.Ops, sum.Batch = sum.Ops+tally.Ops, max(sum.Batch, tally.Batch)
		}
		return sum, cmp.Or(errs...)
	}
}

// measure is one round of one loop.
func measure(length time.Duration, loop Loop) (Sample, error) {
	if err := WarmUp(length, loop); err != nil {
		return Sample{}, err
	}
	return Run(length, loop)
}

// Batches returns a Loop that calls do with growing counts, until a call takes
// a hundredth of the window. It times no single operation.
func Batches(do func(n int) error) Loop {
	return func(w *Window) (t Tally, err error) {
		for n, before := 1, w.Now(); ; {
			if err := do(n); err != nil {
				return t, err
			}
			t.Ops += int64(n)
			now := w.Now()
			if now >= w.Length {
				return t, nil
			}
			if now-before < w.Length/100 {
				n *= 2
			}
			before = now
		}
	}
}

// shortestTimed is the least time worth timing: the clock adds about 1% to it.
const shortestTimed = 2 * time.Microsecond

// timed returns a Loop that times calls of do, each with the smallest count
// that takes shortestTimed.
func timed(do func(n int) error) Loop {
	return func(w *Window) (t Tally, err error) {
		n := 1
		for slow := 0; slow < 3; { // one slow call may be an interruption
			before := w.Now()
			if err := do(n); err != nil {
				return t, err
			}
			t.Ops += int64(n)
			if slow++; w.Now()-before < shortestTimed {
				n, slow = 2*n, 0
			}
		}
		if n > 1 {
			t.Batch = n
		}
		for before := w.Now(); ; {
			if err := do(n); err != nil {
				return t, err
			}
			now := w.Now()
			w.Times.Add(now - before)
			t.Ops += int64(n)
			if now >= w.Length {
				return t, nil
			}
			before = now
		}
	}
}
