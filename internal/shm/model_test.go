//go:build !race

package shm

import "testing"

// A model of doorbell.go, searched over every interleaving. Two sleepers park on
// one edge-triggered socket, two peers publish and notify, and a third party
// wakes the first sleeper. Go's atomics are sequentially consistent, so each
// step here is one atomic operation, system call or critical section there.

// A flaw takes one precaution out of the model.
type flaw uint8

const (
	noFlaw flaw = iota
	noSecondLook
	armBeforeForgetting
	noPassingOn
	noHandOver
	notifyBeforePublishing
)

type sleeperStep uint8

const (
	stepOutside sleeperStep = iota // not in a call
	stepJoin
	stepEarlyArm
	stepForget // RawConn.Read forgets earlier edges
	stepDrain
	stepPassOn
	stepArm
	stepSecondLook
	stepSleep
	stepDisarm
	stepLeave
)

type peerStep uint8

const (
	peerIdle peerStep = iota
	peerClear
	peerSend
	peerPublishLate
)

type world struct {
	sleeper   [2]sleeperStep
	peer      [2]peerStep
	published [2]uint8
	taken     [2]uint8
	armed     [2]bool
	leader    int8 // -1 for none

	following, signaled, edge bool

	waker              uint8 // 0 before, 1 amid and 2 after its one wake
	woken, interrupted bool
}

func (w world) ready(d int) bool { return w.published[d] > w.taken[d] || d == 0 && w.woken }
func (w world) leads(d int) bool { return int(w.leader) == d }

func (w world) asleep(d int) bool {
	if w.leads(d) {
		return w.sleeper[d] == stepSleep && !w.edge && !w.interrupted
	}
	return w.sleeper[d] == stepSleep && !w.signaled
}

// lost reports whether a sleeper has something to do and nobody is on the way to wake it.
func (w world) lost() bool {
	for d := range 2 {
		if w.peer[d] != peerIdle || w.waker == 1 || w.sleeper[d] != stepOutside && !w.asleep(d) {
			return false
		}
	}
	return w.asleep(0) && w.ready(0) || w.asleep(1) && w.ready(1)
}

func (w world) sleeperMoves(d int, f flaw, visit func(world)) {
	step := &w.sleeper[d]
	switch *step {
	case stepOutside:
		if !w.ready(d) {
			*step = stepJoin
		}
		w.taken[d], w.woken = w.published[d], w.woken && d != 0
	case stepJoin:
		if w.leader >= 0 {
			w.following, *step = true, stepArm
		} else if w.leader, *step = int8(d), stepForget; f == armBeforeForgetting {
			*step = stepEarlyArm
		}
	case stepEarlyArm:
		w.armed[d], *step = true, stepForget
	case stepForget:
		w.edge, *step = false, stepDrain
	case stepDrain:
		*step = stepPassOn
		visit(w)
		w.edge = false // reading the byte takes its edge back
	case stepPassOn:
		w.signaled = w.signaled || w.following && f != noPassingOn
		*step = stepArm
	case stepArm:
		w.armed[d] = w.armed[d] || f != armBeforeForgetting || !w.leads(d)
		*step = stepSecondLook
	case stepSecondLook:
		if *step = stepSleep; w.ready(d) && f != noSecondLook {
			*step = stepDisarm
		}
	case stepSleep:
		switch {
		case w.asleep(d):
		case !w.leads(d):
			w.signaled, *step = false, stepDisarm
		case w.interrupted || w.ready(d) && f == noSecondLook:
			*step = stepDisarm
		default:
			w.edge, *step = false, stepDrain
		}
	case stepDisarm:
		w.armed[d], *step = false, stepLeave
	case stepLeave:
		if *step = stepOutside; w.leads(d) {
			w.leader, w.interrupted = -1, false
			w.signaled = w.signaled || w.following && f != noHandOver
		} else {
			w.following = false
		}
	}
	visit(w)
}

func (w world) peerMoves(d int, f flaw, visit func(world)) {
	switch step := &w.peer[d]; *step {
	case peerIdle:
		if w.published[d] == 2 {
			return
		}
		if *step = peerClear; f != notifyBeforePublishing {
			w.published[d]++
		}
	case peerClear:
		switch {
		case w.armed[d]:
			w.armed[d], *step = false, peerSend
		case f == notifyBeforePublishing:
			*step = peerPublishLate
		default:
			*step = peerIdle
		}
	case peerSend:
		w.edge, *step = true, peerIdle
	case peerPublishLate:
		w.published[d]++
		*step = peerIdle
	}
	visit(w)
}

func (w world) wakerMoves(visit func(world)) {
	switch {
	case w.waker == 2:
		return
	case w.waker == 0:
		w.woken = true
	case w.leads(0):
		w.interrupted = true
	default:
		w.signaled = w.signaled || w.following
	}
	w.waker++
	visit(w)
}

// search returns the number of states that it saw, and one with a lost wake-up.
func search(f flaw) (int, *world) {
	queue := []world{{leader: -1}}
	seen := map[world]bool{queue[0]: true}
	visit := func(w world) {
		if !seen[w] {
			seen[w] = true
			queue = append(queue, w)
		}
	}
	for i := 0; i < len(queue); i++ {
		w := queue[i]
		if w.lost() {
			return len(seen), &w
		}
		for d := range 2 {
			w.sleeperMoves(d, f, visit)
			w.peerMoves(d, f, visit)
		}
		w.wakerMoves(visit)
	}
	return len(seen), nil
}

func TestNoInterleavingLosesAWakeUp(t *testing.T) {
	states, lost := search(noFlaw)
	if lost != nil {
		t.Fatalf("lost in %+v", *lost)
	}
	t.Logf("%d states", states)
	for f, name := range map[flaw]string{
		noSecondLook:           "the second look",
		armBeforeForgetting:    "arming after old edges are forgotten",
		noPassingOn:            "the leader's notification of the follower",
		noHandOver:             "handing the lead over",
		notifyBeforePublishing: "publishing before notifying",
	} {
		if _, lost := search(f); lost == nil {
			t.Errorf("the search finds nothing wrong without %s", name)
		}
	}
}
