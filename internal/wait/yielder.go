package wait

import "time"

const (
	// kernelSlice is about how long a thread that never blocks keeps a CPU.
	kernelSlice  = 2 * time.Millisecond
	osYieldPause = 250 * time.Millisecond
)

// An osYielder offers the CPU to other threads. With more busy threads than CPUs,
// one of them is the awaited peer. But a program that never blocks would keep the
// CPU for a whole time slice each time, so the yielder pauses where that happens.
type osYielder struct {
	away      time.Duration // how long the last yield took, until it is judged
	tolerance tolerance
	resume    time.Time
}

// yield returns the time afterwards, and whether it offered the CPU.
func (y *osYielder) yield(now time.Time) (time.Time, bool) {
	if now.Before(y.resume) {
		return now, false
	}
	yieldCPU()
	after := time.Now()
	y.away = after.Sub(now)
	return after, true
}

// judge takes the hits of the scan after a yield. They show how much of the time
// away went to peers.
func (y *osYielder) judge(now time.Time, hits int) {
	if y.away > 0 && y.tolerance.exceeded(y.away > kernelSlice+time.Duration(hits)*workPerHit) {
		y.resume = now.Add(osYieldPause)
	}
	y.away = 0
}
