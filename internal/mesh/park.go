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
// more, and parks. A peer publishes, loads the word, and notifies it unless it has
// already done so for that number. Each side stores before it loads, so one of
// them sees the other. Peers never clear the word: one that stopped between
// clearing and notifying would swallow the wake-ups of all the rest.
type sleeper struct {
	lock   wait.Mutex
	spin   wait.Waiter
	word   *atomic.Uint64
	arms   uint64
	parked atomic.Bool // set before the word, so whoever reads the doorbell sees it
	signal wait.Signal
}

func (s *sleeper) init(word *atomic.Uint64) {
	s.lock.Init()
	s.word, s.signal = word, wait.NewSignal()
}

// park waits until ready may be true, or the call must end.
func (m *Mesh) park(ctx context.Context, s *sleeper, ready func() bool) {
	s.arms++
	s.parked.Store(true)
	s.word.Store(s.arms)
	if !ready() {
		select {
		case <-s.signal:
		case <-ctx.Done():
		case <-m.done:
		}
	}
	s.word.Store(0)
	s.parked.Store(false)
}

// wakePeer notifies p if word holds a new number. The caller has just published
// something, and keeps in answered the number that it last answered.
func (m *Mesh) wakePeer(p *peer, word *atomic.Uint64, answered *uint64) {
	armed := word.Load()
	if armed == 0 || armed == *answered {
		return
	}
	*answered = armed
	if p == m.self {
		m.wakeAll()
	} else {
		m.doorbells.notify(p.index)
	}
}

// wakeAll has every parked call look again: a notification does not say what it is for.
func (m *Mesh) wakeAll() {
	for s := range m.sleepers {
		s.wake()
	}
}

func (s *sleeper) wake() {
	if s.parked.Load() {
		s.signal.Notify()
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
