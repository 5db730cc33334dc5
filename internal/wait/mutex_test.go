package wait

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
)

// A lost turn would leave a goroutine blocked, which synctest reports.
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
