package cqpool

import (
	"fmt"
	"time"
)

// Invariant: a completion queue is armed, is being polled, or has a timer pending.
//
// A queue is normally armed, so that a new entry wakes the poller. That costs an
// interrupt and a wake-up for each completion, which a spinning reader would
// have found sooner. So the poller leaves a queue unarmed
//
//   - while a reader spins on it, since that reader dispatches for all; or
//   - between spins, if no goroutine is parked on it.
//
// The goroutine that ends both conditions arms the queue: the last spinner to
// leave, or a goroutine about to park. Each changes its own count and then reads
// armed and the other count, while the poller clears armed and then reads both
// counts, so at least one of them sees that it must arm. The rearm timer
// dispatches completions that nobody waits for, and arms the queue once readers
// have stopped spinning.
//
// model_test.go searches every interleaving of these steps.

const rearmDelay = time.Millisecond

// notified handles a notification for the poller: drain, arm, drain again.
func (q *queue) notified() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.counts.wakeups++
	q.armed.Store(false)
	q.serveLocked()
}

func (q *queue) rearmTimerFired() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.armed.Load() {
		q.serveLocked()
	}
}

// serveLocked drains an unarmed queue, and then arms it or sets the rearm timer.
// A spinner that has not polled since the last call has lost its CPU, and does not count.
func (q *queue) serveLocked() {
	q.drainLocked()
	used := q.spun
	q.spun = false
	if used && !q.unpolled() && q.failure() == nil {
		q.rearm.Reset(rearmDelay)
		return
	}
	q.armLocked()
}

// unpolled reports whether a goroutine is parked while nobody polls.
func (q *queue) unpolled() bool {
	return q.spinners.Load() == 0 && q.parked.Load() > 0
}

// armIfUnpolled arms the queue if the caller's change to a count left it unpolled.
func (q *queue) armIfUnpolled() {
	if q.armed.Load() || !q.unpolled() {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.armed.Load() {
		q.rearm.Stop()
		q.armLocked()
	}
}

// armLocked hands the queue to the poller. Arming promises a notification only
// for later entries, so it drains the queue once more.
func (q *queue) armLocked() {
	if q.failure() != nil {
		return
	}
	q.counts.arms++
	if err := q.cq.Arm(); err != nil {
		q.failLocked(fmt.Errorf("arm a completion queue: %w", err))
		return
	}
	q.armed.Store(true)
	q.drainLocked()
}

// tryPoll dispatches one batch, unless somebody else is doing so.
func (q *queue) tryPoll(spinning bool) bool {
	if !q.mu.TryLock() {
		return false
	}
	q.spun = q.spun || spinning
	n := q.pollLocked()
	q.mu.Unlock()
	return n > 0
}
