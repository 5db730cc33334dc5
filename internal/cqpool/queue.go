package cqpool

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const batchSize = 64

var errNoPoller = errors.New("the completion channel has failed")

// A queue is one CQ and the slots on it.
type queue struct {
	cq     verbs.CQ
	shard  *shard
	charge *quota.Charge
	expiry *time.Timer           // runs Pool.expire
	size   atomic.Int64          // stored under Pool.mu, before the new room is used
	err    atomic.Pointer[error] // stored under mu; once set, cq is not polled or armed

	// Guarded by Pool.mu.
	reserved   int
	emptySince time.Time

	// These decide when the queue is armed: see arming.go.
	armed    atomic.Bool
	spinners atomic.Int32
	parked   atomic.Int32

	// mu is held from polling a batch until it is dispatched, which is what
	// keeps completions in order whoever polls.
	mu     sync.Mutex
	slots  map[*Slot]struct{}
	byQP   map[uint32]*Slot
	spun   bool        // a spinner has polled since the last serveLocked
	rearm  *time.Timer // runs rearmTimerFired; pending while the queue is not armed
	counts struct{ completions, polls, arms, wakeups uint64 }
	batch  [batchSize]verbs.Completion
}

// newQueue wraps a CQ that is empty and armed.
func newQueue(cq verbs.CQ, sh *shard, charge *quota.Charge) *queue {
	q := &queue{cq: cq, shard: sh, charge: charge, slots: map[*Slot]struct{}{}, byQP: map[uint32]*Slot{}}
	q.size.Store(int64(cq.Size()))
	q.armed.Store(true)
	q.counts.arms = 1
	q.rearm = time.AfterFunc(time.Hour, q.rearmTimerFired)
	q.rearm.Stop()
	return q
}

// admit adds s, unless the queue has failed.
func (q *queue) admit(s *Slot) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.shard.broken.Load() {
		q.failLocked(errNoPoller)
	}
	if q.failure() != nil {
		return false
	}
	q.slots[s] = struct{}{}
	return true
}

// pollLocked dispatches one batch and returns its length.
func (q *queue) pollLocked() int {
	if q.failure() != nil {
		return 0
	}
	n, err := q.cq.Poll(q.batch[:])
	q.counts.polls++
	q.counts.completions += uint64(n)
	for rest := q.batch[:n]; len(rest) > 0; {
		run := 1
		for run < len(rest) && rest[run].QP == rest[0].QP {
			run++
		}
		if s := q.byQP[rest[0].QP]; s != nil {
			s.handler.Complete(rest[:run])
		}
		rest = rest[run:]
	}
	if err != nil {
		q.failLocked(fmt.Errorf("poll a completion queue: %w", err))
	}
	return n
}

// drainLocked dispatches every entry that the queue held when it was called.
// Those are at most its size, so a peer that keeps it full cannot hold the
// caller for ever.
func (q *queue) drainLocked() {
	for left := q.size.Load(); left > 0; left -= batchSize {
		if q.pollLocked() < batchSize {
			return
		}
	}
}

func (q *queue) failure() error {
	if err := q.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (q *queue) fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failLocked(err)
}

// failLocked retires the queue and tells its slots, the first time.
func (q *queue) failLocked(err error) {
	if !q.err.CompareAndSwap(nil, &err) {
		return
	}
	q.rearm.Stop()
	for s := range q.slots {
		s.handler.Fail(err)
	}
	if len(q.slots) == 0 {
		q.expiry.Reset(0)
	}
}
