package rdma

import (
	"slices"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// The bits of waiter.state.
const (
	changed = 1 << iota // the session's state has changed
	woken               // somebody has called Wake
	parked              // the waiter sleeps on its signal, or is about to
)

// A waiter is the one goroutine that may wait in a direction. While it polls,
// telling it costs one atomic operation and no lock. It sets parked only if no
// other bit is set, and whoever then sets the first other bit notifies it.
type waiter struct {
	state  atomic.Uint32
	signal wait.Signal
	policy wait.Waiter
}

func (w *waiter) raise(bit uint32) {
	if w.state.Load()&bit == 0 && w.state.Or(bit) == parked {
		w.signal.Notify()
	}
}

func (w *waiter) raised() bool { return w.state.Load() != 0 }

// Notify tells the waiter of a direction that the session's state has changed.
func (s *Shared) Notify(d link.Direction) { s.waiters[d].raise(changed) }

// Seen forgets earlier calls of Notify. The waiter calls it on finding nothing to do.
func (s *Shared) Seen(d link.Direction) {
	if w := &s.waiters[d]; w.state.Load()&changed != 0 {
		w.state.And(^uint32(changed))
	}
}

// Wake implements link.Link. It needs no lock.
func (s *Shared) Wake(d link.Direction) { s.waiters[d].raise(woken) }

// Wait implements link.Link. The caller does not hold the lock.
func (s *Shared) Wait(d link.Direction) {
	w, slot := &s.waiters[d], s.active.Load()
	if !w.raised() && !slot.Spin(&w.policy, w.raised) {
		slot.Park()
		if w.state.CompareAndSwap(0, parked) {
			<-w.signal
		}
		slot.Unpark()
	}
	w.state.Store(0)
}

// KeepPolled has completions dispatched as they come, even if no goroutine waits
// in the link, until StopPolled. A session uses it while it has bytes that only a
// completion lets it send. It releases the lock meanwhile.
func (ep *Endpoint) KeepPolled() {
	if !ep.polled && ep.fault == nil {
		ep.polled = true
		ep.Unlock()
		ep.slot.Park()
		ep.Lock()
	}
}

// StopPolled ends KeepPolled, if it is in effect.
func (ep *Endpoint) StopPolled() {
	if ep.polled {
		ep.polled = false
		ep.slot.Unpark() // unlike Park, this takes no lock
	}
}

// Spin implements link.Fabric.
func (s *Shared) Spin(w *wait.Waiter, ready func() bool) bool { return s.active.Load().Spin(w, ready) }

// Park implements link.Fabric.
func (s *Shared) Park() {
	slot := s.active.Load()
	slot.Park()
	s.parkMu.Lock()
	defer s.parkMu.Unlock()
	s.parked = append(s.parked, slot)
}

// Unpark implements link.Fabric. It undoes the oldest Park, whose slot may be
// that of an earlier endpoint.
func (s *Shared) Unpark() {
	s.parkMu.Lock()
	defer s.parkMu.Unlock()
	s.parked[0].Unpark()
	s.parked = slices.Delete(s.parked, 0, 1)
}
