package cqpool

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/testkit/waittest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
)

func TestDispatchIsByQueuePairInOrderAndInBatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 1000, 1).pool(Config{})
		a, ra := record(t, p, 500, 1)
		_, rb := record(t, p, 10, 2)
		ids := sequence(3 * batchSize)
		cq := cqOf(a)
		cq.add(1, ids...)
		cq.add(2, 10, 11)
		cq.add(99, 0) // nobody's
		cq.complete(2, 12)
		synctest.Wait()
		ra.expect(t, ids...)
		rb.expect(t, 10, 11, 12)
		if ra.batches != 3 || rb.batches != 2 {
			t.Errorf("%d and %d batches, want 3 and 2", ra.batches, rb.batches)
		}
		if s := p.Stats(); s.Completions != 3*batchSize+4 || s.Wakeups != 1 {
			t.Errorf("stats: %+v", s)
		}
	})
}

func TestCompletionBetweenLastPollAndArming(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, r := record(t, newFake(t, 100, 1).pool(Config{}), 10, 1)
		cq := cqOf(s)
		cq.with(func() { cq.beforeArm = func() { cq.complete(1, 2) } })
		cq.complete(1, 1)
		synctest.Wait()
		r.expect(t, 1, 2)
	})
}

func TestLeftoversTakeNobodysRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 300, 1).pool(Config{})
		old, ro := record(t, p, 299, 1)
		_, neighbour := record(t, p, 1, 2)
		cq := cqOf(old)
		cq.add(1, sequence(299)...)
		cq.add(2, 5)
		old.Release()
		neighbour.expect(t, 5)

		_, r := record(t, p, 299, 1)
		cq.complete(1, 1000, 1001)
		synctest.Wait()
		r.expect(t, 1000, 1001)
		ro.expect(t)
	})
}

func TestNumberReusedBeforeRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		old, _ := record(t, p, 10, 1)
		cq := cqOf(old)
		cq.add(1, 1, 2)
		_, r := record(t, p, 10, 1)
		cq.add(1, 3)
		old.Release()
		cq.complete(1, 4)
		synctest.Wait()
		r.expect(t, 3, 4)
	})
}

func TestEndlessTrafficDoesNotStarveAnotherQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 4 * batchSize
		p := newFake(t, size, 1).pool(Config{})
		var busy, quiet *Slot
		var r *recorder
		served := 0
		busy = attach(t, p, size, 1, completeFunc(func(batch []verbs.Completion) {
			if served == 0 {
				cqOf(quiet).complete(2, 7)
			}
			if served += len(batch); r.count() == 0 && served < 100*size {
				cqOf(busy).complete(1, sequence(len(batch))...)
			}
		}))
		quiet, r = record(t, p, 1, 2)
		cqOf(busy).complete(1, sequence(size)...)
		synctest.Wait()
		r.expect(t, 7)
		if served > 3*size {
			t.Errorf("the other queue waited for %d completions", served)
		}
	})
}

// eagerWaiter returns a Waiter whose next Spin polls.
func eagerWaiter() *wait.Waiter {
	waittest.EndParking()
	return new(wait.Waiter)
}

// spinFor has a completion arrive while s spins, and lets the poller run.
func spinFor(t *testing.T, s *Slot, r *recorder) {
	t.Helper()
	before, sent := r.count(), false
	if !s.Spin(eagerWaiter(), func() bool {
		if !sent {
			sent = true
			cqOf(s).complete(s.qp, uint64(before))
			synctest.Wait()
		}
		return r.count() > before
	}) {
		t.Fatal("Spin missed its completion")
	}
}

