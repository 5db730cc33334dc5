package wait

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Every yield takes the Go scheduler's one global lock. So however many CPUs
	// there are, only this many waiters yield between polls, and one Node has only
	// this many SharedPollers.
	maxYielders = 2
	maxShards   = 4

	// timeSlice is a little less than Go's. A yield that takes so long went to a
	// goroutine that never blocks, and the netpoller would have been no later.
	timeSlice = 8 * time.Millisecond
	// Each wait that was so delayed makes this many others park at once.
	parksPerDelay = 2048
	maxParks      = 32 * parksPerDelay

	// A process in which busyParks parked waits end within busyTime is very busy.
	busyParks = 64
	busyTime  = 2 * time.Millisecond

	// recountEvery is how often a yielding waiter looks whether GOMAXPROCS has changed.
	recountEvery = 100 * time.Millisecond
)

// A sharedWord has its cache lines to itself.
type sharedWord struct {
	_ [128]byte
	atomic.Int64
}

// What the waiters of this process know about each other. A waiter that is served
// by a busy SharedPoller, or that polls without yielding, only reads these.
var (
	yielders    sharedWord // waiters that are yielding between polls
	busyPollers sharedWord // SharedPollers that have a waiter
	parks       sharedWord // waits left that park at once
	lastNetpoll sharedWord // time since started

	// parked is written only after a wait that has cost system calls.
	parked struct {
		count sharedWord
		since atomic.Int64 // time since started, at the last multiple of busyParks
		often atomic.Bool
	}

	// cpus changes seldom.
	cpus struct {
		_         [128]byte
		procs     atomic.Int64 // GOMAXPROCS, or 0 before the first count
		usable    atomic.Int64 // the least of that, the hardware and the quota
		throttled atomic.Bool  // the quota is less than two CPUs
		off       atomic.Int64 // holders of DisableSpinning
		countedAt atomic.Int64 // time since started
		_         [128]byte

		mu    sync.Mutex
		quota float64 // 0 for none
	}

	started = time.Now()
	numCPU  = runtime.NumCPU // tests stand in for larger machines
)

// SetCPUQuota tells the package how many CPUs' worth of time the process may use.
func SetCPUQuota(quota float64) {
	cpus.mu.Lock()
	cpus.quota = quota
	cpus.mu.Unlock()
	countCPUs()
}

// DisableSpinning makes every wait in the process park at once, until restore is called.
func DisableSpinning() (restore func()) {
	cpus.off.Add(1)
	return sync.OnceFunc(func() { cpus.off.Add(-1) })
}

// countCPUs takes the scheduler's lock, so the waits do not call it each time.
func countCPUs() {
	cpus.mu.Lock()
	defer cpus.mu.Unlock()
	procs := runtime.GOMAXPROCS(0)
	usable := min(procs, numCPU())
	if cpus.quota > 0 {
		usable = min(usable, int(cpus.quota))
	}
	cpus.usable.Store(int64(usable))
	cpus.procs.Store(int64(procs))
	cpus.throttled.Store(cpus.quota > 0 && cpus.quota < 2)
	cpus.countedAt.Store(int64(time.Since(started)))
}

func recountCPUs(now time.Time) {
	if cpus.procs.Load() == 0 || (now.Sub(started)-time.Duration(cpus.countedAt.Load())).Abs() > recountEvery {
		countCPUs()
	}
}

// yielderLimit leaves at least half of the CPUs to the program and to its peers.
func yielderLimit() int64 { return min(max(cpus.usable.Load()/2, 1), maxYielders) }

// Shards returns among how many SharedPollers a Node should divide its links.
func Shards() int {
	countCPUs()
	return int(min(max(cpus.usable.Load()/4, 1), maxShards))
}

// Crowded reports whether a waiter should go to a SharedPoller, because one is at
// work or because as many waiters yield as may. Even a brief poll of its own would
// keep a CPU from the goroutines that are ready to run.
func Crowded() bool { return busyPollers.Load() > 0 || yielders.Load() >= yielderLimit() }

// startYielding reports whether the caller may yield between polls. If so, it
// subtracts itself from yielders afterwards.
func startYielding() bool {
	n := yielders.Load()
	return n < yielderLimit() && !cpus.throttled.Load() && yielders.CompareAndSwap(n, n+1)
}

// noteDelay records that some waits have each lost a time slice.
func noteDelay(waits int) { parks.Store(max(parks.Load(), int64(min(waits*parksPerDelay, maxParks)))) }

// mustPark reports whether this wait parks at once: spinning is off, or waits have been delayed.
func mustPark() bool { return cpus.off.Load() > 0 || parks.Load() > 0 && parks.Add(-1) >= 0 }

// parksAreFrequent counts a parked wait, and reports whether the process is very busy with them.
func parksAreFrequent() bool {
	if parked.count.Add(1)%busyParks == 0 {
		now := time.Since(started)
		parked.often.Store((now - time.Duration(parked.since.Swap(int64(now)))).Abs() < busyTime)
	}
	return parked.often.Load()
}

// networkDue reports true once a millisecond. Go polls the network only when a
// processor has nothing to run, which a yielding waiter keeps from happening.
func networkDue(now time.Time) bool {
	since := int64(now.Sub(started))
	if since-lastNetpoll.Load() < int64(time.Millisecond) {
		return false
	}
	lastNetpoll.Store(since)
	return true
}
