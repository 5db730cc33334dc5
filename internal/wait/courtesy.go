package wait

import "time"

const (
	// kernelSlice is about how long a thread that never blocks keeps a CPU.
	kernelSlice   = 2 * time.Millisecond
	courtesyPause = 250 * time.Millisecond
)

// courtesy offers the CPU to other threads. With more busy threads than CPUs,
// one of them is the peer that is awaited. But a program that never blocks
// would keep it for a whole slice each time, so it pauses where that happens.
type courtesy struct {
	away   time.Duration // for the last offer, until it is judged
	credit credit
	resume time.Time
}

// stepAside returns the time afterwards, and whether it made the offer.
func (c *courtesy) stepAside(now time.Time) (time.Time, bool) {
	if now.Before(c.resume) {
		return now, false
	}
	yieldCPU()
	after := time.Now()
	c.away = after.Sub(now)
	return after, true
}

// judge takes the hits of the sweep after an offer: they show the peers' work.
func (c *courtesy) judge(now time.Time, hits int) {
	if c.away > 0 && c.credit.overdrawn(c.away > kernelSlice+time.Duration(hits)*workPerHit) {
		c.resume = now.Add(courtesyPause)
	}
	c.away = 0
}