func TestSpinningLeavesThePollerAsleep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		s, r := record(t, p, 10, 1)
		for range 1000 {
			spinFor(t, s, r)
			pass(rearmDelay / 10)
		}
		r.expect(t, sequence(1000)...)
		if stats := p.Stats(); stats.Wakeups != 1 || stats.Arms != 1 {
			t.Errorf("%d wake-ups and %d arms, want the first of each", stats.Wakeups, stats.Arms)
		}

		// A completion that nobody waits for is served, and then all is quiet.
		cqOf(s).complete(1, 1000)
		pass(rearmDelay)
		r.expect(t, sequence(1001)...)
		pass(2 * rearmDelay)
		before := p.Stats()
		pass(time.Hour)
		if after := p.Stats(); after != before {
			t.Errorf("an idle pool went from %+v to %+v", before, after)
		}
		cqOf(s).complete(1, 1001)
		synctest.Wait()
		r.expect(t, sequence(1002)...)
	})
}

// The clock stands still here, so the rearm timer cannot help.
func TestParkedReaderNeverWaitsForTheRearmTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		spinner, rs := record(t, p, 10, 1)
		sleeper, r := record(t, p, 10, 2)
		cq := cqOf(sleeper)

		spinFor(t, spinner, rs)
		cq.complete(2, 1)
		sleeper.Park()
		r.expect(t, 1)

		spinFor(t, spinner, rs)
		cq.complete(2, 2)
		synctest.Wait()
		r.expect(t, 1, 2)
	})
}

func TestQueueOfAStalledSpinnerIsArmed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		spinner, _ := record(t, p, 10, 1)
		sleeper, r := record(t, p, 10, 2)
		sleeper.Park()
		if !spinner.Spin(eagerWaiter(), func() bool {
			cqOf(spinner).complete(1, 0)
			pass(rearmDelay)
			cqOf(sleeper).complete(2, 1)
			synctest.Wait()
			r.expect(t, 1)
			return true
		}) {
			t.Error("the spinner did not poll")
		}
	})
}

func TestDataPathDoesNotAllocate(t *testing.T) {
	got := make(chan struct{}, 1)
	s := attach(t, newFake(t, 100, 1).pool(Config{}), 10, 1, completeFunc(func([]verbs.Completion) { got <- struct{}{} }))
	var waiter wait.Waiter
	if n := testing.AllocsPerRun(200, func() {
		cqOf(s).complete(1, 0)
		s.Spin(&waiter, func() bool { return len(got) > 0 })
		<-got
		cqOf(s).complete(1, 1)
		s.Park()
		<-got
		s.Unpark()
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// Readers spin, poll and park while slots come and go and the queue is resized.
func TestConcurrentReadersLoseNothing(t *testing.T) {
	const lives, perLife = 40, 100
	p := newFake(t, 1000, 2).pool(Config{Size: 4, Grace: time.Microsecond})
	var wg sync.WaitGroup
	for qp := range uint32(6) {
		wg.Go(func() {
			var waiter wait.Waiter
			for range lives {
				var next atomic.Uint64
				wake := make(chan struct{}, 1)
				s, err := p.Reserve(4, completeFunc(func(batch []verbs.Completion) {
					for _, c := range batch {
						if want := next.Add(1) - 1; c.ID != want {
							t.Errorf("QP %d got completion %d, want %d", qp, c.ID, want)
						}
					}
					select {
					case wake <- struct{}{}:
					default:
					}
				}))
				if err != nil {
					t.Error(err)
					return
				}
				s.Attach(qp)
				for id := uint64(0); id < perLife; id += 2 {
					var device sync.WaitGroup
					device.Go(func() { cqOf(s).complete(qp, id, id+1) })
					ready := func() bool { return next.Load() >= id+2 }
					for s.Poll(); !ready() && (qp%2 == 0 || !s.Spin(&waiter, ready)); {
						s.Park()
						<-wake
						s.Unpark()
					}
					device.Wait()
				}
				cqOf(s).add(qp, perLife)
				s.Release()
			}
		})
	}
	wg.Wait()
	if s := p.Stats(); s.Reserved != 0 || s.Completions != 6*lives*(perLife+1) {
		t.Errorf("stats: %+v", s)
	}
}
