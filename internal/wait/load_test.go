package wait

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// onMachines runs body as if on machines of several sizes, in a bubble.
func onMachines(t *testing.T, body func(t *testing.T, size int)) {
	for _, size := range []int{2, 4, 16, 64} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			before := runtime.GOMAXPROCS(size)
			numCPU = func() int { return size }
			defer func() {
				runtime.GOMAXPROCS(before)
				numCPU = runtime.NumCPU
				countCPUs()
			}()
			synctest.Test(t, func(t *testing.T) {
				countCPUs()
				body(t, size)
			})
		})
	}
}

func TestFewWaitersYieldOnAnyMachine(t *testing.T) {
	onMachines(t, func(t *testing.T, size int) {
		var yielding atomic.Int64
		var all sync.WaitGroup
		gate := make(chan struct{})
		for range 200 {
			all.Go(func() {
				n := 0
				new(Waiter).Spin(func() bool {
					if n++; n > briefPolls { // so it has yielded
						yielding.Add(1)
						<-gate
					}
					return n > briefPolls
				})
			})
			synctest.Wait()
		}
		if got, want := yielding.Load(), int64(min(size/2, 2)); got != want || !Crowded() || Shards() != min(max(size/4, 1), 4) {
			t.Errorf("%d waiters yield, want %d; crowded: %v; %d shards", got, want, Crowded(), Shards())
		}
		close(gate)
		all.Wait()
	})
}

func TestABusyPollerDrawsAllWaitersOnAnyMachine(t *testing.T) {
	onMachines(t, func(t *testing.T, _ int) {
		s, before := newHeldPoller(t), Crowded()
		var answers []<-chan bool
		for range 100 {
			// Only the first wait may write to what the whole process shares.
			if answers = append(answers, s.start(new(Slot), new(atomic.Uint64))); !Crowded() || busyPollers.Load() != 1 {
				t.Fatalf("with %d waits, crowded is %v and the shared count %d", len(answers), Crowded(), busyPollers.Load())
			}
		}
		s.release()
		for _, answer := range answers {
			<-answer
		}
		if before || Crowded() {
			t.Errorf("crowded before: %v, after: %v", before, Crowded())
		}
	})
}

func TestAChangeOfGOMAXPROCSIsNoticed(t *testing.T) {
	onMachines(t, func(t *testing.T, size int) {
		runtime.GOMAXPROCS(1)
		if polls(new(Waiter), 0); cpus.procs.Load() != int64(size) {
			t.Error("a wait asked the scheduler, although the count was fresh")
		}
		time.Sleep(2 * recountEvery)
		if polls(new(Waiter), 0); cpus.procs.Load() != 1 || yielderLimit() != 1 {
			t.Errorf("the count stays at %d", cpus.procs.Load())
		}
		lastNetpoll.Store(0)
	})
}

func TestNothingPollsWhileSpinningIsDisabled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, first, second := newHeldPoller(t), DisableSpinning(), DisableSpinning()
		first()
		first()
		if polls(new(Waiter), 1) != 0 || s.Wait(new(Slot), nil, 0, never) || Idle(time.Microsecond) {
			t.Error("something polled")
		}
		if second(); polls(new(Waiter), 1) != 1 {
			t.Error("spinning did not resume")
		}
	})
}
