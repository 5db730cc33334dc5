package wait

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"
)

func TestOSYieldsAreBannedOnlyIfSlowOnesRecur(t *testing.T) {
	defer osYieldBan.end.Store(0)
	osYieldBan.end.Store(0)
	var y osYielder
	now := time.Now()
	banned := func(away time.Duration, hits int) bool {
		y.away = away
		y.judge(now, hits)
		return osYieldBan.holds(now)
	}
	for range maxTolerance {
		banned(time.Microsecond, 0)
	}
	for range 10 {
		if banned(2*kernelSlice, 1000) {
			t.Fatal("banned although the peers had used the time")
		}
	}
	if first, second, third := banned(2*kernelSlice, 1), banned(2*kernelSlice, 1), banned(2*kernelSlice, 1); first || second || !third {
		t.Errorf("three lost slices banned it: %v, %v, %v", first, second, third)
	}
	defer func() { numCPU = runtime.NumCPU }()
	for _, size := range []int{1, 2} {
		numCPU = func() int { return size }
		for _, due := range []bool{false, true} {
			if after, mayPoll := y.yield(now, due); !after.Equal(now) || mayPoll != (!due && size > 1) {
				t.Errorf("during the ban, on %d CPUs, due %v: it was away for %v, and may poll: %v", size, due, after.Sub(now), mayPoll)
			}
		}
		if later := now.Add(shortestBan); y.yielded(later, false) != (size == 1) || !y.yielded(later, true) {
			t.Errorf("after the ban, on %d CPUs, it yields when it should not, or does not when it should", size)
		}
	}
}

func TestABanGrowsWithTheTimeLost(t *testing.T) {
	now := time.Now()
	for lost, length := range map[time.Duration]time.Duration{
		time.Millisecond: shortestBan, 100 * time.Millisecond: 1200 * time.Millisecond, time.Hour: longestBan,
	} {
		var b ban
		if b.begin(now, lost); !b.holds(now) || !b.holds(now.Add(length-1)) || b.holds(now.Add(length)) {
			t.Errorf("a loss of %v does not ban for %v", lost, length)
		}
	}
}

func (y *osYielder) yielded(now time.Time, due bool) bool {
	after, _ := y.yield(now, due)
	return !after.Equal(now)
}

// othersRun reports whether a runnable goroutine runs during some calls of GiveTurn. One is
// not enough, since Go now and then takes the caller straight back from its global queue.
func othersRun() bool {
	var ran atomic.Bool
	done := make(chan struct{})
	go func() {
		ran.Store(true)
		close(done)
	}()
	defer func() { <-done }()
	for range 3 {
		GiveTurn()
	}
	return ran.Load()
}

// eventually retries a check that a stall of the machine can spoil.
func eventually(check func() bool) bool {
	for range 20 {
		if turnBan.end.Store(0); check() {
			return true
		}
	}
	return false
}

func TestTurnsAreGivenUnlessTheyCostTimeSlices(t *testing.T) {
	oneProcessor(t)
	defer turnBan.end.Store(0)
	// turnsBeside gives turns to a goroutine that works in steps, and reports whether they are then banned.
	turnsBeside := func(step time.Duration, between func()) (banned bool) {
		var done atomic.Bool
		go func() {
			defer done.Store(true)
			for range 4 * timeSlice / step {
				for start := time.Now(); time.Since(start) < step; { //nolint:revive // the loop is the work
				}
				between()
			}
		}()
		for !done.Load() {
			GiveTurn()
		}
		return turnBan.holds(time.Now())
	}
	if !eventually(othersRun) {
		t.Error("no other goroutine got a turn")
	}
	if !eventually(func() bool { return !turnsBeside(timeSlice/16, GiveTurn) }) {
		t.Error("goroutines that take turns caused a ban")
	}
	if !eventually(func() bool { return turnsBeside(timeSlice, func() {}) && !othersRun() }) {
		t.Error("turns went on beside a goroutine that never blocks")
	}
}
