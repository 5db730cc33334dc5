package stream

import (
	"context"
	"io"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
)

// A Receiver is the receiving half of a connection. Its caller holds it, by Lock
// or by Reclaim. Errors are bare: the caller names the operation with Conn.OpError.
type Receiver struct {
	half
	later          []successor  // the links that follow the one being read; guarded by mu
	unread         *unreadLink  // from the last readAhead
	readAheadBytes atomic.Int64 // how many bytes that holds
}

// A successor is a link that carries the incoming stream from a position on.
type successor struct {
	link *heldLink
	from uint64
}

// Get is the link's Get. It declines whenever Peek would have more to do than ask the link.
func (r *Receiver) Get(ctx context.Context, f link.Framing, p []byte) (n int, ok bool) {
	if r.state.Load() != 0 || ctx.Err() != nil {
		return 0, false
	}
	if n, ok = r.link.Get(f, p); ok {
		r.position.Add(f.Size() + n)
	}
	return n, ok
}

// Peek waits for the stream's next bytes, and lends them until Release. The
// bytes of one Commit are never split between Peeks, except by a partial Release.
func (r *Receiver) Peek(ctx context.Context) ([]byte, error) {
	for {
		if r.state.Load() != 0 || ctx.Err() != nil {
			if err := r.prepare(ctx); err != nil {
				return nil, err
			}
		}
		if data, err := r.link.Peek(); data != nil || err != nil {
			return data, err
		}
		if r.state.Load()&stateNoWait != 0 {
			return nil, io.EOF
		}
		r.wait(ctx)
	}
}

// Release consumes the first n bytes that Peek lent.
func (r *Receiver) Release(n int) {
	r.link.Release(n)
	r.position.Add(n)
}

// prepare is Check, and moves on from links that have been read to their end.
func (r *Receiver) prepare(ctx context.Context) error {
	err := r.Check(ctx)
	if err == nil {
		r.catchUp()
	}
	return err
}

func (r *Receiver) catchUp() {
	for len(r.later) > 0 && r.Position() >= r.later[0].from {
		old := r.held.Load()
		r.use(r.later[0].link)
		r.conn.retire(old)
		if r.later = r.later[1:]; len(r.later) == 0 {
			r.later = nil
			r.state.And(^stateBehind)
		}
		r.wakeLink() // an interruption may have gone to the old link
	}
}

// read is Conn.Read without the shortcut. The caller has taken mu, and read releases it.
func (r *Receiver) read(p []byte) (n int, err error) {
	ctx := context.Background()
	if r.taken {
		if err := r.queue(ctx, true); err != nil {
			return 0, err
		}
	}
	defer r.mu.Unlock()
	if len(p) == 0 && !r.isClosed() {
		return 0, nil // even past the deadline, as in package net
	}
	for {
		if r.state.Load() != 0 {
			if err := r.prepare(ctx); err != nil {
				return 0, err
			}
		}
		if n, err = r.gather(p, 0); n > 0 || err != nil {
			return n, err
		}
		if r.state.Load()&stateNoWait != 0 {
			return 0, io.EOF
		}
		if r.link.Wait(r.direction); r.isClosed() {
			r.cancelled = true
		}
	}
}

// gather adds what has arrived to the first n bytes of p, without waiting, and returns
// their new number. An error that follows some bytes is left for the next call.
func (r *Receiver) gather(p []byte, n int) (int, error) {
	for n < len(p) {
		data, err := r.link.Peek()
		if data == nil {
			if n == 0 {
				return 0, err
			}
			break
		}
		copied := copy(p[n:], data)
		r.Release(copied)
		n += copied
	}
	return n, nil
}
