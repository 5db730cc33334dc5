// Package wait decides how long a waiter polls before it parks, and has the
// Mutex and the Signal on which goroutines park inside the process.
//
// Polling saves a wake-up, which costs fifty round trips through shared memory.
// But a poller holds a CPU that its own goroutines or its peer may need, so a
// plain spin makes real programs slower. The rules:
//
//   - Poll alone for half a microsecond, or for several if the last wait that yielded was that short.
//   - While waits keep ending in that step, the caller may begin with a brief poll of its own.
//   - Then yield to runnable goroutines between polls, unless one or two other waiters do so already.
//   - Yield to other threads too, since the peer may be one of them: once the answer is late,
//     or from the start if the last wait lost much of its time to others.
//   - Where other threads keep the CPU for whole time slices, park instead of yielding to them.
//   - Give up after a budget.
//   - After each miss, park at once for twice as many waits as after the last.
//   - After a parked wait that no poll would have outlasted, park at once.
//   - Where yields cost time slices, all the process's waiters park for a while.
//   - With one processor, park once a millisecond, so that the netpoller and the garbage collector get to run.
//   - Waiters beyond those few do not poll: a SharedPoller does it for them all.
//   - Under a CPU quota of less than two cores, never go past the first step.
//   - While DisableSpinning holds, park at once.
//   - A reader that need not wait, because its peer has run in its place, gives other goroutines a turn.
package wait

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A poll takes a pause, which is some tens of nanoseconds.
const (
	briefPolls = 16  // between yields, and before the first where the wait may be for a goroutine of ours
	longPolls  = 256 // before the first yield, after a short wait

	// shortWait is also the most that a round of polls and yields counts towards the
	// budget. The rest of its time went to useful work.
	shortWait = 8 * time.Microsecond
	// lateAfter is longer than a small request takes when both ends have a CPU. Yielding to
	// threads any sooner lets in those that only look for work, and halves such a caller's rate.
	lateAfter = 70 * time.Microsecond
	// budget outlasts a parked peer's wake-up, so that two ends that have both parked
	// find their way back to polling. Polling any longer takes more CPU time than a socket.
	budget = 90 * time.Microsecond
	// Polling gains nothing in a wait that lasts longWait, whoever has the CPU meanwhile.
	longWait = 800 * time.Microsecond

	maxSkip = 1023
)

// A Waiter remembers how recent waits at one place went. The zero value is ready. One
// goroutine at a time calls Spin.
type Waiter struct {
	skip       uint16    // waits left that park at once
	backoff    uint16    // twice what skip became at the last miss
	before     uint16    // backoff before the last wait
	longParks  uint16    // parked waits in a row that outlasted longWait
	slowYields tolerance // of yields that cost a time slice
	osYielder  osYielder

	prompt bool // the last wait ended before its first yield, and no miss is recent

	// How the last wait that yielded went.
	short     bool // it ended within shortWait
	displaced bool // it ended well, but only after others had had the CPU
	gaveWay   bool // it was cut short for the netpoller
}

// Skip makes the next n waits park at once.
func (w *Waiter) Skip(n uint16) { w.skip = n }

// Disregard says that the last Spin was cut short from this side, so that its
// success says nothing about the peer.
func (w *Waiter) Disregard() { w.backoff, w.prompt = max(w.backoff, w.before), false }

// CutShort is Disregard where such waits are common, and polling for them is a waste.
func (w *Waiter) CutShort() {
	if w.Disregard(); w.skip == 0 {
		w.miss()
	}
}

// Parked says that the last wait was parked for d, until the peer ended it.
func (w *Waiter) Parked(d time.Duration) {
	// Waits are also long when the process is very busy, and polling is what starts its
	// SharedPoller. So they do not count then, and otherwise one polls now and then.
	if w.longParks++; parksAreFrequent() || d <= longWait || w.longParks > maxSkip/2 {
		w.longParks = 0
	}
}

// Prompt reports whether the next wait is likely to end so soon that the caller may
// try PollBriefly first. If that fails, the caller goes on to Spin.
func (w *Waiter) Prompt() bool {
	return w.prompt && !Crowded() && cpus.off.Load() == 0 && parks.Load() <= 0
}

