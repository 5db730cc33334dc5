package cqpool

import (
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
)

// A Handler takes what happens to one slot. Its methods are called one at a
// time, with the queue locked, by the poller or by any goroutine that is in a
// method of a slot on the same queue. So they must not block or call the pool
// or a slot, and no lock that they take may be held while calling either.
type Handler interface {
	// Complete takes completions of the slot's queue pair, in order. The
	// slice is valid until it returns.
	Complete(batch []verbs.Completion)
	// Fail says, once, that the queue is unusable and no completion will
	// follow, not even a flush. It may come before Reserve has returned.
	Fail(err error)
}

// A Slot is one queue pair's room in a completion queue. Its methods are safe
// for concurrent use, also during and after Release.
type Slot struct {
	pool    *Pool
	queue   *queue
	handler Handler
	entries int
	qp      uint32 // guarded by queue.mu; holds if byQP has the slot there
}

// CQ returns the queue to create the queue pair on.
func (s *Slot) CQ() verbs.CQ { return s.queue.cq }

// Attach directs a queue pair's completions to the handler. Call it once,
// before anything is posted.
func (s *Slot) Attach(qp uint32) {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, held := q.slots[s]; !held {
		return
	}
	if q.byQP[qp] != nil {
		// The device has reused the number of a destroyed queue pair whose
		// slot is not released yet. Entries with that number are still the old one's.
		q.drainLocked()
	}
	s.qp = qp
	q.byQP[qp] = s
}

// Poll dispatches one batch of the queue's completions, for any of its slots,
// and reports whether there was one. It does nothing while another goroutine
// polls. It never blocks, and does not change whether the queue is armed.
func (s *Slot) Poll() bool { return s.queue.tryPoll(false) }

// Spin polls the queue until ready reports true or waiter gives up, and
// returns which. While goroutines keep spinning, the poller is left asleep.
func (s *Slot) Spin(waiter *wait.Waiter, ready func() bool) bool {
	q := s.queue
	q.spinners.Add(1)
	done := waiter.Spin(func() bool {
		q.tryPoll(true)
		return ready()
	})
	q.spinners.Add(-1)
	q.armIfUnpolled()
	return done
}

// Park says that the caller is about to block until a handler wakes it. From
// now until Unpark, completions are dispatched as they come. With nobody parked
// or spinning on the queue, they may wait a millisecond after a Spin.
func (s *Slot) Park() {
	s.queue.parked.Add(1)
	s.queue.armIfUnpolled()
}

// Unpark ends a Park.
func (s *Slot) Unpark() { s.queue.parked.Add(-1) }

// Release gives the room back. The queue pair must be destroyed by now. Its
// leftover entries are discarded first, so that they take up nobody's room.
// The handler is not called after Release returns. Later calls do nothing.
func (s *Slot) Release() {
	if s.detach() {
		s.pool.giveBack(s)
	}
}

func (s *Slot) detach() bool {
	q := s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, held := q.slots[s]; !held {
		return false
	}
	delete(q.slots, s)
	if q.byQP[s.qp] == s {
		delete(q.byQP, s.qp)
	}
	q.drainLocked()
	return true
}
