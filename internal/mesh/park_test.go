package mesh

import "testing"

// This file explores every interleaving of a model of the sleeper's handshake:
// one receiver and two senders, each step one access to shared state. The first
// sender may stop for good at any step. Go's atomics are sequentially
// consistent, so interleavings are all that there is.

type variant int

const (
	asBuilt       variant = iota
	noSecondLook          // park without looking again
	oneNumber             // arm with the same number each time
	peersClear            // a sender clears the word, and then notifies
	parkedTooLate         // set parked after the second look
)

const modelMessages = 2

type model struct {
	word, arms         int
	queued             [2]int
	doorbell, signaled bool
	parked             bool
	heard              bool // the doorbell's goroutine has read, and not yet looked at parked
	receiverStep       int
	senders            [2]struct{ step, sent, answered int }
}

func (m model) send(i int, v variant) (model, bool) {
	s := &m.senders[i]
	switch s.step {
	case 0:
		if s.sent == modelMessages {
			return m, false
		}
		s.sent++
		m.queued[i]++
		s.step = 1
	case 1:
		s.step = 0
		if v == peersClear && m.word != 0 {
			m.word, s.step = 0, 2
		} else if m.word != 0 && m.word != s.answered {
			s.answered, s.step = m.word, 2
		}
	case 2:
		m.doorbell, s.step = true, 0
	}
	return m, true
}

func (m model) listen() (model, bool) {
	switch {
	case m.heard:
		m.heard, m.signaled = false, m.signaled || m.parked
	case m.doorbell:
		m.doorbell, m.heard = false, true
	default:
		return m, false
	}
	return m, true
}

func (m model) receive(v variant) (model, bool) {
	step := m.receiverStep
	m.receiverStep++
	switch step {
	case 0, 1: // look at one queue
		if m.queued[step] > 0 {
			m.queued[step]--
			m.receiverStep = 0
		}
	case 2:
		m.parked = v != parkedTooLate
	case 3:
		if m.arms++; v == oneNumber {
			m.arms = 1
		}
		m.word = m.arms
	case 4, 5: // look again
		if v != noSecondLook && m.queued[step-4] > 0 {
			m.receiverStep = 8
		}
	case 6:
		m.parked = true
	case 7:
		if !m.signaled {
			return m, false
		}
		m.signaled = false
	case 8:
		m.word = 0
	case 9:
		m.parked, m.receiverStep = false, 0
	}
	return m, true
}

// strands reports whether the second sender's message can be left unread.
func strands(v variant) bool {
	seen := map[model]bool{{}: true}
	for unvisited := []model{{}}; len(unvisited) > 0; {
		m := unvisited[len(unvisited)-1]
		unvisited = unvisited[:len(unvisited)-1]
		follow := func(next model, possible bool) bool {
			if possible && !seen[next] {
				seen[next] = true
				unvisited = append(unvisited, next)
			}
			return possible
		}
		follow(m.send(0, v)) // owes no progress
		sends, listens, receives := follow(m.send(1, v)), follow(m.listen()), follow(m.receive(v))
		if !sends && !listens && !receives && m.queued[1] > 0 {
			return true
		}
	}
	return false
}

func TestParkHandshake(t *testing.T) {
	if strands(asBuilt) {
		t.Error("a wake-up can be lost")
	}
	for _, v := range []variant{noSecondLook, oneNumber, peersClear, parkedTooLate} {
		if !strands(v) {
			t.Errorf("the check misses the flaw in variant %d", v)
		}
	}
}