// PollBriefly polls word for a microsecond or two, and reports whether it came to differ from seen.
func PollBriefly(word *atomic.Uint64, seen uint64) bool { return pollWord(word, seen, 4*briefPolls) }

// Spin polls ready for as long as that is likely to pay, and reports whether
// it came true. If not, the caller arms its wake-up, looks again and parks.
func (w *Waiter) Spin(ready func() bool) bool { return w.SpinOn(nil, 0, ready) }

// SpinOn is Spin for a waiter whose news usually is that word differs from seen.
// It notices that sooner, and reports it even if ready would not.
func (w *Waiter) SpinOn(word *atomic.Uint64, seen uint64, ready func() bool) bool {
	if w.before, w.prompt = w.backoff, false; w.skip > 0 {
		w.skip--
		return false
	}
	if w.longParks > 0 || mustPark() {
		return false
	}
	polls := briefPolls
	if w.short {
		polls = longPolls
	}
	hit := false
	if word == nil {
		hit = poll(polls, ready)
	} else {
		for ; polls > 0 && !hit; polls -= briefPolls {
			hit = pollWord(word, seen, briefPolls) || ready()
		}
	}
	if hit {
		w.backoff, w.displaced, w.gaveWay = w.backoff/2, false, false
		w.prompt = w.backoff == 0
		w.short = w.short || cpus.throttled.Load() // a throttled waiter never yields, so only this hit can show that waits are short
		return true
	}
	now := time.Now()
	if recountCPUs(now); w.giveWay(now) {
		return false
	}
	took, hit := w.yieldAndPoll(now, ready)
	if w.slowYields.exceeded(took > timeSlice) {
		noteDelay(1)
	}
	paid := hit && took < longWait
	w.short, w.displaced = paid && took < shortWait, paid && took > budget
	if paid {
		w.backoff /= 2
	} else {
		w.miss()
	}
	return hit
}

// giveWay reports whether to park, so that the only processor falls idle.
func (w *Waiter) giveWay(now time.Time) bool {
	again := w.gaveWay
	w.gaveWay = false
	if cpus.procs.Load() > 1 || !networkDue(now) {
		return false
	}
	if again { // these waits are slow, which they cannot learn while they never yield
		w.short = false
		w.miss()
	}
	w.gaveWay = true
	return true
}

func (w *Waiter) miss() {
	w.backoff = min(2*w.backoff+1, maxSkip)
	w.skip = w.backoff / 2
}

func poll(times int, ready func() bool) bool {
	for range times {
		if ready() {
			return true
		}
		pause()
	}
	return false
}

func (w *Waiter) yieldAndPoll(start time.Time, ready func() bool) (took time.Duration, hit bool) {
	if !startYielding() {
		return 0, false
	}
	defer yielders.Add(-1)
	var wasted time.Duration
	for round := 0; ; round++ {
		runtime.Gosched()
		if ready() {
			return time.Since(start), true
		}
		before := took
		took = time.Since(start)
		now, mayPoll := w.osYielder.yield(start.Add(took), w.displaced || wasted > lateAfter)
		if !mayPoll {
			return took, false
		}
		w.osYielder.judge(now, 0)
		took = now.Sub(start)
		wasted += min(took-before, shortWait)
		if poll(briefPolls, ready) {
			return took, true
		}
		stopped := round > 0 && took == 0 // the clock stands still, as under synctest
		if stopped || took > longWait || wasted > budget {
			return took, false
		}
	}
}

// Pause idles for some tens of nanoseconds, n times over.
func Pause(n int) {
	for range n {
		pause()
	}
}

// Idle lets some microseconds pass without touching shared memory, and reports
// true. It does nothing where the peer may need that CPU time.
func Idle(d time.Duration) bool {
	if runtime.NumCPU() == 1 || cpus.throttled.Load() || cpus.off.Load() > 0 {
		return false
	}
	// The count is for a clock that stands still.
	for start, left := time.Now(), d; left > 0 && time.Since(start) < d; left -= 20 * time.Nanosecond {
		Pause(briefPolls)
	}
	return true
}
