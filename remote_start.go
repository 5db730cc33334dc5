package verbline

import (
	"context"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/remote"
)

// An Operation is a read or a write that [Remote.StartRead] or [Remote.StartWrite] has
// started. Do not touch its buffer until it is done. It cannot be cancelled, but
// closing the Channel ends it. Its methods are safe for concurrent use.
type Operation struct{ inner remote.Started }

// StartRead starts a [Remote.Read], and returns without waiting for the peer. You can
// start any number of operations, and one goroutine of the Channel carries them all
// out. If the Region is mapped into this process, as it usually is on shared memory,
// StartRead copies the bytes before it returns.
func (r *Remote) StartRead(p []byte, offset int64) *Operation { return r.start(link.Read, p, offset) }

// StartWrite starts a [Remote.Write], in the same way as StartRead.
func (r *Remote) StartWrite(p []byte, offset int64) *Operation { return r.start(link.Write, p, offset) }

func (r *Remote) start(verb link.Verb, p []byte, offset int64) *Operation {
	o := new(Operation)
	if err := r.check(); err != nil {
		o.inner.Fail(err)
	} else {
		o.inner.Start(r.part, verb, remote.Range{Offset: offset, Bytes: p}, r.anchor)
	}
	return o
}

// Done returns a channel that is closed when the operation is done.
func (o *Operation) Done() <-chan struct{} { return o.inner.Done }

// Wait waits until the operation is done, and returns its error. If ctx ends first,
// Wait returns ctx's error, but the operation goes on and still uses its buffer.
func (o *Operation) Wait(ctx context.Context) error {
	select {
	case <-o.inner.Done:
	case <-ctx.Done():
	}
	select {
	case <-o.inner.Done:
		return o.inner.Err
	default:
		return ctx.Err()
	}
}
