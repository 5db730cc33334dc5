// Package litmus looks for the outcomes that a missing memory fence allows. A
// test that uses it never fails falsely, but it finds a fault only while two CPUs
// really run side by side.
package litmus

import (
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"time"
)

const duration = 300 * time.Millisecond

// Run starts a and b at nearly the same moment on two goroutines, again and again
// for a short time. It calls judge when both have returned. judge reports whether
// the outcome is forbidden, and resets the state. Run counts those outcomes.
func Run(a, b func(), judge func() bool) (forbidden int) {
	var steps struct {
		begun atomic.Int64 // rounds, or -1 to stop
		_     [128]byte
		ended atomic.Int64
	}
	go func() {
		for round := int64(0); await(&steps.begun, round) > 0; round++ {
			stagger()
			b()
			steps.ended.Store(round + 1)
		}
	}()
	defer steps.begun.Store(-1)
	for round, start := int64(0), time.Now(); time.Since(start) < duration; round++ {
		steps.begun.Store(round + 1)
		stagger()
		a()
		await(&steps.ended, round)
		if judge() {
			forbidden++
		}
	}
	return forbidden
}

// await returns word once it differs from old.
func await(word *atomic.Int64, old int64) int64 {
	for polls := 1; word.Load() == old; polls++ {
		if polls%4096 == 0 {
			runtime.Gosched()
		}
	}
	return word.Load()
}

// stagger passes up to about half a microsecond.
func stagger() {
	var local atomic.Int32
	for range rand.IntN(1024) {
		local.Load()
	}
}
