package remote

import (
	"context"
	"fmt"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
)

// A Part is what a user has attached: the whole of a Remote, or the range that a
// lease covers. Offsets count from its start.
type Part struct {
	Size   int64
	Rights region.Rights

	remote *Remote
	start  int64      // in the region
	pass   lease.Pass // its ID is 0 for the whole
}

// Whole returns all of r.
func (r *Remote) Whole() Part { return Part{Size: r.Size, Rights: r.Rights, remote: r} }

// Leased returns the range of r that a lease covers. gate is nil if r's access
// is emulated.
func (r *Remote) Leased(terms *lease.Terms, gate *lease.Gate) (Part, error) {
	if terms.Rights != r.Rights || terms.Offset > r.Size-terms.Length {
		return Part{}, fmt.Errorf("%w: the lease's handle does not fit its region", region.ErrOutOfRange)
	}
	p := Part{terms.Length, r.Rights, r, terms.Offset, lease.Pass{Gate: gate, ID: terms.ID}}
	if !p.pass.Enter() {
		return Part{}, r.explain(region.ErrRevoked)
	}
	p.pass.Leave()
	return p, nil
}

// IsLease reports whether the Part is a lease's. Its Remote then belongs to the channel.
func (p Part) IsLease() bool { return p.pass.ID != 0 }

// Close detaches a whole region.
func (p Part) Close() {
	if !p.IsLease() {
		p.remote.Close()
	}
}

// check returns an error unless the Part allows the access.
func (p Part) check(a region.Access) error {
	if err := a.CheckRange(0, p.Size); err != nil {
		return err
	}
	a.Offset += p.start
	return a.Check(p.remote.Size, p.Rights)
}

// Atomic performs a fetch-add or a compare-swap, and returns the old value.
func (p Part) Atomic(ctx context.Context, a region.Access) (uint64, error) {
	if err := p.check(a); err != nil {
		return 0, err
	}
	r := p.remote
	if err := r.stopped(ctx); err != nil {
		return 0, err
	}
	if !p.pass.Enter() {
		return 0, r.explain(region.ErrRevoked)
	}
	defer p.pass.Leave()
	a.Offset += p.start
	old, err := r.accessor.atomic(ctx, a, p.pass)
	return old, r.explain(err)
}
