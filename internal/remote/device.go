package remote

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// maxInPlace bounds one operation on the caller's own memory, and so how long a
// cancelled call still takes.
const maxInPlace = 256 << 10

var errNoAtomics = fmt.Errorf("the RDMA device at one end has no atomic operations: %w", errors.ErrUnsupported)

// Device reaches a region with one-sided operations of the pipeline's fabric.
// ownerAtomics says whether the owner's device has atomic operations.
func Device(pipeline *Pipeline, key link.Key, ownerAtomics bool) Accessor {
	return &device{pipeline, key, pipeline.attachments.Add(1), ownerAtomics && pipeline.fabric.Domain().Atomics()}
}

type device struct {
	pipeline *Pipeline
	key      link.Key
	number   uint64 // see link.Operation.Attachment
	atomics  bool
}

// start lets the device use the caller's bytes if they lie in a local region,
// and otherwise copies them through the pipeline's bounce buffer.
func (d *device) start(ctx context.Context, p piece) (int, *Op, error) {
	if !p.pin.Held() || p.announced > 0 {
		return d.pipeline.startBounced(ctx, p, d)
	}
	op, err := d.pipeline.take(ctx, 1, p.mayWait)
	if op == nil {
		return 0, nil, err
	}
	if op.Local, err = p.pin.Registration(d.pipeline.fabric.Domain()); err != nil {
		op.free()
		if errors.Is(err, region.ErrNotPinnable) {
			return d.pipeline.startBounced(ctx, p, d)
		}
		return 0, nil, err
	}
	op.LocalOffset, op.Length = p.pin.Offset, uint32(min(len(p.bytes), maxInPlace))
	return op.startPiece(p, d)
}

func (d *device) atomic(ctx context.Context, a region.Access, pass lease.Pass) (uint64, error) {
	if !d.atomics {
		return 0, errNoAtomics
	}
	return d.pipeline.atomic(ctx, a, pass, d, binary.NativeEndian)
}

// Submit implements Submitter.
func (d *device) Submit(op *Op) error {
	op.Remote, op.Attachment = d.key, d.number
	return d.pipeline.fabric.Start(&op.Operation)
}

func (d *device) uses() *Pipeline { return d.pipeline }

func (d *device) close() {}
