package remote

import (
	"cmp"
	"context"
	"encoding/binary"
	"net"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/wait"
)

// A Submitter has operations carried out, by a device or by the region's owner.
type Submitter interface {
	// Submit never blocks. Unless it fails, op.Complete is called exactly once.
	Submit(op *Op) error
}

// The states of an Op that is in use.
const (
	opInFlight  = iota
	opComplete  // Complete has run, and notifies done
	opAbandoned // the caller has gone, so Complete frees the Op
)

// An Op is one operation in flight. With no verb, it asks to attach a region.
type Op struct {
	link.Operation
	Tag    int          // below Depth, and unique among a pipeline's Ops in flight
	Grant  uint64       // of an emulated access
	Lease  lease.ID     // through which the access goes, or whose region is to be attached; or 0
	Bounce []byte       // the local bytes, unless the device uses the caller's
	Token  region.Token // names the region to attach
	Result *Remote      // the region that was attached

	pipeline *Pipeline
	units    uint64      // its part of the bounce buffer, as a mask
	pin      region.Pin  // keeps the caller's memory mapped
	pass     lease.Pass  // has been entered for this Op
	orphan   Freer       // is freed with an abandoned Op
	ahead    atomic.Bool // of whatever the link sends later
	target   []byte      // where a read's Bounce goes; only the caller touches it
	next     *Op         // in the caller's batch
	waiter   wait.Waiter
	ended    func() bool // made once, since it escapes
	posted   func()      // likewise

	state atomic.Int32 // its swap to opComplete publishes err, Result and Bounce
	done  wait.Signal
	err   error
}

// Complete ends the operation. It never blocks.
func (op *Op) Complete(err error) {
	op.err = err
	if op.state.CompareAndSwap(opInFlight, opComplete) {
		op.done.Notify()
		return
	}
	if op.Result != nil {
		op.Result.Close()
	}
	if op.orphan != nil {
		go func() {
			op.orphan.Free()
			op.free()
		}()
		return
	}
	op.free()
}

// await waits for Complete. If ctx ends or the pipeline is aborted first, it
// returns why, and the Op is no longer the caller's.
func (op *Op) await(ctx context.Context) error {
	if op.wait(ctx.Done(), op.pipeline.aborted) {
		return nil
	}
	if op.state.CompareAndSwap(opInFlight, opAbandoned) {
		return cmp.Or(ctx.Err(), net.ErrClosed)
	}
	<-op.done
	return nil
}

// wait waits for Complete, and returns false if it receives from either
// channel first.
func (op *Op) wait(interrupt, abort <-chan struct{}) bool {
	if f := op.pipeline.fabric; f != nil && !op.ended() && !f.Spin(&op.waiter, op.ended) {
		f.Park()
		defer f.Unpark()
	}
	select {
	case <-op.done:
		return true
	case <-interrupt:
	case <-abort:
	}
	return false
}

// withdrawRetry is how often a cancelled call asks whether its memory is still in use.
const withdrawRetry = 10 * time.Millisecond

// waitInPlace waits for an Op on the caller's own memory, and reports whether it has
// ended. It returns false once ctx has ended and the device has let go of that memory.
func (op *Op) waitInPlace(ctx context.Context) bool {
	for ended := op.wait(ctx.Done(), nil); !ended; {
		if op.pipeline.fabric.Withdraw(&op.Operation) {
			return false
		}
		retry, cancel := context.WithTimeout(context.Background(), withdrawRetry)
		ended = op.wait(retry.Done(), nil)
		cancel()
	}
	return true
}

// run submits the Op and waits for it. It frees the Op only if it fails.
func (op *Op) run(ctx context.Context, via Submitter) error {
	err := via.Submit(op)
	if err == nil {
		if err := op.await(ctx); err != nil {
			return err
		}
		err = op.err
	}
	if err != nil {
		op.free()
	}
	return err
}

// startPiece submits an Op whose local memory has been chosen, or frees it.
func (op *Op) startPiece(p piece, via Submitter) (int, *Op, error) {
	n := int(op.Length)
	op.Verb, op.RemoteOffset, op.pin, op.Lease = p.verb, uint64(p.offset), p.pin.Again(), p.pass.ID
	if err := via.Submit(op); err != nil {
		op.free()
		return 0, nil, err
	}
	return n, op, nil
}

// startBounced is Accessor.start through the bounce buffer.
func (pl *Pipeline) startBounced(ctx context.Context, p piece, via Submitter) (int, *Op, error) {
	op, err := pl.takeBounce(ctx, min(len(p.bytes), MaxBounced), p.mayWait)
	if op == nil {
		return 0, nil, err
	}
	if p.verb == link.Write {
		op.Announced = copy(op.Bounce, p.bytes) == p.announced
	} else {
		op.target = p.bytes[:len(op.Bounce)]
	}
	return op.startPiece(p, via)
}

// atomic is Accessor.atomic. The old value arrives in the bounce buffer, in the given order.
func (pl *Pipeline) atomic(ctx context.Context, a region.Access, pass lease.Pass, via Submitter, order binary.ByteOrder) (uint64, error) {
	op, err := pl.takeBounce(ctx, region.WordSize, true)
	if err != nil {
		return 0, err
	}
	op.Verb, op.RemoteOffset, op.Operand, op.Swap = a.Verb, uint64(a.Offset), a.Operand, a.Swap
	if !pass.Enter() { // once more, since the Op may outlive its caller
		op.free()
		return 0, region.ErrRevoked
	}
	op.pass, op.Lease = pass, pass.ID
	if err := op.run(ctx, via); err != nil {
		return 0, err
	}
	defer op.free()
	return order.Uint64(op.Bounce), nil
}

// A Freer is local memory that can be given back.
type Freer interface{ Free() }

// Push has the device carry out a write from memory that the caller has registered.
// If it fails, it frees that memory, as soon as the device has done with it.
func (pl *Pipeline) Push(ctx context.Context, write link.Operation, memory Freer) error {
	op, err := pl.take(ctx, 1, true)
	if err == nil {
		write.Done, write.Repeatable, op.orphan = op.Done, true, memory
		op.Operation = write
		if err = pl.fabric.Start(&op.Operation); err == nil {
			if err := op.await(ctx); err != nil {
				return err
			}
			err = op.err
		}
		op.free()
	}
	if err != nil {
		memory.Free()
	}
	return err
}

// Attach asks the owner for the region that token names, or else that of a lease.
func (pl *Pipeline) Attach(ctx context.Context, owner Submitter, token region.Token, id lease.ID) (*Remote, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	op, err := pl.take(ctx, 1, true)
	if err != nil {
		return nil, err
	}
	op.Token, op.Lease = token, id
	if err := op.run(ctx, owner); err != nil {
		return nil, err
	}
	defer op.free()
	return op.Result, nil
}
