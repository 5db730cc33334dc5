package wait

import (
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// polls returns how often one wait looks, if it comes true at the given look.
func polls(w *Waiter, trueAt int) (n int) {
	w.Spin(func() bool { n++; return n == trueAt })
	return n
}

// The clock stands still under synctest, so each wait makes a fixed number of polls.
func TestMissesBackOffAndHitsRecover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Waiter
		spun := 0
		for range 10_000 {
			spun += min(1, polls(&w, 0))
		}
		if spun < 10 || spun > 40 {
			t.Errorf("%d of 10,000 hopeless waits polled", spun)
		}
		for range maxSkip {
			polls(&w, 1)
		}
		if got := polls(&w, 0); got != briefPolls+2*(briefPolls+1) || polls(&w, 1) != 1 {
			t.Errorf("after many hits, a miss took %d polls, or the next wait did not poll", got)
		}
	})
}

// answerAfter makes one wait, whose answer is there after the first yield, which takes d.
func answerAfter(w *Waiter, d time.Duration) {
	n, first := 0, briefPolls
	if w.short {
		first = longPolls
	}
	w.Spin(func() bool {
		if n++; n == first+1 {
			time.Sleep(d)
		}
		return n > first+briefPolls+1
	})
}

func TestTheLastWaitDecidesHowTheNextPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Waiter
		for _, c := range []struct {
			took             time.Duration
			short, displaced bool
		}{{shortWait / 2, true, false}, {lateAfter, false, false}, {2 * budget, false, true}, {2 * longWait, false, false}} {
			if answerAfter(&w, c.took); w.short != c.short || w.displaced != c.displaced {
				t.Errorf("after %v, it polls for long: %v, and yields to threads at once: %v", c.took, w.short, w.displaced)
			}
		}
	})
}

func TestOnlyARunOfQuickAnswersMakesAWaiterPrompt(t *testing.T) {
	for name, spoil := range map[string]func(*Waiter) (undo func()){
		"a miss":         func(w *Waiter) func() { polls(w, 0); return nil },
		"a slow answer":  func(w *Waiter) func() { answerAfter(w, lateAfter); return nil },
		"a wake":         func(w *Waiter) func() { w.Disregard(); return nil },
		"earlier misses": func(w *Waiter) func() { w.backoff = maxSkip; polls(w, 1); return nil },
		"spinning off":   func(*Waiter) func() { return DisableSpinning() },
		"a delay":        func(*Waiter) func() { noteDelay(1); return func() { parks.Store(0) } },
		"a crowd":        func(*Waiter) func() { busyPollers.Add(1); return func() { busyPollers.Add(-1) } },
	} {
		synctest.Test(t, func(t *testing.T) {
			var w Waiter
			fresh := w.Prompt()
			if polls(&w, 1); fresh || !w.Prompt() {
				t.Fatalf("prompt at first: %v, and after a quick answer: %v", fresh, w.Prompt())
			}
			if undo := spoil(&w); undo != nil {
				defer undo()
			}
			if w.Prompt() {
				t.Errorf("it is still prompt after %s", name)
			}
		})
	}
}

func TestLongParksStopPollingUntilAShortOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Waiter
		parked.count.Store(0)     // so that the first loop ends where a rate is taken
		for range 2 * busyParks { // all at one instant
			w.Parked(time.Millisecond)
		}
		if polls(&w, 1) != 1 {
			t.Error("a wait in a very busy process did not poll")
		}
		parked.often.Store(false)
		spun := 0
		for range 2000 {
			time.Sleep(time.Millisecond)
			w.Parked(time.Millisecond)
			spun += min(1, polls(&w, 1))
		}
		if spun < 1 || spun > 4 {
			t.Errorf("%d of 2,000 waits polled after a long one", spun)
		}
		if w.Parked(budget); polls(&w, 1) != 1 {
			t.Error("a wait did not poll after a short one")
		}
	})
}

