package remote

import (
	"context"
	"fmt"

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
	offset  int64
	bytes   []byte
	pin     region.Pin // held if bytes lie in a local region
	mayWait bool       // the caller has no Op in flight, so it may wait for the pipeline
}

// Transfer reads or writes all the ranges, with many in flight. When it
// returns, for whatever reason, nothing touches their bytes any more.
func Transfer[R ~Range](ctx context.Context, r *Remote, verb link.Verb, ranges []R) error {
	for _, each := range ranges {
		a := region.Access{Verb: verb, Offset: Range(each).Offset, Bytes: Range(each).Bytes}
		if err := a.Check(r.Size, r.Rights); err != nil {
			return err
		}
	}
	b := batch{remote: r, err: r.stopped(ctx)}
	for i := 0; i < len(ranges) && b.err == nil; i++ {
		b.move(ctx, verb, Range(ranges[i]))
	}
	for b.oldest != nil {
		b.waitForOldest(ctx)
	}
	return b.err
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

// move starts the operations for one range.
func (b *batch) move(ctx context.Context, verb link.Verb, part Range) {
	r := b.remote
	p := piece{verb: verb, offset: part.Offset, bytes: part.Bytes, pin: r.local.Pin(part.Bytes)}
	defer p.pin.Release()
	if verb == link.Read && p.pin.ReadOnly() {
		b.fail(fmt.Errorf("cannot read into a region that maps a file for reading: %w", region.ErrReadOnly))
	}
	for len(p.bytes) > 0 {
		if b.fail(r.stopped(ctx)); b.err != nil {
			return
		}
		p.mayWait = b.oldest == nil
		n, op, err := r.accessor.start(ctx, p)
		switch b.fail(err); {
		case op != nil && b.oldest == nil:
			b.oldest, b.newest = op, op
		case op != nil:
			b.newest.next, b.newest = op, op
		case n == 0 && err == nil:
			b.waitForOldest(ctx) // which makes room in the pipeline
		}
		p.bytes, p.offset = p.bytes[n:], p.offset+int64(n)
		p.pin.Offset += uint64(n)
	}
}

// waitForOldest ends the oldest operation. If ctx ends first, an operation on
// the bounce buffer is left to finish there; one on the caller's memory cannot be.
func (b *batch) waitForOldest(ctx context.Context) {
	op := b.oldest
	b.oldest = op.next
	var cancel <-chan struct{}
	if op.Bounce != nil {
		cancel = ctx.Done()
		// An abandoned Op is freed on a goroutine of the path, which must not be
		// the one to unmap a region.
		defer op.pin.Release()
		op.pin = region.Pin{}
	}
	if !op.await(cancel) {
		b.fail(ctx.Err())
		return
	}
	if op.err == nil {
		copy(op.target, op.Bounce)
	}
	b.fail(op.err)
	op.free()
}
