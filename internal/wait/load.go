package wait

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// timeSlice is a little less than Go's. A yield that takes so long went to a
	// goroutine that never blocks, and the netpoller would have been no later.
	timeSlice = 8 * time.Millisecond
	// Each wait that was so delayed makes this many others park at once.
	parksPerDelay = 2048
	maxParks      = 32 * parksPerDelay
)

// What the waiters of this process know about each other.
var (
	spinners    atomic.Int32 // waiters that are yielding
	maxSpinners atomic.Int32 // 0 until first needed; negative for none
	delegated   atomic.Int32 // waiters that sleep in a SharedPoller, or have not run since it woke them
	parks       atomic.Int32 // waits left that park at once
)

// SetCPUQuota tells the package how many CPUs' worth of time the process may use.
func SetCPUQuota(cpus float64) {
	if cpus < 2 {
		maxSpinners.Store(-1)
	} else {
		maxSpinners.Store(int32(max(2, min(int(cpus), runtime.GOMAXPROCS(0))) / 2))
	}
}

func spinnerLimit() int32 {
	if maxSpinners.Load() == 0 {
		maxSpinners.CompareAndSwap(0, int32(max(1, runtime.GOMAXPROCS(0)/2)))
	}
	return maxSpinners.Load()
}

// Crowded reports whether as many waiters poll as may. One more should go to a
// SharedPoller: even a brief poll would keep a CPU from those that are ready to run.
func Crowded() bool {
	limit := maxSpinners.Load()
	return limit > 0 && spinners.Load()+min(delegated.Load(), 1) >= limit
}

// noteDelay records that some waits have each lost a time slice.
func noteDelay(waits int) { parks.Store(max(parks.Load(), int32(min(waits*parksPerDelay, maxParks)))) }

// mustPark reports whether this wait is one of those that park at once after a delay.
func mustPark() bool { return parks.Load() > 0 && parks.Add(-1) >= 0 }

var (
	started     = time.Now()
	lastNetpoll atomic.Int64 // since started
)

// networkDue reports true once a millisecond. Go polls the network only when a
// processor has nothing to run, which a yielding waiter keeps from happening.
func networkDue() bool {
	now := int64(time.Since(started))
	if now-lastNetpoll.Load() < int64(time.Millisecond) {
		return false
	}
	lastNetpoll.Store(now)
	return true
}
