//go:build !go1.28

package wait

import (
	"math"
	"runtime"
	"testing"
)

func TestTheOnlyProcessorIsLeftToTheCollector(t *testing.T) {
	oneProcessor(t)
	defer parks.Store(0)
	lastHeard.Store(math.MaxInt64) // or the network's turn would look the same
	if collecting() {
		t.Fatal("collecting after the end of a collection")
	}
	for range 1000 {
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.GC()
		}()
		for yields := 0; yields < 100 && !collecting(); yields++ {
			runtime.Gosched()
		}
		var w Waiter
		parks.Store(0)
		before, n, after := collecting(), polls(&w, 0), collecting()
		if <-done; before && after {
			if n != briefPolls || w.backoff != 0 {
				t.Errorf("during a collection: %d polls, and a back-off of %d", n, w.backoff)
			}
			return
		}
	}
	t.Error("never saw a collection under way")
}
