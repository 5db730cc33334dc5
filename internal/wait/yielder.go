package wait

import (
	"runtime"
	"time"
)

const (
	// kernelSlice is about how long a thread that never blocks keeps a CPU.
	kernelSlice = 2 * time.Millisecond

	// A ban lasts banFactor times as long as the yield that caused it, within these limits.
	banFactor   = 12
	shortestBan = 250 * time.Millisecond
	longestBan  = 10 * time.Second
)

// A ban stops one kind of yield in the whole process, for a while.
type ban struct{ end sharedWord } // time since started

func (b *ban) begin(now time.Time, lost time.Duration) {
	b.end.Store(int64(now.Sub(started) + min(max(banFactor*lost, shortestBan), longestBan)))
}

func (b *ban) holds(now time.Time) bool {
	left := time.Duration(b.end.Load()) - now.Sub(started)
	return left > 0 && left <= longestBan // more than that was measured on another clock, as under synctest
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
	if slow {
		osYieldBan.begin(now, y.away)
	}
	y.away = 0
	return slow
}

var (
	turnBan  ban
	lastTurn sharedWord // time since started, when a GiveTurn last began or ended
)

// GiveTurn lets the other runnable goroutines go first. It is for a server whose client takes
// over its CPU whenever it is woken, and sends the next request at once. Such a server never
// has to wait, so Go would let it serve that one client for a whole time slice.
//
// A time slice in which nobody gives or gets a turn went to a goroutine that never
// blocks. Turns would cost that much each, so they are banned.
func GiveTurn() {
	start := time.Now()
	if turnBan.holds(start) {
		return
	}
	lastTurn.Store(int64(start.Sub(started)))
	runtime.Gosched()
	now := time.Now()
	if since := now.Sub(started); since-time.Duration(lastTurn.Swap(int64(since))) > timeSlice {
		turnBan.begin(now, now.Sub(start))
	}
}
