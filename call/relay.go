package call

import (
	"sync"
	"time"
)

const (
	// checkPeriod is how often a relay looks for a reader that is stuck in a call.
	checkPeriod = 500 * time.Microsecond
	// A call is slow if it takes several times as long as starting a goroutine.
	slowCall = 20 * time.Microsecond
	// quickRun is how many quick calls in a row let the reader run calls itself again.
	quickRun = 64
	// slowRun is how many slow calls end that, unless a quickRun lies between them.
	slowRun = 2
)

// A relay decides when another goroutine takes over the reading of requests.
//
// Waking a goroutine costs several round trips through shared memory. So while
// calls are quick, the reader runs them itself, and a timer replaces it only if one
// call lasts from one check to the next. While calls are slow, as they are assumed
// to be at first, the reader is replaced before each.
type relay struct {
	startReader func()
	epoch       time.Time

	mu      sync.Mutex
	quick   int    // calls since the last slow one
	slow    int    // slow calls since the last quickRun
	keeping bool   // the reader runs calls itself
	calls   uint64 // that the reader has begun itself
	current uint64 // the one that it is in, or 0
	checked uint64 // calls, at the last check
	timer   *time.Timer
	timing  bool
}

// A turn is one call, as its relay knows it.
type turn struct {
	number uint64 // 0 if the reader has been replaced
	start  time.Duration
	slow   bool
}

func (r *relay) init(startReader func()) { r.startReader, r.epoch = startReader, time.Now() }

// begin is called by the reader before it runs a call.
func (r *relay) begin() (t turn) {
	r.mu.Lock()
	if r.keeping {
		r.calls++
		r.current, t.number = r.calls, r.calls
		r.startTimer()
	}
	r.mu.Unlock()
	if t.number == 0 {
		r.startReader()
	}
	t.start = time.Since(r.epoch)
	return t
}

func (r *relay) startTimer() {
	switch {
	case r.timing:
	case r.timer == nil:
		r.timer = time.AfterFunc(checkPeriod, r.check)
	default:
		r.timer.Reset(checkPeriod)
	}
	r.timing = true
}

// handled notes that the turn's handler has returned. The time to send its answer
// does not count, since other goroutines would only wait for the same Channel.
func (r *relay) handled(t *turn) { t.slow = time.Since(r.epoch)-t.start > slowCall }

// end follows begin, and reports whether the goroutine is still the reader.
func (r *relay) end(t turn) (reader bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if reader = t.number != 0 && t.number == r.current; reader {
		r.current = 0
	}
	if t.slow {
		// One slow call may only have lost its CPU for a moment.
		r.quick, r.slow = 0, r.slow+1
		r.keeping = r.keeping && r.slow < slowRun
	} else if r.quick++; r.quick >= quickRun {
		r.keeping, r.slow = true, 0
	}
	return reader
}

func (r *relay) check() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.timing = false
	switch {
	case r.calls != r.checked:
		r.checked = r.calls
		r.startTimer()
	case r.current != 0:
		r.current, r.keeping, r.quick = 0, false, 0
		r.startReader() // under the lock, so that the stuck goroutine cannot have ended
	}
}
