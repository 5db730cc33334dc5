//go:build linux

package main

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/bench"
)

// A host moves its guest's two CPUs every few seconds, between cores that share
// a cache and cores that do not. That changes every library's figures by a
// factor of up to four, so a median over both would compare placements and not
// libraries. A bare cache line, bounced before and after a measurement, tells
// which one it had.
const (
	farTrip = 300 * time.Nanosecond // a line's round trip, from which the CPUs count as far apart
	// A placement gets a row of its own if each trial has this many rounds in it.
	leastRounds = 3
)

// A placement is how far apart the CPUs were for the whole of a measurement.
type placement string

const (
	unplaced placement = "" // not looked at, or it changed
	nearCPUs placement = "near"
	farCPUs  placement = "far"
)

func placementOf(before, after time.Duration) placement {
	switch {
	case before == 0 || after == 0 || before >= farTrip != (after >= farTrip):
		return unplaced
	case before >= farTrip:
		return farCPUs
	}
	return nearCPUs
}

// lineTrip returns a cache line's round trip between this process's CPUs. It is
// 0 unless there are just two, since only then are they those of the measurement.
func lineTrip() time.Duration {
	const batches, trips = 9, 200
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil || allowed.Count() != 2 || runtime.GOMAXPROCS(0) < 2 {
		return 0
	}
	var lines [2]struct {
		count atomic.Int64
		_     [248]byte
	}
	deadline := time.Now().Add(50 * time.Millisecond)
	var times []float64
	var ends sync.WaitGroup
	for cpu, side := 0, 0; side < 2; cpu++ {
		if !allowed.IsSet(cpu) {
			continue
		}
		mine, theirs, leads := &lines[side].count, &lines[1-side].count, side == 0
		side++
		ends.Go(func() {
			defer pin(cpu, &allowed)()
			start := time.Now()
			for trip := int64(1); trip <= batches*trips; trip++ {
				if leads {
					mine.Store(trip)
				}
				for polls := 1; theirs.Load() < trip; polls++ {
					if polls%(1<<16) == 0 && time.Now().After(deadline) {
						return
					}
				}
				if !leads {
					mine.Store(trip)
				} else if trip%trips == 0 {
					times, start = append(times, float64(time.Since(start))/trips), time.Now()
				}
			}
		})
	}
	if ends.Wait(); len(times) < batches {
		return 0
	}
	return time.Duration(bench.Median(times))
}

// pin keeps the calling goroutine on one CPU, until undo.
func pin(cpu int, allowed *unix.CPUSet) (undo func()) {
	runtime.LockOSThread()
	var one unix.CPUSet
	one.Set(cpu)
	_ = unix.SchedSetaffinity(0, &one) // if not, the two still run side by side or time out
	return func() {
		_ = unix.SchedSetaffinity(0, allowed)
		runtime.UnlockOSThread()
	}
}

// verdicts judges r for each placement that it saw. If none has enough rounds,
// it judges all rounds together.
func (r row) verdicts(all results) (verdicts []verdict) {
	judged := false
	for _, where := range []placement{nearCPUs, farCPUs} {
		there, enough := make(results), r.byPlacement
		for _, t := range append([]*trial{r.ours}, r.peers...) {
			o := all[t.name]
			kept := outcome{Error: o.Error}
			for i, p := range o.Placements {
				if p == where {
					kept.Rounds = append(kept.Rounds, o.Rounds[i])
				}
			}
			absent := t.peer != nil && o.Rounds == nil && o.Error == ""
			there[t.name], enough = kept, enough && (len(kept.Rounds) >= leastRounds || absent)
		}
		v := r.judge(there)
		if v.Placement, judged = where, judged || enough; !enough && v.Status != failed {
			v.Status = tooFew
		}
		if v.Ours.Rounds != nil {
			verdicts = append(verdicts, v)
		}
	}
	if !judged {
		return []verdict{r.judge(all)}
	}
	return verdicts
}

// title is v's name, with its placement.
func (v verdict) title() string {
	if v.Placement == unplaced {
		return v.Name
	}
	return v.Name + ", " + string(v.Placement)
}
