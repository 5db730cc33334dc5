// Package group connects the processes of a parallel job, so that they can send each
// other messages and wait at barriers. Each of the N processes has a number from 0 to
// N-1, its rank, and is also called a rank.
//
// A launcher, such as mpiexec, srun or torchrun, starts the processes, and each calls
// [Join]. The ranks on one host share one segment of memory, whose size is fixed when
// they join. Ranks on different hosts connect at their first message, over RDMA or
// TCP. Messages arrive whole, and in order between any two ranks.
//
// The ranks must trust each other, because a rank can read what the others on its host
// send. A rank that dies or stops delays only the calls that need that rank.
package group

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/pmi"
	"github.com/verbline/verbline/quota"
)

// MaxMessageSize is the size of the largest message: 1 GiB.
const MaxMessageSize = mesh.MaxMessage

// A Group is one rank's membership of a group. Its methods are safe for concurrent
// use. A call returns the context's error if its context ends, and [net.ErrClosed] if
// Close interrupts it.
type Group struct {
	rank, size int

	mesh     *mesh.Mesh // nil where this rank shares no memory
	charge   *quota.Charge
	locals   []int       // the rank of each of the mesh's peers
	peers    []int       // each rank's number in the mesh, or -1
	loopback chan []byte // messages to this rank itself, without a mesh

	// These two are nil if the mesh holds the whole group.
	remotes    *remotes
	membership *membership

	inbox    inbox
	launcher *pmi.Client // or nil

	closed    chan struct{}
	closeOnce sync.Once
}

// Rank returns this process's number, from 0 to Size()-1.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks that joined.
func (g *Group) Size() int { return g.size }

// SharedBytes returns the size of the segment that this rank shares with the
// others on its host, as "verbline plan" prints it, or 0 if there is none.
func (g *Group) SharedBytes() int64 {
	if g.mesh == nil {
		return 0
	}
	return g.mesh.Size()
}

// Path returns the path that this rank's messages to another rank take. If the two do
// not share a segment, ok is false until the first Send has connected.
func (g *Group) Path(rank int) (path verbline.Path, ok bool) {
	switch {
	case rank < 0 || rank >= g.size:
	case g.peers[rank] >= 0:
		return verbline.PathSHM, true
	case rank != g.rank:
		return g.remotes.path(rank)
	}
	return path, false
}

// Send sends msg to a rank, which may be this one. It returns once the message
// is on its way, and keeps no reference to msg. After an error the rank never
// receives any of it.
//
// Queues are bounded, so Send waits while the receiver is behind. Ranks that
// send each other more than a few small messages at once must call Recv on
// another goroutine.
//
// The error is a [*RankError] if the rank has left, died or cannot be reached.
func (g *Group) Send(ctx context.Context, to int, msg []byte) error {
	switch {
	case to < 0 || to >= g.size:
		return fmt.Errorf("group: cannot send to rank %d: ranks are 0 to %d", to, g.size-1)
	case len(msg) > MaxMessageSize:
		return fmt.Errorf("group: cannot send %d bytes, which is over 1 GiB: %w", len(msg), verbline.ErrMessageTooLarge)
	case g.peers[to] >= 0:
		return g.translate(g.mesh.Send(ctx, g.peers[to], msg))
	}
	if err := g.ended(ctx); err != nil {
		return err
	}
	if to != g.rank {
		return g.remotes.send(ctx, to, msg)
	}
	select {
	case g.loopback <- bytes.Clone(msg):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-g.closed:
		return net.ErrClosed
	}
}

// Barrier waits until every rank has called it as often as this one. It does
// not wait for messages, and unread ones do not hold it up.
//
// If ctx ends while Barrier waits, the other ranks still count this rank as
// having entered, so they may pass. The next call waits for that same barrier.
//
// The error is a [*RankError] if a rank has left or died without arriving. No
// later barrier can succeed.
func (g *Group) Barrier(ctx context.Context) error {
	if g.membership == nil {
		if g.mesh == nil {
			return g.ended(ctx)
		}
		return g.translate(g.mesh.Barrier(ctx))
	}
	return g.membership.barrier(ctx)
}

// finalizeTimeout bounds the wait for a launcher that has stopped answering.
const finalizeTimeout = 10 * time.Second

// Close leaves the group, interrupts calls in progress and drops unread messages. Call
// it before the process exits, or the other ranks and the launcher take the process to
// have died. Later calls return [net.ErrClosed].
//
// Messages that were sent to ranks on this host stay in shared memory, and can still
// be received. Close waits for other messages to be delivered, within the bounds of
// [verbline.Config.Linger].
func (g *Group) Close() error {
	err := net.ErrClosed
	g.closeOnce.Do(func() {
		err = g.release()
		if g.launcher != nil {
			ctx, cancel := context.WithTimeout(context.Background(), finalizeTimeout)
			defer cancel()
			err = errors.Join(err, g.launcher.Finalize(ctx))
		}
	})
	return err
}

// release frees whatever Join has set up so far.
func (g *Group) release() (err error) {
	close(g.closed)
	if g.mesh != nil {
		g.mesh.Close()
	}
	g.charge.Release()
	if g.membership != nil {
		g.membership.close()
	}
	if g.remotes != nil {
		err = g.remotes.close()
	}
	return err
}

// ended says why a call must not go on.
func (g *Group) ended(ctx context.Context) error {
	select {
	case <-g.closed:
		return net.ErrClosed
	default:
		return ctx.Err()
	}
}

// translate turns the mesh's peer numbers into ranks.
func (g *Group) translate(err error) error {
	if err == nil {
		return nil
	}
	if e, ok := errors.AsType[*mesh.PeerError](err); ok {
		return &RankError{g.locals[e.Peer], e.Err}
	}
	return err
}
