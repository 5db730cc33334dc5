package remote

import (
	"context"
	"encoding/binary"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
)

// Emulated reaches a region by sending requests to its owner, whose channel
// performs them. It works on any connection.
func Emulated(pipeline *Pipeline, owner Submitter, grant uint64) Accessor {
	return &emulated{pipeline, owner, grant}
}

type emulated struct {
	pipeline *Pipeline
	owner    Submitter
	grant    uint64
}

func (e *emulated) start(ctx context.Context, p piece) (int, *Op, error) {
	return e.pipeline.startBounced(ctx, p, e)
}

func (e *emulated) atomic(ctx context.Context, a region.Access, pass lease.Pass) (uint64, error) {
	return e.pipeline.atomic(ctx, a, pass, e, binary.LittleEndian)
}

// Submit implements Submitter.
func (e *emulated) Submit(op *Op) error {
	op.Grant = e.grant
	op.ahead.Store(true) // a channel writes its requests before any later message
	return e.owner.Submit(op)
}

func (e *emulated) uses() *Pipeline { return e.pipeline }

func (e *emulated) close() {}
