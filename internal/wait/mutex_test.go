package wait

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/verbline/verbline/internal/testkit/litmus"
)

// A lost wake-up would leave a goroutine blocked, which synctest reports.
func TestMutexExcludesWhileWaitersGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		m.Init()
		inside, entries := false, 0
		var all sync.WaitGroup
		for worker := range 8 {
			all.Go(func() {
				for range 500 {
					if worker%2 == 0 {
						m.Lock()
						entries++
					} else {
						ctx, cancel := context.WithCancel(t.Context())
						all.Go(cancel)
						if !m.LockUnless(ctx.Done()) {
							continue
						}
					}
					if inside || m.TryLock() {
						t.Error("two hold the mutex")
					}
					inside = true
					runtime.Gosched()
					inside = false
					m.Unlock()
				}
			})
		}
		all.Wait()
		if entries != 2000 || !m.TryLock() {
			t.Errorf("%d entries, and the mutex may still be held", entries)
		}
	})
}

// The holder may have read shared just before the first waiter set it.
func TestFirstWaiterSurvivesAnUnlockThatMissedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		m.Init()
		m.Lock()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		locked := make(chan bool)
		go func() { locked <- m.LockUnless(ctx.Done()) }()
		synctest.Wait()
		release(&m.held)
		if !<-locked {
			t.Error("the waiter never took the free mutex")
		}
	})
}

// Either Unlock sees the waiter, or the waiter sees the mutex free.
func TestUnlockAndWaiterNeverMissEachOther(t *testing.T) {
	// This puts held and waiters in different cache lines, where a load can pass a store.
	memory := new(struct {
		_ [256 - 8]byte
		Mutex
		_ [256 - unsafe.Sizeof(Mutex{})]byte
	})
	m := &memory.Mutex
	m.Init()
	m.Lock()
	m.shared.Store(true)
	var locked bool
	wait := func() {
		m.waiters.Add(1)
		locked = m.TryLock()
	}
	if missed := litmus.Run(m.Unlock, wait, func() bool {
		missed := !locked && !m.freed.Pending()
		m.freed.Clear()
		m.waiters.Store(0)
		m.TryLock()
		return missed
	}); missed > 0 {
		t.Errorf("%d wake-ups were lost", missed)
	}
}
