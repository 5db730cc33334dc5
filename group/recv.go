package group

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/wait"
)

// inbox merges the mesh with what comes from other ranks.
type inbox struct {
	deliveries chan delivery

	lock        wait.Mutex
	remotesNext bool
	ended       int // other ranks whose end Recv has passed
}

// A delivery is a message from outside the mesh, or a rank's end.
type delivery struct {
	from int
	msg  []byte
	end  error
	// back returns msg to its reader, or nil if Recv's caller has kept it.
	back chan<- []byte
}

// Recv waits for a message from any rank, and returns it with the sender's rank. It
// takes from the senders in turn. If ctx ends first, no message is lost.
//
// The message is in buf if that has the capacity, and in a new slice otherwise. To
// receive without allocating, pass the last result again. A call may overwrite all of
// buf's capacity.
//
// If a rank dies, Recv returns its complete messages and then one *[RankError]. Later
// calls go on with the other ranks. A rank that calls Close causes no error. Once all
// the other ranks have gone and their messages are read, Recv returns io.EOF. In a
// group of one, it never does.
func (g *Group) Recv(ctx context.Context, buf []byte) (msg []byte, from int, err error) {
	in := &g.inbox
	if !in.lock.TryLock() && !in.lock.LockUnless(ctx.Done()) {
		return nil, -1, ctx.Err()
	}
	defer in.lock.Unlock()
	for {
		msg, from, err = g.next(ctx, buf)
		if err == nil {
			return msg, from, nil
		}
		end, ok := errors.AsType[*RankError](err)
		if !ok {
			return nil, -1, err
		}
		if end.Rank != g.rank {
			in.ended++
		}
		if !errors.Is(end, mesh.ErrLeft) {
			return nil, end.Rank, err
		}
	}
}

// next returns a message or the end of any rank.
func (g *Group) next(ctx context.Context, buf []byte) ([]byte, int, error) {
	in := &g.inbox
	alone := g.size > 1 && in.ended == g.size-1
	if g.mesh == nil {
		return g.nextWithoutMesh(ctx, buf, alone)
	}
	for {
		waiting := len(in.deliveries) > 0
		if waiting && in.remotesNext {
			if err := g.ended(ctx); err != nil {
				return nil, 0, err
			}
			in.remotesNext = false
			return (<-in.deliveries).open(buf)
		}
		if waiting || alone {
			g.mesh.Interrupt()
		}
		in.remotesNext = true
		switch msg, peer, err := g.mesh.Recv(ctx, buf); {
		case err == nil:
			return msg, g.locals[peer], nil
		case !errors.Is(err, mesh.ErrInterrupted):
			return nil, 0, g.translate(err)
		case alone:
			return nil, 0, io.EOF
		}
	}
}

func (g *Group) nextWithoutMesh(ctx context.Context, buf []byte, alone bool) ([]byte, int, error) {
	if err := g.ended(ctx); err != nil {
		return nil, 0, err
	}
	if alone && len(g.loopback) == 0 {
		return nil, 0, io.EOF
	}
	select {
	case d := <-g.inbox.deliveries:
		return d.open(buf)
	case msg := <-g.loopback:
		return append(buf[:0], msg...), g.rank, nil
	case <-ctx.Done():
		return nil, 0, ctx.Err()
	case <-g.closed:
		return nil, 0, net.ErrClosed
	}
}

func (d delivery) open(buf []byte) ([]byte, int, error) {
	switch {
	case d.end != nil:
		return nil, 0, &RankError{d.from, d.end}
	case len(d.msg) > cap(buf):
		d.back <- nil
		return d.msg, d.from, nil
	}
	buf = append(buf[:0], d.msg...)
	d.back <- d.msg
	return buf, d.from, nil
}

// deliver queues d for Recv, unless the group closes first.
func (g *Group) deliver(d delivery) {
	select {
	case g.inbox.deliveries <- d:
		if g.mesh != nil {
			g.mesh.Interrupt()
		}
	case <-g.closed:
	}
}
