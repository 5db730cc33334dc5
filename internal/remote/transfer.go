package remote

import (
	"context"
	"fmt"
	"net"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// A Range is a part of a remote region and the local bytes that go with it.
type Range = struct {
	Offset int64
	Bytes  []byte
}

// A piece is what is left to move of one Range.
type piece struct {
	verb    link.Verb
	offset  int64 // in the region
	bytes   []byte
	pin     region.Pin // held if bytes lie in a local region
	pass    lease.Pass
	mayWait bool // the caller has no Op in flight, so it may wait for the pipeline
	// announced is the length of the whole Range, if it is to be an Announced write.
	announced int
}

// maxAnnounced bounds an Announced write. It must be one operation, and goes through
// the bounce buffer so that its caller can leave. For more, the copy would cost as
// much as the round trip that it saves.
const maxAnnounced = 16 << 10

// Transfer reads or writes all the ranges, with many in flight. When it
// returns, for whatever reason, nothing touches their bytes any more.
func Transfer[R ~Range](ctx context.Context, part Part, verb link.Verb, ranges []R) error {
	for _, each := range ranges {
		if err := part.check(region.Access{Verb: verb, Offset: Range(each).Offset, Bytes: Range(each).Bytes}); err != nil {
			return err
		}
	}
	b := batch{remote: part.remote, err: part.remote.stopped(ctx)}
	for i := 0; i < len(ranges) && b.err == nil; i++ {
		b.move(ctx, b.prepare(part, verb, Range(ranges[i])))
	}
	return b.wait(ctx)
}

// WriteThen writes one range. As soon as the whole write is ahead of anything
// that the link sends later, it calls next, unless the write has ended by then.
// next must not block.
func WriteThen(ctx context.Context, part Part, r Range, next func()) error {
	if err := part.check(region.Access{Verb: link.Write, Offset: r.Offset, Bytes: r.Bytes}); err != nil {
		return err
	}
	b := batch{remote: part.remote, err: part.remote.stopped(ctx)}
	p := b.prepare(part, link.Write, r)
	if len(r.Bytes) <= maxAnnounced {
		p.announced = len(r.Bytes)
	}
	b.move(ctx, p)
	for b.oldest != nil && !b.newest.ahead.Load() {
		b.waitForOldest(ctx)
	}
	if b.oldest != nil && b.err == nil {
		next()
	}
	return b.wait(ctx)
}

// A batch is the operations that one call has started and not yet seen end.
type batch struct {
	remote         *Remote
	oldest, newest *Op
	err            error // the first
}

func (b *batch) fail(err error) {
	if b.err == nil {
		b.err = b.remote.explain(err)
	}
}

// prepare returns the piece for a checked range. The caller releases its pin.
func (b *batch) prepare(part Part, verb link.Verb, r Range) piece {
	p := piece{verb: verb, offset: part.start + r.Offset, bytes: r.Bytes, pin: b.remote.local.Pin(r.Bytes), pass: part.pass}
	if verb == link.Read && p.pin.ReadOnly() {
		b.fail(fmt.Errorf("cannot read into a region that maps a file for reading: %w", region.ErrReadOnly))
	}
	return p
}

// move starts the operations for one range, and releases its pin.
func (b *batch) move(ctx context.Context, p piece) {
	defer p.pin.Release()
	for len(p.bytes) > 0 && b.err == nil {
		if p.mayWait = b.oldest == nil; b.step(ctx, &p) {
			b.waitForOldest(ctx)
		}
	}
}

// step starts to move the first bytes of p, and takes them off it. It reports
// true if it did nothing because the pipeline is full.
func (b *batch) step(ctx context.Context, p *piece) (full bool) {
	if b.fail(b.remote.stopped(ctx)); b.err != nil {
		return false
	}
	if !p.pass.Enter() {
		b.fail(region.ErrRevoked)
		return false
	}
	n, op, err := b.remote.accessor.start(ctx, *p)
	switch b.fail(err); {
	case op == nil:
		p.pass.Leave()
	case b.oldest == nil:
		op.pass, b.oldest, b.newest = p.pass, op, op
	default:
		op.pass, b.newest.next, b.newest = p.pass, op, op
	}
	p.bytes, p.offset = p.bytes[n:], p.offset+int64(n)
	p.pin.Offset += uint64(n)
	return n == 0 && err == nil
}

// wait ends all the operations, and returns the first error.
func (b *batch) wait(ctx context.Context) error {
	for b.oldest != nil {
		b.waitForOldest(ctx)
	}
	return b.err
}

// waitForOldest ends the oldest operation. If ctx ends first, the operation is
// left to finish by itself, unless the device is using the caller's memory for it.
func (b *batch) waitForOldest(ctx context.Context) {
	op := b.oldest
	b.oldest = op.next
	if op.Bounce == nil && op.waitInPlace(ctx) {
		b.finish(op)
		return
	}
	// An abandoned Op is freed on a goroutine of the path, which must not be the
	// one to unmap a region.
	defer op.pin.Release()
	op.pin = region.Pin{}
	if op.Bounce == nil {
		b.fail(ctx.Err()) // and not the error with which a withdrawn Op ends
	}
	if err := op.await(ctx); err != nil {
		b.fail(err)
	} else {
		b.finish(op)
	}
}

// finish takes the outcome of an Op that has completed, and frees it.
func (b *batch) finish(op *Op) {
	if op.err == nil && op.pass.Void() {
		op.err = net.ErrClosed
	}
	if op.err == nil {
		copy(op.target, op.Bounce)
	}
	b.fail(op.err)
	op.free()
}