func TestWaitsThatAreAlwaysCutShortStopPolling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Waiter
		spun := 0
		for range 1000 {
			spun += min(1, polls(&w, 1))
			w.CutShort()
		}
		if spun > 10 {
			t.Errorf("%d of 1,000 waits polled", spun)
		}
	})
}

func TestOnlyAHabitOfLosingTimeSlicesMakesWaitersPark(t *testing.T) {
	defer parks.Store(0)
	synctest.Test(t, func(t *testing.T) {
		w := Waiter{slowYields: maxTolerance}
		for lost := 1; lost <= 3; lost++ {
			n := 0
			w.Skip(0)
			w.Spin(func() bool {
				if n++; n > briefPolls {
					time.Sleep(2 * timeSlice)
				}
				return n > briefPolls
			})
			if got := mustPark(); got != (lost == 3) {
				t.Errorf("after %d lost slices, waiters park: %v", lost, got)
			}
		}
	})
}

func TestNoRoomMeansNoYielding(t *testing.T) {
	defer SetCPUQuota(0)
	synctest.Test(t, func(t *testing.T) {
		SetCPUQuota(2)
		if got := polls(new(Waiter), 0); got <= briefPolls {
			t.Errorf("with room: %d polls", got)
		}
		yielders.Add(1)
		if got := polls(new(Waiter), 0); got != briefPolls {
			t.Errorf("beside another spinner: %d polls", got)
		}
		yielders.Add(-1)
		SetCPUQuota(0.5)
		if got := polls(new(Waiter), 0); got != briefPolls {
			t.Errorf("on half a core: %d polls", got)
		}
	})
}

func TestSpinOnSeesTheWordAndOtherNews(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var word atomic.Uint64
		word.Store(1 << 40)
		changed, same := new(Waiter).SpinOn(&word, 0, never), new(Waiter).SpinOn(&word, 1<<40, never)
		if other := new(Waiter).SpinOn(&word, 1<<40, func() bool { return true }); !changed || same || !other {
			t.Errorf("changed: %v, the same: %v, other news: %v", changed, same, other)
		}
	})
}

func TestIdleEndsAndRespectsAQuota(t *testing.T) {
	defer SetCPUQuota(0)
	synctest.Test(t, func(t *testing.T) {
		if got := Idle(time.Microsecond); got != (runtime.NumCPU() > 1) {
			t.Errorf("with %d CPUs: %v", runtime.NumCPU(), got)
		}
		if SetCPUQuota(1); Idle(time.Microsecond) {
			t.Error("idled under a quota of one core")
		}
	})
}

// oneProcessor leaves the test one processor, and no collection but those it asks for.
func oneProcessor(t *testing.T) {
	processors, percent := runtime.GOMAXPROCS(1), debug.SetGCPercent(-1)
	t.Cleanup(func() {
		lastNetpoll.Store(0)
		debug.SetGCPercent(percent)
		runtime.GOMAXPROCS(processors)
		countCPUs()
	})
	runtime.GC()
	countCPUs()
}

func TestTheOnlyProcessorGetsToTheNetwork(t *testing.T) {
	oneProcessor(t)
	synctest.Test(t, func(t *testing.T) {
		lastNetpoll.Store(int64(time.Since(started)))
		yields := func() bool { return polls(new(Waiter), 0) > briefPolls }
		early := yields()
		time.Sleep(time.Millisecond)
		if due, again := yields(), yields(); !early || due || !again {
			t.Errorf("yielded early: %v, when the network was due: %v, and after that: %v", early, due, again)
		}
	})
}

func TestSlowWaitsBackOffOnTheOnlyProcessor(t *testing.T) {
	oneProcessor(t)
	synctest.Test(t, func(t *testing.T) {
		lastNetpoll.Store(int64(time.Since(started)))
		w, spun := Waiter{short: true}, 0
		for range 1000 {
			time.Sleep(time.Millisecond) // so the network is due every time
			spun += min(1, polls(&w, 0))
		}
		if spun > 20 || w.short {
			t.Errorf("%d of 1,000 hopeless waits polled, and the next polls for long: %v", spun, w.short)
		}
	})
}
