package remote

import (
	"context"
	"errors"
	"math/bits"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/wait"
)

const (
	// Depth is the most operations that a channel has in flight.
	Depth = 64
	// MaxBounced is the most bytes that one operation moves through the bounce buffer.
	MaxBounced = 64 << 10

	// The bounce buffer has Depth units. An operation takes a run of them, and the Op of the first.
	unitSize = 4 << 10
	allUnits = 1<<Depth - 1
)

// A Pipeline bounds a channel's operations in flight, and owns the bounce buffer
// that they go through. An operation whose caller has gone keeps its part of that
// buffer until it ends, and never touches the caller's memory.
type Pipeline struct {
	fabric link.Fabric // nil unless a device carries the operations
	first  wait.Mutex  // held by the first caller in line, which waits on freed
	freed  wait.Signal

	aborted     chan struct{} // closed with closed set
	background  background
	attachments atomic.Uint64 // how many Device has made

	mu      sync.Mutex
	idle    uint64 // units, as a mask
	waiting int
	closed  bool
	drained sync.Cond
	ops     [Depth]*Op

	// The bounce buffer comes with the first operation that needs it.
	bounceMu     sync.Mutex
	bounce       atomic.Pointer[[Depth * unitSize]byte] // stored after the fields below
	segment      *pool.Segment
	registration link.Registration
}

// NewPipeline returns an empty pipeline. fabric is nil unless a device is to
// carry its operations.
func NewPipeline(fabric link.Fabric) *Pipeline {
	pl := &Pipeline{fabric: fabric, idle: allUnits, freed: wait.NewSignal(), aborted: make(chan struct{})}
	pl.drained.L = &pl.mu
	pl.first.Init()
	pl.background.added = wait.NewSignal()
	return pl
}

// take returns an Op with up to units units. Without mayWait, it returns nil
// rather than wait or pass those who do.
func (pl *Pipeline) take(ctx context.Context, units int, mayWait bool) (op *Op, _ error) {
	pl.mu.Lock()
	if pl.waiting == 0 {
		op = pl.carve(units)
	}
	if op != nil || !mayWait {
		pl.mu.Unlock()
		return op, nil
	}
	pl.waiting++
	pl.mu.Unlock()
	defer func() {
		pl.mu.Lock()
		defer pl.mu.Unlock()
		pl.waiting--
	}()
	if !pl.first.LockUnless(ctx.Done()) {
		return nil, ctx.Err()
	}
	defer pl.first.Unlock()
	for {
		pl.mu.Lock()
		op, closed := pl.carve(units), pl.closed
		pl.mu.Unlock()
		switch {
		case op != nil:
			return op, nil
		case closed:
			return nil, net.ErrClosed
		}
		if err := pl.freed.Wait(ctx); err != nil {
			return nil, err
		}
	}
}

// carve takes the first run of idle units, up to the number wanted.
func (pl *Pipeline) carve(units int) *Op {
	if pl.idle == 0 || pl.closed {
		return nil
	}
	first := bits.TrailingZeros64(pl.idle)
	units = min(units, bits.TrailingZeros64(^(pl.idle >> first)))
	op := pl.ops[first]
	if op == nil {
		op = &Op{pipeline: pl, Tag: first, done: wait.NewSignal()}
		op.Done, op.ended = op.Complete, func() bool { return op.state.Load() != opInFlight }
		op.posted = func() { op.ahead.Store(true) }
		pl.ops[first] = op
	}
	op.units = (1<<units - 1) << first
	pl.idle &^= op.units
	op.Operation = link.Operation{Done: op.Done, Posted: op.posted}
	op.ahead.Store(false)
	op.state.Store(opInFlight)
	return op
}

func (op *Op) free() {
	op.pin.Release()
	op.pass.Leave()
	op.pass, op.Lease, op.orphan = lease.Pass{}, 0, nil
	op.pin, op.Bounce, op.target, op.next, op.err, op.Result = region.Pin{}, nil, nil, nil, nil, nil
	pl := op.pipeline
	pl.mu.Lock()
	defer pl.mu.Unlock()
	pl.idle |= op.units
	if pl.closed && pl.idle == allUnits {
		pl.drained.Broadcast()
	}
	if pl.waiting > 0 {
		pl.freed.Notify()
	}
}

// takeBounce is take for an Op with up to n bytes of the bounce buffer.
func (pl *Pipeline) takeBounce(ctx context.Context, n int, mayWait bool) (*Op, error) {
	op, err := pl.take(ctx, (n+unitSize-1)/unitSize, mayWait)
	if op == nil {
		return nil, err
	}
	if pl.bounce.Load() == nil {
		if err := pl.allocate(); err != nil {
			op.free()
			return nil, err
		}
	}
	n = min(n, bits.OnesCount64(op.units)*unitSize)
	op.Bounce = pl.bounce.Load()[op.Tag*unitSize:][:n]
	op.Local, op.LocalOffset, op.Length = pl.registration, uint64(op.Tag*unitSize), uint32(n)
	return op, nil
}

func (pl *Pipeline) allocate() error {
	pl.bounceMu.Lock()
	defer pl.bounceMu.Unlock()
	if pl.bounce.Load() != nil {
		return nil
	}
	segment, err := pool.Private(Depth * unitSize)
	if err != nil {
		return err
	}
	if pl.fabric != nil {
		if pl.registration, err = pl.fabric.Domain().Register(segment.Bytes(), link.Sink); err != nil {
			return errors.Join(err, segment.Close())
		}
	}
	pl.segment = segment
	pl.bounce.Store((*[Depth * unitSize]byte)(segment.Bytes()))
	return nil
}

// Abort refuses new operations. Callers stop waiting for those in flight, unless
// the device is using their own memory.
func (pl *Pipeline) Abort() {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	if !pl.closed {
		pl.closed = true
		close(pl.aborted)
		pl.freed.Notify()
	}
}

func (pl *Pipeline) isAborted() bool {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	return pl.closed
}

// Close waits for the operations in flight, which the closed connection has
// ended or soon will, and frees the bounce buffer.
func (pl *Pipeline) Close() {
	pl.Abort()
	pl.mu.Lock()
	for pl.idle != allUnits {
		pl.drained.Wait()
	}
	pl.mu.Unlock()
	if pl.bounce.Load() == nil {
		return
	}
	// Memory that a device may still hold must not go back to the system.
	if pl.registration == nil || pl.registration.Close() == nil {
		_ = pl.segment.Close()
	}
}
