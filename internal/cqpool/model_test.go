package cqpool

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// This file models arming.go, one shared access to a step, and visits every
// state that a device, the poller, the rearm timer and two readers can reach.

// A step is a place in the code.
type step uint8

const (
	idle step = iota // the poller in Watch, or the timer not running
	lock
	clearArmed
	checkArmed
	firstLook
	serveSpin
	serveSleep
	arm
	setArmed
	secondLook
	unlock

	// Only readers take these.
	begin
	tryLock
	spinPoll
	spinCheck
	endSpin
	park
	recheckArmed
	recheckSpin
	recheckSleep
	parked
	finished
)

var stepNames = [...]string{
	idle: "wake", lock: "lock", clearArmed: "clear armed", checkArmed: "check armed under the lock",
	firstLook: "drain", serveSpin: "serve: read spinners", serveSleep: "serve: read parked", arm: "arm",
	setArmed: "set armed", secondLook: "drain again", unlock: "unlock", begin: "begin to wait",
	tryLock: "try the lock", spinPoll: "poll", spinCheck: "check ready", endSpin: "leave Spin",
	park: "enter Park", recheckArmed: "armIfUnpolled: read armed", recheckSpin: "armIfUnpolled: read spinners", recheckSleep: "armIfUnpolled: read parked",
	parked: "parked", finished: "finished",
}

const (
	readers = 2
	poller  = readers
	timer   = readers + 1
)

var threadNames = [...]string{"reader 0", "reader 1", "poller", "timer"}

type thread struct {
	at, resume step // resume follows armIfUnpolled or unlock
}

type world struct {
	threads [readers + 2]thread
	// Each reader's completions, as they move along.
	unsent, queued, delivered [readers]int8
	wanted                    [readers]int8

	deviceArmed bool
	events      int8

	locked, armed, spun, rearm bool
	spinners, parked           int8
}

// A flaw is a part of the protocol to leave out.
type flaw string

const (
	flawless         flaw = ""
	noSecondLook     flaw = "no second look"
	noCoverInPark    flaw = "Park does not arm"
	noCoverAfterSpin flaw = "the last spinner does not arm"
	noRearmTimer     flaw = "an unarmed queue has no timer"
)

func (w *world) drain() {
	for r := range readers {
		w.delivered[r] += w.queued[r]
		w.queued[r] = 0
	}
}

// moves returns the worlds that one step of thread id can lead to.
func (w world) moves(id int, f flaw) []world {
	t := &w.threads[id]
	to := func(at step) []world {
		if t.at = at; at == t.resume {
			t.resume = idle // so that equal worlds compare equal
		}
		return []world{w}
	}
	either := func(cond bool, yes, no step) []world {
		if cond {
			return to(yes)
		}
		return to(no)
	}
	switch t.at {
	case idle:
		if id == poller && w.events > 0 {
			w.events--
			return to(lock)
		}
		if id == timer && w.rearm {
			w.rearm = false
			return to(lock)
		}
	case lock:
		if !w.locked {
			w.locked = true
			return either(id == poller, clearArmed, checkArmed)
		}
	case clearArmed:
		w.armed = false
		return to(firstLook)
	case checkArmed:
		if w.armed {
			return to(unlock)
		}
		w.rearm = w.rearm && id == timer
		return either(id == timer, firstLook, arm)
	case firstLook:
		w.drain()
		used := w.spun
		w.spun = false
		return either(used, serveSpin, arm)
	case serveSpin, serveSleep:
		if t.at == serveSpin && w.spinners == 0 {
			return to(serveSleep)
		}
		if t.at == serveSleep && w.parked > 0 {
			return to(arm)
		}
		w.rearm = f != noRearmTimer
		return to(unlock)
	case arm:
		w.deviceArmed = true
		return to(setArmed)
	case setArmed:
		w.armed = true
		return either(f == noSecondLook, unlock, secondLook)
	case secondLook:
		w.drain()
		return to(unlock)
	case unlock:
		w.locked = false
		return to(t.resume)

	case begin:
		if w.wanted[id] == 0 {
			return to(finished)
		}
		skipped := to(park)
		w.spinners++
		return append(skipped, to(tryLock)...)
	case tryLock:
		if w.locked {
			return to(spinCheck)
		}
		w.locked = true
		return to(spinPoll)
	case spinPoll:
		w.spun = true
		w.drain()
		t.resume = spinCheck
		return to(unlock)
	case spinCheck:
		if w.delivered[id] > 0 {
			w.delivered[id]--
			w.wanted[id]--
			t.resume = begin
			return to(endSpin)
		}
		again := to(tryLock)
		t.resume = park
		return append(again, to(endSpin)...)
	case endSpin:
		w.spinners--
		return either(f == noCoverAfterSpin, t.resume, recheckArmed)
	case park:
		w.parked++
		t.resume = parked
		return either(f == noCoverInPark, parked, recheckArmed)
	case recheckArmed:
		return either(w.armed, t.resume, recheckSpin)
	case recheckSpin:
		return either(w.spinners > 0, t.resume, recheckSleep)
	case recheckSleep:
		return either(w.parked == 0, t.resume, lock)
	case parked:
		if w.delivered[id] > 0 {
			w.delivered[id]--
			w.wanted[id]--
			w.parked--
			return to(begin)
		}
	}
	return nil
}

