package group

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/wait"
)

// A roster runs the star after Join. Rank 0 counts arrivals at barriers and
// announces departures, whatever its program is doing.
type roster struct {
	group *Group
	star  *star
	loop  sync.WaitGroup

	guard   wait.Mutex // held by Barrier
	entered uint64
	pending bool // the last barrier entered has not completed

	changed chan struct{} // holds a token after a release or a departure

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

func newRoster(g *Group, s *star) *roster {
	r := &roster{
		group: g, star: s, changed: make(chan struct{}, 1),
		gone: make([]bool, s.size), arrivals: make([]uint64, s.size),
	}
	r.guard.Init()
	r.loop.Go(func() {
		for {
			select {
			case e := <-s.events:
				r.handle(e)
			case <-g.closed:
				return
			}
		}
	})
	return r
}

func (r *roster) handle(e event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// What rank 0 has not released by the time it goes, it never will.
	own := max(r.released, r.arrivals[e.from])
	switch member := r.star.rank != 0; {
	case e.end != nil:
		r.depart(e.from, e.end, own)
	case e.kind == frameLeft && (!member || e.rank == 0):
		r.depart(e.from, mesh.ErrLeft, own)
	case e.kind == frameLeft:
		r.depart(e.rank, mesh.ErrLeft, e.count)
	case e.kind == frameDied && member:
		r.depart(e.rank, mesh.ErrDied, e.count)
	case e.kind == frameRelease && member:
		r.released = e.count
		r.signal()
	case e.kind == frameEnter && !member:
		r.arrive(e.from, e.count)
	}
}

// arrive counts a rank into a barrier, at rank 0.
func (r *roster) arrive(rank int, barrier uint64) {
	if barrier != r.released+1 || r.arrivals[rank] == barrier {
		return
	}
	r.arrivals[rank] = barrier
	if r.arrived++; r.arrived == r.star.size {
		r.released, r.arrived = barrier, 0
		r.star.tell(frame{kind: frameRelease, count: barrier})
		r.signal()
	}
}

func (r *roster) depart(rank int, cause error, barriers uint64) {
	if r.gone[rank] || rank == r.star.rank {
		return
	}
	r.gone[rank] = true
	r.departures = append(r.departures, departure{RankError{rank, cause}, barriers})
	if r.star.rank == 0 {
		news := frame{kind: frameDied, rank: rank, count: barriers}
		if errors.Is(cause, mesh.ErrLeft) {
			news.kind = frameLeft
		}
		r.star.tell(news)
	}
	r.group.remotes.lose(rank, cause)
	if rank == 0 {
		r.group.remotes.keepWatch()
	}
	r.signal()
}

func (r *roster) signal() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *roster) barrier(ctx context.Context) error {
	if !r.guard.TryLock() && !r.guard.LockUnless(ctx.Done()) {
		return ctx.Err()
	}
	defer r.guard.Unlock()
	if err := r.group.ended(ctx); err != nil {
		return err
	}
	if !r.pending {
		r.entered, r.pending = r.entered+1, true
		if f := (frame{kind: frameEnter, count: r.entered}); r.star.rank == 0 {
			r.handle(event{frame: f})
		} else {
			r.star.tell(f)
		}
	}
	for {
		if over, err := r.outcome(); over {
			r.pending = err != nil
			return err
		}
		select {
		case <-r.changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-r.group.closed:
			return net.ErrClosed
		}
	}
}

// outcome says how the last barrier entered has ended, if it has. It blames a
// rank that died before one that left, since others leave because of it.
func (r *roster) outcome() (over bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.released >= r.entered {
		return true, nil
	}
	for _, d := range r.departures {
		if d.barriers < r.entered && (err == nil || errors.Is(err, mesh.ErrLeft) && !errors.Is(d.Err, mesh.ErrLeft)) {
			err = &d.RankError
		}
	}
	return err != nil, err
}

// close follows the closing of group.closed.
func (r *roster) close() {
	r.loop.Wait()
	r.star.tell(frame{kind: frameLeft, rank: r.star.rank})
	r.star.close()
}
