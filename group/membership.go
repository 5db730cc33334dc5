package group

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/wait"
)

// A membership serves the control connections after Join. Rank 0 counts arrivals at barriers and
// announces departures, whatever its program is doing.
type membership struct {
	group   *Group
	control *controlConns
	loop    sync.WaitGroup

	lock    wait.Mutex // held by Barrier
	entered uint64
	pending bool // the last barrier entered has not completed

	changed wait.Signal // notified after a release or a departure

	mu         sync.Mutex
	released   uint64
	departures []departure
	gone       []bool
	arrivals   []uint64 // at rank 0: barriers that each rank has entered
	arrived    int      // at rank 0: ranks in the current barrier
}

type departure struct {
	RankError
	barriers uint64 // how many can complete without the rank
}

func newMembership(g *Group, control *controlConns) *membership {
	m := &membership{
		group: g, control: control, changed: wait.NewSignal(),
		gone: make([]bool, control.size), arrivals: make([]uint64, control.size),
	}
	m.lock.Init()
	m.loop.Go(func() {
		for {
			select {
			case e := <-control.events:
				m.handle(e)
			case <-g.closed:
				return
			}
		}
	})
	return m
}

func (m *membership) handle(e event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// What rank 0 has not released by the time it goes, it never will.
	own := max(m.released, m.arrivals[e.from])
	switch member := m.control.rank != 0; {
	case e.end != nil:
		m.depart(e.from, e.end, own)
	case e.kind == frameLeft && (!member || e.rank == 0):
		m.depart(e.from, mesh.ErrLeft, own)
	case e.kind == frameLeft:
		m.depart(e.rank, mesh.ErrLeft, e.count)
	case e.kind == frameDied && member:
		m.depart(e.rank, mesh.ErrDied, e.count)
	case e.kind == frameRelease && member:
		m.released = e.count
		m.changed.Notify()
	case e.kind == frameEnter && !member:
		m.arrive(e.from, e.count)
	}
}

// arrive counts a rank into a barrier, at rank 0.
func (m *membership) arrive(rank int, barrier uint64) {
	if barrier != m.released+1 || m.arrivals[rank] == barrier {
		return
	}
	m.arrivals[rank] = barrier
	if m.arrived++; m.arrived == m.control.size {
		m.released, m.arrived = barrier, 0
		m.control.tell(frame{kind: frameRelease, count: barrier})
		m.changed.Notify()
	}
}

func (m *membership) depart(rank int, cause error, barriers uint64) {
	if m.gone[rank] || rank == m.control.rank {
		return
	}
	m.gone[rank] = true
	m.departures = append(m.departures, departure{RankError{rank, cause}, barriers})
	if m.control.rank == 0 {
		news := frame{kind: frameDied, rank: rank, count: barriers}
		if errors.Is(cause, mesh.ErrLeft) {
			news.kind = frameLeft
		}
		m.control.tell(news)
	}
	m.group.remotes.lose(rank, cause)
	if rank == 0 {
		m.group.remotes.probeRanks()
	}
	m.changed.Notify()
}

func (m *membership) barrier(ctx context.Context) error {
	if !m.lock.TryLock() && !m.lock.LockUnless(ctx.Done()) {
		return ctx.Err()
	}
	defer m.lock.Unlock()
	if err := m.group.ended(ctx); err != nil {
		return err
	}
	if !m.pending {
		m.entered, m.pending = m.entered+1, true
		if f := (frame{kind: frameEnter, count: m.entered}); m.control.rank == 0 {
			m.handle(event{frame: f})
		} else {
			m.control.tell(f)
		}
	}
	for {
		if over, err := m.outcome(); over {
			m.pending = err != nil
			return err
		}
		select {
		case <-m.changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-m.group.closed:
			return net.ErrClosed
		}
	}
}

// outcome says how the last barrier entered has ended, if it has. It blames a
// rank that died before one that left, since others leave because of it.
func (m *membership) outcome() (over bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.released >= m.entered {
		return true, nil
	}
	for _, d := range m.departures {
		if d.barriers < m.entered && (err == nil || errors.Is(err, mesh.ErrLeft) && !errors.Is(d.Err, mesh.ErrLeft)) {
			err = &d.RankError
		}
	}
	return err != nil, err
}

// close follows the closing of group.closed.
func (m *membership) close() {
	m.loop.Wait()
	m.control.tell(frame{kind: frameLeft, rank: m.control.rank})
	m.control.close()
}
