package wait

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func never() bool { return false }

// A heldPoller stands in its first netpollYield until release, with every wait queued.
type heldPoller struct {
	*SharedPoller
	release func()
}

func newHeldPoller(t *testing.T) heldPoller {
	gate := make(chan struct{})
	s := heldPoller{NewSharedPoller(func() { <-gate }), sync.OnceFunc(func() { close(gate) })}
	t.Cleanup(func() {
		s.release()
		s.Close()
		parks.Store(0)
	})
	return s
}

// start starts a wait for word to leave zero, and returns once it sleeps or has ended.
func (s heldPoller) start(slot *Slot, word *atomic.Uint64) <-chan bool {
	answer := make(chan bool, 1)
	go func() { answer <- s.Wait(slot, word, 0, never) }()
	synctest.Wait()
	return answer
}

func TestPollerAnswersEveryWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newHeldPoller(t)
		var words [100]atomic.Uint64
		var answers []<-chan bool
		for i := range words {
			answers = append(answers, s.start(new(Slot), &words[i]))
			words[i].Store(uint64(i % 2))
		}
		s.release()
		for i, answer := range answers {
			if hit := <-answer; hit != (i%2 == 1) {
				t.Errorf("wait %d was told %v", i, hit)
			}
		}
		if n := busyPollers.Load(); n != 0 {
			t.Errorf("%d pollers still count as busy", n)
		}
	})
}

func TestWakeNeedsNoScanAndFreesTheWord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, slot := newHeldPoller(t), new(Slot)
		gone := s.start(slot, nil) // a look at this word would panic
		slot.Wake()
		if !<-gone {
			t.Error("a woken wait was told to park")
		}
		slot.Wake() // nobody is there, so it must leave nothing for the next
		next := s.start(slot, new(atomic.Uint64))
		s.release()
		if <-next {
			t.Error("a wait had the answer to an earlier one")
		}
	})
}

func TestForgetOutlastsAScan(t *testing.T) {
	s := NewSharedPoller(runtime.Gosched)
	defer s.Close()
	// This scan stops halfway, in giving an answer that has no room.
	slot, word := Slot{answer: make(chan bool)}, new(atomic.Uint64)
	s.admit(entry{slot: &slot, ticket: slot.take(), word: word, seen: 1})
	for tries := 0; slot.ticket.Load() != 0 && tries < 60_000; tries++ {
		time.Sleep(time.Millisecond)
	}
	forgotten := make(chan struct{})
	go func() {
		s.Forget()
		close(forgotten)
	}()
	select {
	case <-forgotten:
		t.Error("Forget returned during a scan")
	case <-time.After(20 * time.Millisecond):
	}
	<-slot.answer
	<-forgotten
	parks.Store(0)
}

func TestNewsBeforeSleepingIsNotMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, slot := newHeldPoller(t), new(Slot)
		for name, ready := range map[string]func() bool{
			"ready":           func() bool { return true },
			"woken":           func() bool { slot.Wake(); return false },
			"ready and woken": func() bool { slot.Wake(); return true },
		} {
			if !s.Wait(slot, nil, 0, ready) || len(slot.answer) != 0 {
				t.Errorf("%s: told to park, or %d answers are left over", name, len(slot.answer))
			}
		}
	})
}

func TestALostTimeSliceMakesWaitersPark(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newHeldPoller(t)
		answer := s.start(new(Slot), new(atomic.Uint64))
		time.Sleep(2 * timeSlice)
		s.release()
		<-answer
		parked := 0
		for parked <= maxParks && polls(new(Waiter), 1) == 0 {
			parked++
		}
		if parked != parksPerDelay {
			t.Errorf("%d waits parked at once", parked)
		}
	})
}

func TestTimeSpentOnNewWaitsIsNoDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newHeldPoller(t)
		var answer <-chan bool
		for range 2 * timeSlice / workPerHit {
			answer = s.start(new(Slot), new(atomic.Uint64))
		}
		time.Sleep(2 * timeSlice)
		s.release()
		if <-answer; mustPark() {
			t.Error("the goroutines that came to wait were taken for ones that never block")
		}
	})
}

func TestClosedPollerTurnsWaitsAway(t *testing.T) {
	s := NewSharedPoller(runtime.Gosched)
	s.Close()
	s.Close()
	if s.Wait(new(Slot), nil, 0, never) {
		t.Error("a closed poller reported news")
	}
}

// Scans and wakes race to end each wait. A lost answer hangs, and a doubled
// one blocks its sender or is left over.
func TestEachWaitEndsOnce(t *testing.T) {
	defer parks.Store(0)
	s := NewSharedPoller(runtime.Gosched)
	defer s.Close()
	var waiters sync.WaitGroup
	for range 8 {
		waiters.Go(func() {
			var slot Slot
			var word atomic.Uint64
			var others sync.WaitGroup
			for seen := range uint64(2000) {
				parks.Store(0)
				others.Go(func() { word.Add(1) })
				others.Go(slot.Wake)
				s.Wait(&slot, &word, seen, never)
				if others.Wait(); len(slot.answer) != 0 || slot.ticket.Load() != 0 {
					t.Error("a wait left an answer or a ticket behind")
					return
				}
			}
		})
	}
	waiters.Wait()
}
