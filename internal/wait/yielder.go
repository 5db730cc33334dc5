package wait

import (
	"runtime"
	"time"
)

const (
	// kernelSlice is about how long a thread that never blocks keeps a CPU.
	kernelSlice = 2 * time.Millisecond
	banTime     = 250 * time.Millisecond
)

// A ban stops one kind of yield in the whole process, for banTime.
type ban struct{ since sharedWord } // time since started, or 0

func (b *ban) begin(now time.Time) { b.since.Store(int64(now.Sub(started))) }

func (b *ban) holds(now time.Time) bool {
	since := b.since.Load()
	return since != 0 && (now.Sub(started)-time.Duration(since)).Abs() < banTime
}

var osYieldBan ban

// An osYielder offers the CPU to other threads. With more busy threads than CPUs,
// one of them is the awaited peer. But a program that never blocks would keep the
// CPU for a whole time slice each time, so these yields are banned where that happens.
type osYielder struct {
	away      time.Duration // how long the last yield took, until it is judged
	tolerance tolerance
}

// yield offers the CPU if that is due, and always if it is the only one. It returns the time
// afterwards. If a ban forbids the offer, the caller must give the CPU up by parking.
func (y *osYielder) yield(now time.Time, due bool) (after time.Time, mayPoll bool) {
	if !due && numCPU() > 1 {
		return now, true
	}
	if osYieldBan.holds(now) {
		return now, false
	}
	yieldCPU()
	after = time.Now()
	y.away = after.Sub(now)
	return after, true
}

// judge takes the hits of the scan after a yield, which show how much of the time
// away went to peers. It reports whether a ban begins.
func (y *osYielder) judge(now time.Time, hits int) bool {
	slow := y.away > 0 && y.tolerance.exceeded(y.away > kernelSlice+time.Duration(hits)*workPerHit)
	if y.away = 0; slow {
		osYieldBan.begin(now)
	}
	return slow
}

var (
	turnBan  ban
	lastTurn sharedWord // time since started, when a GiveTurn last began or ended
)

// GiveTurn lets the other runnable goroutines go first. It is for a writer whose peer took
// over its CPU on being woken, and has already gone back to sleep. Such a writer finds each
// next request without waiting, so Go would let it serve that one peer for a whole time slice.
//
// A time slice in which nobody gives or gets a turn went to a goroutine that never
// blocks. Turns would cost that much each, so they are banned.
func GiveTurn() {
	now := time.Now()
	if turnBan.holds(now) {
		return
	}
	lastTurn.Store(int64(now.Sub(started)))
	runtime.Gosched()
	now = time.Now()
	if since := now.Sub(started); since-time.Duration(lastTurn.Swap(int64(since))) > timeSlice {
		turnBan.begin(now)
	}
}
