// Package remote is the holder's side of remote memory access. A Part checks
// each access and cuts it into pieces, and an Accessor carries the pieces out: on
// a mapping of the region, through an RDMA device, or by asking the owner.
package remote

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
)

// An Accessor is one way of reaching a peer's region. Mapped, Device and
// Emulated return the three that exist. Every access has passed its Check.
type Accessor interface {
	// start begins to read or write the first bytes of p, and returns how many.
	// It returns no Op if they have been moved already. It takes no bytes if the
	// pipeline is full and p.mayWait is false.
	start(ctx context.Context, p piece) (n int, op *Op, err error)
	// atomic performs a fetch-add or a compare-swap, and returns the old value.
	// The caller has entered pass.
	atomic(ctx context.Context, a region.Access, pass lease.Pass) (uint64, error)
	// uses returns the pipeline of the accessor's operations, or nil if it needs none.
	uses() *Pipeline
	close()
}

// A Grant is what the owner of a region has allowed.
type Grant struct {
	ID     uint64
	Size   int64
	Rights region.Rights
}

// A Remote is a peer's region, attached through a channel.
type Remote struct {
	Grant
	accessor Accessor
	local    *region.Registry // the regions in which a caller's bytes may lie
	onEnd    func(*Remote)
	ended    atomic.Pointer[error]
}

// New returns a Remote that takes over accessor, and calls onEnd when it ends.
func New(grant Grant, accessor Accessor, local *region.Registry, onEnd func(*Remote)) *Remote {
	return &Remote{Grant: grant, accessor: accessor, local: local, onEnd: onEnd}
}

// Close detaches the region. Later calls do nothing.
func (r *Remote) Close() { r.End(net.ErrClosed) }

// End makes later operations fail with cause. Only the first call counts.
func (r *Remote) End(cause error) {
	if r.ended.CompareAndSwap(nil, &cause) {
		r.accessor.close()
		r.onEnd(r)
	}
}

func (r *Remote) stopped(ctx context.Context) error {
	if cause := r.ended.Load(); cause != nil {
		return *cause
	}
	return ctx.Err()
}

// explain prefers the reason why the Remote ended to an operation's own error,
// which is then only its symptom.
func (r *Remote) explain(err error) error {
	if cause := r.ended.Load(); cause != nil && err != nil {
		return *cause
	}
	return err
}
