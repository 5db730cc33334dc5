package wait

import (
	"sync/atomic"
	"time"
)

// A Mutex is a mutex whose wait can be cancelled. Init comes before any use.
//
// An atomic operation costs as much as the rest of a small Read, and most mutexes
// are never waited for. So until one is, Unlock is a store with no fence.
type Mutex struct {
	held uint32 // atomic, but for release
	// shared is set by the first waiter, and then Unlock fences and looks for
	// waiters. The holder of that moment may miss it, so waiters also poll until
	// one of them has had the mutex, and has set settled.
	shared  atomic.Bool
	settled atomic.Bool
	waiters atomic.Int32
	freed   Signal // notified by an Unlock that saw waiters
}

// Init prepares the mutex.
func (m *Mutex) Init() { m.freed = NewSignal() }

// TryLock takes the mutex if it is free.
func (m *Mutex) TryLock() bool { return atomic.CompareAndSwapUint32(&m.held, 0, 1) }

// Contended reports whether anybody has ever had to wait for the mutex.
func (m *Mutex) Contended() bool { return m.shared.Load() }

// Lock takes the mutex.
func (m *Mutex) Lock() {
	if !atomic.CompareAndSwapUint32(&m.held, 0, 1) {
		m.LockUnless(nil)
	}
}

// LockUnless takes the mutex, unless done is closed first.
func (m *Mutex) LockUnless(done <-chan struct{}) bool {
	if m.TryLock() {
		return true
	}
	m.shared.Store(true)
	m.waiters.Add(1)
	defer m.waiters.Add(-1)
	for pause := time.Millisecond; !m.TryLock(); pause = min(2*pause, time.Hour) {
		var again <-chan time.Time
		if !m.settled.Load() {
			again = time.After(pause)
		}
		select {
		case <-m.freed:
		case <-again:
		case <-done:
			return false
		}
	}
	m.settled.Store(true)
	return true
}

// Unlock frees the mutex. Any goroutine may call it.
func (m *Mutex) Unlock() {
	release(&m.held)
	if m.shared.Load() {
		m.pass()
	}
}

func (m *Mutex) pass() {
	// Add, not Load: it is the fence between release and reading the count.
	if m.waiters.Add(0) > 0 {
		m.freed.Notify()
	}
}
