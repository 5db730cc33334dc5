//go:build linux

package shm

import (
	"slices"
	"sync"
)

// turns keeps a listener's links in order until the program accepts them. Each link is
// admitted on a goroutine of its own, and takes its turn before its dialer is answered.
// So, as on TCP, a dial that begins after another has returned is accepted after it.
type turns struct {
	mu      sync.Mutex
	waiting []turn
}

// A turn is one link's place in that order. The channel is closed once every earlier turn has ended.
type turn chan struct{}

func (q *turns) take() turn {
	q.mu.Lock()
	defer q.mu.Unlock()
	t := make(turn)
	if q.waiting = append(q.waiting, t); len(q.waiting) == 1 {
		close(t)
	}
	return t
}

// end gives up a turn, whether or not it has come.
func (q *turns) end(t turn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.waiting, t)
	if q.waiting = slices.Delete(q.waiting, i, i+1); i == 0 && len(q.waiting) > 0 {
		close(q.waiting[0])
	}
}
