package mesh

import (
	"context"
	"errors"

	"github.com/verbline/verbline/internal/sys"
)

// barrier is the state of Barrier, under its sleeper's lock.
type barrier struct {
	sleeper
	entered uint64
	pending bool // the last one entered has not completed
	next    int  // peers before this one have entered it too
}

// Barrier waits until every peer has entered as many barriers as this process.
// After a cancelled call the peers still count this process as having entered, and
// the next call resumes the wait.
func (m *Mesh) Barrier(ctx context.Context) error {
	b := &m.barrier
	if err := m.enter(ctx, &b.lock); err != nil {
		return err
	}
	defer b.lock.Unlock()
	fresh := !b.pending
	if fresh {
		b.entered, b.pending, b.next = b.entered+1, true, 0
		sys.RaceRelease()
		m.self.barriers.Store(b.entered)
	}
	for ; ; fresh = false {
		hangUps := m.hangUps.Load()
		err := m.countArrivals()
		if err != nil || b.next == len(m.peers) {
			// The last to enter sees everyone at its first look.
			for i := 0; fresh && i < len(m.peers); i++ {
				p := &m.peers[i]
				m.wakePeer(p, p.barrierArm, &p.barrierAnswered)
			}
			sys.RaceAcquire()
			b.pending = err != nil
			return err
		}
		if hangUps > 0 {
			if err := m.absentee(); err != nil {
				return err
			}
		}
		moved := func() bool {
			return m.peers[b.next].barriers.Load() != b.entered-1 || m.hangUps.Load() != hangUps
		}
		if !b.spin.Spin(moved) {
			m.park(ctx, &b.sleeper, moved)
		}
		if err := m.ended(ctx); err != nil {
			return err
		}
	}
}

// countArrivals moves next past the peers that have entered.
func (m *Mesh) countArrivals() error {
	for b := &m.barrier; b.next < len(m.peers); b.next++ {
		switch p := &m.peers[b.next]; p.barriers.Load() {
		case b.entered, b.entered + 1:
		case b.entered - 1:
			return nil
		default:
			return p.corrupt("a barrier count is out of range")
		}
	}
	return nil
}

// absentee returns the error of a peer that will never enter. It prefers one
// that died, since others leave because of it.
func (m *Mesh) absentee() (err error) {
	for i := m.barrier.next; i < len(m.peers) && !errors.Is(err, ErrDied); i++ {
		if p := &m.peers[i]; p.hungUp.Load() && p.barriers.Load() < m.barrier.entered {
			err = p.departure()
		}
	}
	return err
}
