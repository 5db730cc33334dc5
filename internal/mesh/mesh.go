// Package mesh carries messages among the processes of one host, through one
// segment whose size it plans.
//
// Every word of the segment has one writer, and every ordered pair of processes
// has its own queue. A sender's few large buffers only add speed: when stalled
// receivers hold them all, pieces go through the queue itself. So a process
// that dies or stops, at any instruction, delays only calls that need it.
// docs/wire/group.md has the layout.
package mesh

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// A Mesh is one process's view of the segment. Peers are numbered from 0, and
// include the process itself. Its methods are safe for concurrent use.
type Mesh struct {
	plan        Plan
	inlineLimit int
	segment     *pool.Segment
	self        *peer
	peers       []peer
	doorbells   *doorbells

	eager, fragments lender
	receiver         receiver
	barrier          barrier

	hangUps atomic.Int32 // counted after each peer's hungUp is set

	// A call touches the segment only while it holds a lock and has seen
	// closed unset. Close sets it, and then takes every lock.
	closed    atomic.Bool
	done      chan struct{}
	closeOnce sync.Once
}

type peer struct {
	share
	index  int
	hungUp atomic.Bool // its process has closed or died, and writes no more
	out    outbound
	in     inbound

	barrierAnswered uint64 // under the barrier's lock
}

// A PeerError says that a peer is out of reach for good. Err is ErrLeft,
// ErrDied, or a match for syscall.EPROTO.
type PeerError struct {
	Peer int
	Err  error
}

func (e *PeerError) Error() string { return fmt.Sprintf("peer %d: %v", e.Peer, e.Err) }
func (e *PeerError) Unwrap() error { return e.Err }

// The ways in which a peer goes. They match the errnos that TCP would give.
var (
	ErrLeft error = departure{"has left the group", syscall.EPIPE}
	ErrDied error = departure{"ended without leaving the group", syscall.ECONNRESET}
)

type departure struct {
	text  string
	errno syscall.Errno
}

func (d departure) Error() string { return d.text }
func (d departure) Unwrap() error { return d.errno }

// newMesh takes over the segment and the doorbells, unless it fails.
func newMesh(plan Plan, self int, segment *pool.Segment, doorbells *doorbells) (*Mesh, error) {
	shares, err := plan.carve(segment)
	if err != nil {
		return nil, err
	}
	m := &Mesh{
		plan: plan, inlineLimit: plan.inlineLimit(), segment: segment, doorbells: doorbells,
		peers: make([]peer, plan.Procs), done: make(chan struct{}),
	}
	m.self = &m.peers[self]
	for i := range m.peers {
		p := &m.peers[i]
		p.share, p.index = shares[i], i
		p.out.queue, p.in.queue = plan.queue(shares[self], i), plan.queue(shares[i], self)
		p.out.init(p.out.sendArm)
	}
	m.receiver.init(m.self.recvArm)
	m.barrier.init(m.self.barrierArm)
	eager, fragments := plan.buffers()
	m.eager.loans = make([]loan, eager)
	m.fragments.first, m.fragments.loans = eager, make([]loan, fragments)
	doorbells.listen(m.wakeAll, func(i int) {
		m.peers[i].hungUp.Store(true)
		m.hangUps.Add(1)
	})
	return m, nil
}

// Size returns the bytes that the segment maps.
func (m *Mesh) Size() int64 { return m.plan.Total() }

// gone reports whether p has finished with the segment.
func (p *peer) gone() bool { return p.hungUp.Load() || p.left.Load() != 0 }

// departure is the error for a peer that is gone.
func (p *peer) departure() *PeerError {
	if p.left.Load() != 0 {
		return &PeerError{p.index, ErrLeft}
	}
	return &PeerError{p.index, ErrDied}
}

func (p *peer) corrupt(what string) *PeerError {
	return &PeerError{p.index, fmt.Errorf("the shared segment is corrupt (%s): %w", what, syscall.EPROTO)}
}

// enter takes a lock. The caller unlocks it unless there is an error.
func (m *Mesh) enter(ctx context.Context, lock *wait.Mutex) error {
	if !lock.TryLock() && !lock.LockUnless(ctx.Done()) {
		return ctx.Err()
	}
	err := m.ended(ctx)
	if err != nil {
		lock.Unlock()
	}
	return err
}

// ended says why a call must not go on.
func (m *Mesh) ended(ctx context.Context) error {
	if m.closed.Load() {
		return net.ErrClosed
	}
	return ctx.Err()
}

// Close ends all calls and leaves. Peers can still receive what was sent.
func (m *Mesh) Close() { m.close(true) }

func (m *Mesh) close(onPurpose bool) {
	m.closeOnce.Do(func() {
		m.closed.Store(true)
		close(m.done)
		for s := range m.sleepers {
			s.lock.Lock()
			defer s.lock.Unlock()
		}
		if onPurpose {
			sys.RaceRelease()
			m.self.left.Store(1)
		}
		m.doorbells.close()
		_ = m.segment.Close()
	})
}
