package verbline

import (
	"context"
	"runtime"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/loan"
	"github.com/verbline/verbline/internal/stream"
)

// pooled is a buffer from Loan or Take, and the period for which it is lent.
type pooled struct {
	buffer *loan.Buffer
	ticket loan.Ticket
}

func lend(b *loan.Buffer) pooled { return pooled{b, b.Lend()} }

// free gives the buffer back, unless that has been done.
func (p pooled) free() {
	if p.buffer.Reclaim(p.ticket) {
		p.buffer.Free()
	}
}

// Outgoing is a buffer from Reserve or Loan, to be filled and then sent or discarded. Copies
// of it name the same reservation, and the zero value names none.
type Outgoing struct {
	channel *Channel
	loan    stream.Loan
	bytes   []byte
	pooled  pooled // in place of loan
}

// Reserve lends a buffer of n bytes for the next message. The buffer is the
// path's own memory when that has room in one piece, and the message is then
// never copied; otherwise it is one that the Channel reuses. It may hold bytes
// of this Channel's earlier messages.
//
// A Channel has one reservation at a time: Send and Reserve wait until it ends.
func (c *Channel) Reserve(ctx context.Context, n int) (Outgoing, error) {
	bytes, lent, err := c.inner.Reserve(ctx, n)
	if err != nil {
		return Outgoing{}, err
	}
	return Outgoing{channel: c, loan: lent, bytes: bytes}, nil
}

// Loan is Reserve for any number of buffers at once, which hold up no other call
// and may be sent in any order. On shm a message of any size is then never copied
// on its way to [Channel.Take] or Borrow. On rdma, one of 64 KiB or more is written
// straight to a peer that has called Take.
//
// The buffers come from a pool, which counts towards the shared bytes of the
// connection's quota group and shrinks when idle. When the pool grows, Loan waits
// for one round trip. When it cannot grow, and on other paths, Loan returns a
// buffer that Send copies.
func (c *Channel) Loan(ctx context.Context, n int) (Outgoing, error) {
	b, err := c.inner.Loan(ctx, n)
	if err != nil {
		return Outgoing{}, err
	}
	return Outgoing{channel: c, bytes: b.Bytes[:n:n], pooled: lend(b)}, nil
}

// Bytes returns the buffer, which is the caller's until Send or Discard.
func (o Outgoing) Bytes() []byte { return o.bytes }

// Send sends the first n bytes of the buffer as one message, as [Channel.Send]
// does. It ends the reservation whatever the outcome.
func (o Outgoing) Send(ctx context.Context, n int) error {
	err := channel.ErrLoanEnded
	switch p := o.pooled; {
	case o.loan != 0:
		err = o.channel.inner.Commit(ctx, o.loan, o.bytes, n)
	case p.buffer != nil && p.buffer.Reclaim(p.ticket):
		err = o.channel.inner.SendLoan(ctx, p.buffer, len(o.bytes), n)
	}
	runtime.KeepAlive(o.channel)
	return err
}

// Discard ends the reservation without sending. It does nothing if the
// reservation has ended, so it can be deferred.
func (o Outgoing) Discard() {
	if o.pooled.buffer != nil {
		o.pooled.free()
	} else if o.channel != nil {
		o.channel.inner.Discard(o.loan)
	}
}

// Incoming is a message from Borrow or Take. Copies of it name the same loan, and the zero
// value names none.
type Incoming struct {
	channel *Channel
	loan    stream.Loan
	bytes   []byte
	pooled  pooled // in place of loan
}

// Borrow is Recv without the copy: it lends the next message where it lies. A
// message that came in pieces is put together in a buffer that the Channel
// reuses.
//
// Borrow lends one message at a time: Recv, Borrow and Take wait until its Release.
func (c *Channel) Borrow(ctx context.Context) (Incoming, error) {
	bytes, lent, err := c.inner.Borrow(ctx)
	if err != nil {
		return Incoming{}, err
	}
	return Incoming{channel: c, loan: lent, bytes: bytes}, nil
}

// Take is Borrow for any number of messages at once, which hold up no other call
// and may be released in any order, on any goroutine. A message that the peer sent
// from [Channel.Loan]'s pool is lent where it lies. Any other is copied to a buffer
// that the Channel reuses.
//
// On rdma, calling Take lets the peer's pool pin as much memory at this end as at
// its own, within this end's limits.
func (c *Channel) Take(ctx context.Context) (Incoming, error) {
	bytes, b, err := c.inner.Take(ctx)
	if err != nil {
		return Incoming{}, err
	}
	return Incoming{channel: c, bytes: bytes, pooled: lend(b)}, nil
}

// Bytes returns the message, which the caller may read until Release, even past
// Channel.Close. In direct mode a faulty peer can change it meanwhile, so copy
// what must be validated.
func (m Incoming) Bytes() []byte { return m.bytes }

// Release gives the message's memory back. Later calls do nothing.
func (m Incoming) Release() {
	if m.pooled.buffer != nil {
		m.pooled.free()
	} else if m.channel != nil {
		m.channel.inner.Release(m.loan)
	}
}
