package wait

import "time"

const (
	// kernelSlice is about how long a thread that never blocks keeps a CPU.
	kernelSlice  = 2 * time.Millisecond
	osYieldPause = 250 * time.Millisecond
)

var osYieldsPausedAt sharedWord // time since started, or 0

// An osYielder offers the CPU to other threads. With more busy threads than CPUs,
// one of them is the awaited peer. But a program that never blocks would keep the
// CPU for a whole time slice each time, so all yielders pause where that happens.
type osYielder struct {
	away      time.Duration // how long the last yield took, until it is judged
	tolerance tolerance
}

// yield returns the time afterwards, and whether it offered the CPU.
func (y *osYielder) yield(now time.Time) (time.Time, bool) {
	if at := osYieldsPausedAt.Load(); at != 0 && (now.Sub(started)-time.Duration(at)).Abs() < osYieldPause {
		return now, false
	}
	yieldCPU()
	after := time.Now()
	y.away = after.Sub(now)
	return after, true
}

// judge takes the hits of the scan after a yield, which show how much of the time
// away went to peers. It reports whether a pause begins.
func (y *osYielder) judge(now time.Time, hits int) bool {
	pause := y.away > 0 && y.tolerance.exceeded(y.away > kernelSlice+time.Duration(hits)*workPerHit)
	if y.away = 0; pause {
		osYieldsPausedAt.Store(int64(now.Sub(started)))
	}
	return pause
}