// complete is the device adding an entry for reader r.
func (w world) complete(r int) world {
	w.unsent[r]--
	w.queued[r]++
	if w.deviceArmed {
		w.deviceArmed = false
		w.events++
	}
	return w
}

// verdict says what is wrong with a world in which neither the poller nor a
// reader can move. No later completion may be needed to put it right, and no
// parked reader may depend on the timer.
func (w world) verdict() string {
	if w.threads[timer].at != idle {
		return ""
	}
	for r := range readers {
		switch {
		case w.queued[r] == 0:
		case w.threads[r].at == parked:
			return "lost wake-up"
		case !w.rearm:
			return "stranded completion"
		}
	}
	if w.locked {
		return "deadlock"
	}
	return ""
}

// search returns the number of states, or the first fault and a shortest way to it.
func search(f flaw) (states int, fault string, trace []string) {
	// Reader 1 leaves with a completion still to come, as a keepalive would.
	start := world{
		threads:     [...]thread{{at: begin}, {at: begin}, {idle, idle}, {idle, idle}},
		unsent:      [readers]int8{2, 2},
		wanted:      [readers]int8{2, 1},
		deviceArmed: true,
		armed:       true,
	}
	type node struct {
		world
		parent, mover int
	}
	nodes := []node{{world: start}}
	seen := map[world]bool{start: true}
	for i := 0; i < len(nodes); i++ {
		w := nodes[i].world
		visit := func(next world, mover int) {
			if !seen[next] {
				seen[next] = true
				nodes = append(nodes, node{next, i, mover})
			}
		}
		quiet := true
		for id := range w.threads {
			for _, next := range w.moves(id, f) {
				quiet = quiet && id == timer
				visit(next, id)
			}
		}
		for r := range readers {
			if w.unsent[r] > 0 {
				visit(w.complete(r), -1)
			}
		}
		if fault = w.verdict(); !quiet || fault == "" {
			continue
		}
		for n := nodes[i]; n.world != start; n = nodes[n.parent] {
			line := "device: complete"
			if n.mover >= 0 {
				line = fmt.Sprintf("%s: %s", threadNames[n.mover], stepNames[nodes[n.parent].threads[n.mover].at])
			}
			trace = append(trace, line)
		}
		slices.Reverse(trace)
		return len(nodes), fault, trace
	}
	return len(nodes), "", nil
}

func TestNoInterleavingLosesAWakeUp(t *testing.T) {
	states, fault, trace := search(flawless)
	if fault != "" {
		t.Fatalf("%s after:\n%s", fault, strings.Join(trace, "\n"))
	}
	t.Logf("%d states", states)
}

func TestEveryPartOfTheHandshakeIsNeeded(t *testing.T) {
	for f, want := range map[flaw]string{
		noSecondLook:     "lost wake-up",
		noCoverInPark:    "lost wake-up",
		noCoverAfterSpin: "lost wake-up",
		noRearmTimer:     "stranded completion",
	} {
		t.Run(string(f), func(t *testing.T) {
			_, fault, trace := search(f)
			if fault != want {
				t.Errorf("the search found %q, want %q", fault, want)
			}
			t.Log(strings.Join(trace, "\n"))
		})
	}
}
