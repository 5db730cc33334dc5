package verbline

import (
	"context"
	"net"
	"runtime"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// A Remote gives access to a peer's Region, or to the range of one that a [Lease]
// covers. [Channel.Attach] returns it. Its methods are safe for concurrent use, and
// check the range and the rights before they send anything.
//
// Once an operation has returned without error, it has taken effect, before any
// operation or message that starts later on its Channel. Operations that are in flight
// together have no order. A Channel has up to 64 in flight, and further ones wait.
//
// A call never touches the caller's bytes after it returns. If its context ends first,
// a write or an atomic may still take effect, in whole or in part, and even after a later one.
type Remote struct {
	part   remote.Part
	anchor *anchor
	closed atomic.Bool
}

// An anchor keeps a Channel and an attachment from being closed as unreachable.
// It is apart from the Remote, so that a lease's Remote can live on the stack.
type anchor struct{ channel *Channel }

// A Range is one read or write: len(Bytes) bytes of a Remote, starting at Offset.
type Range struct {
	Offset int64
	Bytes  []byte
}

// Attach gives access to the Region or the [Lease] that h names. A Region must
// belong to the Node of the peer's Channel. Attach takes one round trip, which
// needs no call by the peer's code and does not wait behind unread messages. It
// does not keep h.
//
// Of the leases on one Region, only the first with each of the rights takes that
// round trip. So a lease that has ended may fail only at its first operation.
func (c *Channel) Attach(ctx context.Context, h Handle) (*Remote, error) {
	return c.attach(ctx, h, new(Remote)) // this is inlined, so the caller decides where it lives
}

func (c *Channel) attach(ctx context.Context, h Handle, r *Remote) (*Remote, error) {
	part, err := c.inner.Attach(ctx, h)
	if err != nil {
		return nil, err
	}
	held := &c.anchor
	if !part.IsLease() {
		held = &anchor{c}
		runtime.AddCleanup(held, remote.Part.Close, part)
	}
	r.part, r.anchor = part, held
	return r, nil
}

// Size returns the size of the Region or of the leased range, in bytes.
func (r *Remote) Size() int64 { return r.part.Size }

// Rights returns what the handle grants.
func (r *Remote) Rights() Rights { return Rights(r.part.Rights) }

func (r *Remote) check() error {
	if r.closed.Load() {
		return net.ErrClosed
	}
	return nil
}

// Read fills p from the Region, starting at offset.
//
// On RDMA, if p lies within a Region of the Channel's own Node, the adapter writes
// straight to p. A cancelled call then waits until the adapter has finished. Any other
// slice is copied through a buffer.
func (r *Remote) Read(ctx context.Context, p []byte, offset int64) error {
	return r.transfer(ctx, link.Read, []Range{{offset, p}})
}

// Write stores p in the Region, starting at offset. As with Read, a p within a
// local Region is not copied.
func (r *Remote) Write(ctx context.Context, p []byte, offset int64) error {
	return r.transfer(ctx, link.Write, []Range{{offset, p}})
}

// WriteNotify does a Write and then a [Channel.Send] of message. Where it can, it
// saves the round trip between the two. When the owner receives the message, the write
// has taken effect, unless the owner itself had revoked the access or shrunk the
// Region's file.
//
// If the write fails for such a reason, or ctx ends, the message may still arrive.
func (r *Remote) WriteNotify(ctx context.Context, p []byte, offset int64, message []byte) error {
	err := r.check()
	if err == nil {
		err = r.anchor.channel.inner.WriteNotify(ctx, r.part, remote.Range{Offset: offset, Bytes: p}, message)
	}
	runtime.KeepAlive(r)
	return err
}

// ReadRanges reads all the ranges, several at a time. If any lies outside the Remote,
// it reads none.
func (r *Remote) ReadRanges(ctx context.Context, ranges []Range) error {
	return r.transfer(ctx, link.Read, ranges)
}

// WriteRanges writes all the ranges, several at a time. If any lies outside the
// Remote, it writes none.
func (r *Remote) WriteRanges(ctx context.Context, ranges []Range) error {
	return r.transfer(ctx, link.Write, ranges)
}

func (r *Remote) transfer(ctx context.Context, verb link.Verb, ranges []Range) error {
	err := r.check()
	if err == nil {
		err = remote.Transfer(ctx, r.part, verb, ranges)
	}
	runtime.KeepAlive(r)
	return err
}

// FetchAdd atomically adds delta to the 64-bit word at offset, and returns the word's
// old value. The word is in the owner's byte order. Its offset in the Region must be a
// multiple of 8, so start a lease at such an offset if it is to hold words.
//
// The operation is atomic only with respect to peers that use the same path and
// device. If an RDMA device has no atomics, the error matches errors.ErrUnsupported.
func (r *Remote) FetchAdd(ctx context.Context, offset int64, delta uint64) (old uint64, err error) {
	return r.atomic(ctx, region.Access{Verb: link.FetchAdd, Offset: offset, Operand: delta})
}

// CompareSwap stores replacement in the word at offset if it equals expected,
// and returns the word's old value. The rules are those of FetchAdd.
func (r *Remote) CompareSwap(ctx context.Context, offset int64, expected, replacement uint64) (old uint64, err error) {
	return r.atomic(ctx, region.Access{Verb: link.CompareSwap, Offset: offset, Operand: expected, Swap: replacement})
}

func (r *Remote) atomic(ctx context.Context, a region.Access) (uint64, error) {
	if err := r.check(); err != nil {
		return 0, err
	}
	old, err := r.part.Atomic(ctx, a)
	runtime.KeepAlive(r)
	return old, err
}

// Close detaches the Region, and later operations fail with net.ErrClosed. A
// Remote that becomes unreachable is closed, as is one whose Channel closes.
// A lease's Remote holds nothing, and only its owner can end the lease.
func (r *Remote) Close() error {
	r.closed.Store(true)
	r.part.Close()
	return nil
}
