package link

import (
	"sync/atomic"
	"time"
)

// A Guard is a mutex whose wait can be cancelled. Init comes before any use.
//
// An atomic operation costs as much as the rest of a small Read, and most guards
// are never waited for. So until one is, Unlock is a store with no fence.
type Guard struct {
	held uint32 // atomic, but for release
	// shared is set by the first waiter, and then Unlock fences and looks for
	// waiters. The holder of that moment may miss it, so waiters also poll until
	// one of them has had the guard, and has set settled.
	shared  atomic.Bool
	settled atomic.Bool
	waiters atomic.Int32
	turn    chan struct{} // holds a token after an Unlock that saw waiters
}

// Init prepares the guard.
func (g *Guard) Init() { g.turn = make(chan struct{}, 1) }

// TryLock takes the guard if it is free.
func (g *Guard) TryLock() bool { return atomic.CompareAndSwapUint32(&g.held, 0, 1) }

// Contended reports whether anybody has ever had to wait for the guard.
func (g *Guard) Contended() bool { return g.shared.Load() }

// Lock takes the guard.
func (g *Guard) Lock() {
	if !atomic.CompareAndSwapUint32(&g.held, 0, 1) {
		g.LockUnless(nil)
	}
}

// LockUnless takes the guard, unless done is closed first.
func (g *Guard) LockUnless(done <-chan struct{}) bool {
	if g.TryLock() {
		return true
	}
	g.shared.Store(true)
	g.waiters.Add(1)
	defer g.waiters.Add(-1)
	for pause := time.Millisecond; !g.TryLock(); pause = min(2*pause, time.Hour) {
		var again <-chan time.Time
		if !g.settled.Load() {
			again = time.After(pause)
		}
		select {
		case <-g.turn:
		case <-again:
		case <-done:
			return false
		}
	}
	g.settled.Store(true)
	return true
}

// Unlock frees the guard. Any goroutine may call it.
func (g *Guard) Unlock() {
	release(&g.held)
	if g.shared.Load() {
		g.pass()
	}
}

func (g *Guard) pass() {
	// Add, not Load: it is the fence between release and reading the count.
	if g.waiters.Add(0) > 0 {
		select {
		case g.turn <- struct{}{}:
		default:
		}
	}
}
