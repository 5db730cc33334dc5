package verbline

import (
	"context"
	"runtime"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
)

// A Lease gives the peer of one Channel a range of a Region, until the owner ends
// it. Copies of it name the same lease, and the zero value names none. Its methods
// are safe for concurrent use.
//
// On shm and rdma, the peer's copy of this library keeps to the range and to the
// end of a lease. A peer that bypasses it keeps the lease's rights to the whole
// Region. In framed mode the owner checks each access.
type Lease struct {
	channel *Channel
	terms   lease.Terms
}

// Grant leases length bytes of r, from offset, to the peer. r must belong to the
// Channel's Node. Grant does not wait for the peer or tell it: send it the
// lease's handle. Ranges may overlap, and a Channel can have 4,194,304 leases.
//
// If the peer's release has no leases, the error matches errors.ErrUnsupported.
func (c *Channel) Grant(r *Region, offset, length int64, rights Rights) (Lease, error) {
	terms, err := c.inner.Grant(r.inner, offset, length, region.Rights(rights))
	if err != nil {
		return Lease{}, err
	}
	return Lease{c, terms}, nil
}

// AppendHandle appends the lease's [Handle] to b. The peer passes it to
// [Channel.Attach] on the same Channel, and gets a Remote of just the range.
func (l Lease) AppendHandle(b []byte) []byte { return l.terms.AppendHandle(b) }

// End ends the lease. Once it returns nil, no operation through the lease can
// touch or return the range's bytes, so the owner may reuse them. The peer's later
// operations fail with [ErrRevoked], and its Channel stays usable.
//
// End waits for the peer's operations in progress, and on rdma for its answer. The
// only error is ctx's, and means that the range is not safe yet, as when the peer
// is paused. The lease goes on ending: call End again to learn when it has. With a
// ctx that has ended already, End only starts the end and reports its state.
//
// The peer's death completes the end. Closing the Channel starts it, but on shm a
// paused peer can outlast the Channel, so call End in any case.
func (l Lease) End(ctx context.Context) error {
	if l.channel == nil {
		return nil
	}
	err := l.channel.inner.EndLease(ctx, l.terms.ID)
	runtime.KeepAlive(l.channel)
	return err
}
