package verbline

import (
	"context"
	"runtime"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// A Remote is a peer's Region. Its methods are safe for concurrent use, and
// check range and rights before anything is sent.
//
// An operation that has returned without error has taken effect, before any
// operation or message that starts later on its Channel. Operations in flight
// together are not ordered. A Channel has up to 64, and further ones wait.
//
// A call never touches the caller's bytes after it returns. If its context ends
// first, a write or an atomic may still take effect, in whole or in part.
type Remote struct {
	inner   *remote.Remote
	channel *Channel // which would be closed if nothing held it
}

// A Range is a part of a Remote, and the local bytes that are read or written.
type Range struct {
	Offset int64
	Bytes  []byte
}

// Attach gives access to the Region that h names, which must belong to the Node
// of the peer's Channel. It takes one round trip, which needs no call by the
// peer's code and does not wait behind unread messages. It does not keep h.
func (c *Channel) Attach(ctx context.Context, h Handle) (*Remote, error) {
	inner, err := c.inner.Attach(ctx, h)
	if err != nil {
		return nil, err
	}
	r := &Remote{inner, c}
	runtime.AddCleanup(r, (*remote.Remote).Close, inner)
	return r, nil
}

// Size returns the Region's size in bytes.
func (r *Remote) Size() int64 { return r.inner.Size }

// Rights returns what the handle grants.
func (r *Remote) Rights() Rights { return Rights(r.inner.Rights) }

// Read fills p from the Region, starting at offset.
//
// On rdma the device writes straight to p if p lies within a Region of the
// Channel's own Node, and a cancelled call then waits for what it has started.
// Any other slice is copied through a pinned buffer.
func (r *Remote) Read(ctx context.Context, p []byte, offset int64) error {
	return r.transfer(ctx, link.Read, []Range{{offset, p}})
}

// Write stores p in the Region, starting at offset. As with Read, a p within a
// local Region is not copied.
func (r *Remote) Write(ctx context.Context, p []byte, offset int64) error {
	return r.transfer(ctx, link.Write, []Range{{offset, p}})
}

// ReadRanges is Read for every range, with many in flight. If one is out of
// range, none is read.
func (r *Remote) ReadRanges(ctx context.Context, ranges []Range) error {
	return r.transfer(ctx, link.Read, ranges)
}

// WriteRanges is Write for every range, with many in flight. If one is out of
// range, none is written.
func (r *Remote) WriteRanges(ctx context.Context, ranges []Range) error {
	return r.transfer(ctx, link.Write, ranges)
}

func (r *Remote) transfer(ctx context.Context, verb link.Verb, ranges []Range) error {
	err := remote.Transfer(ctx, r.inner, verb, ranges)
	runtime.KeepAlive(r)
	return err
}

// FetchAdd adds delta to the 64-bit word at offset, a multiple of 8, and returns
// the word's old value. The word is in the owner's byte order.
//
// Atomics are atomic only among users of one path and device. Where an RDMA
// device has none, the error matches errors.ErrUnsupported.
func (r *Remote) FetchAdd(ctx context.Context, offset int64, delta uint64) (old uint64, err error) {
	return r.atomic(ctx, region.Access{Verb: link.FetchAdd, Offset: offset, Operand: delta})
}

// CompareSwap stores replacement in the word at offset if it equals expected,
// and returns the word's old value. The rules are those of FetchAdd.
func (r *Remote) CompareSwap(ctx context.Context, offset int64, expected, replacement uint64) (old uint64, err error) {
	return r.atomic(ctx, region.Access{Verb: link.CompareSwap, Offset: offset, Operand: expected, Swap: replacement})
}

func (r *Remote) atomic(ctx context.Context, a region.Access) (uint64, error) {
	old, err := r.inner.Atomic(ctx, a)
	runtime.KeepAlive(r)
	return old, err
}

// Close detaches the Region, and later operations fail with net.ErrClosed. A
// Remote that becomes unreachable is closed, as is one whose Channel closes.
func (r *Remote) Close() error {
	r.inner.Close()
	return nil
}
