package mesh

import (
	"context"
	"sync/atomic"

	"github.com/verbline/verbline/internal/wait"
)

// A sleeper is a place where one call at a time may wait: for a message, for
// room in one queue, or for a barrier.
//
// It arms by storing a number that it has never used in its word, looks once
// more, and parks. A peer publishes, loads the word, and rings unless it has
// already rung for that number. Each side stores before it loads, so one of
// them sees the other. Peers never clear the word: one that stopped between
// clearing and ringing would swallow the wake-ups of all the rest.
type sleeper struct {
	guard  wait.Mutex
	spin   wait.Waiter
	word   *atomic.Uint64
	naps   uint64
	parked atomic.Bool // set before the word, so whoever hears the bell sees it
	poke   chan struct{}
}

func (s *sleeper) init(word *atomic.Uint64) {
	s.guard.Init()
	s.word, s.poke = word, make(chan struct{}, 1)
}

// park waits until ready may be true, or the call must end.
func (m *Mesh) park(ctx context.Context, s *sleeper, ready func() bool) {
	s.naps++
	s.parked.Store(true)
	s.word.Store(s.naps)
	if !ready() {
		select {
		case <-s.poke:
		case <-ctx.Done():
		case <-m.done:
		}
	}
	s.word.Store(0)
	s.parked.Store(false)
}

// rouse rings p's bell if word is armed afresh. The caller has just published
// something, and keeps in rung the number that it last answered.
func (m *Mesh) rouse(p *peer, word *atomic.Uint64, rung *uint64) {
	nap := word.Load()
	if nap == 0 || nap == *rung {
		return
	}
	*rung = nap
	if p == m.self {
		m.wakeAll()
	} else {
		m.bells.ring(p.index)
	}
}

// wakeAll has every parked call look again: a bell does not say what it is for.
func (m *Mesh) wakeAll() {
	for s := range m.sleepers {
		s.wake()
	}
}

func (s *sleeper) wake() {
	if s.parked.Load() {
		select {
		case s.poke <- struct{}{}:
		default:
		}
	}
}

func (m *Mesh) sleepers(yield func(*sleeper) bool) {
	more := yield(&m.barrier.sleeper)
	for i := 0; more && i < len(m.peers); i++ {
		more = yield(&m.peers[i].out.sleeper)
	}
	if more {
		yield(&m.receiver.sleeper)
	}
}
