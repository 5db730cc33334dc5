package verbline

import (
	"context"
	"runtime"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/stream"
)

// Outgoing is a reserved buffer, to be filled and then sent or discarded. Copies
// of it name the same reservation, and the zero value names none.
type Outgoing struct {
	channel *Channel
	loan    stream.Loan
	bytes   []byte
}

// Reserve lends a buffer of n bytes for the next message. The buffer is the
// path's own memory when that has room in one piece, and the message is then
// never copied; otherwise it is one that the Channel reuses. It may hold bytes
// of this Channel's earlier messages.
//
// A Channel has one reservation at a time: Send and Reserve wait until it ends.
func (c *Channel) Reserve(ctx context.Context, n int) (Outgoing, error) {
	bytes, loan, err := c.inner.Reserve(ctx, n)
	if err != nil {
		return Outgoing{}, err
	}
	return Outgoing{c, loan, bytes}, nil
}

// Bytes returns the buffer, which is the caller's until Send or Discard.
func (o Outgoing) Bytes() []byte { return o.bytes }

// Send sends the first n bytes of the buffer as one message, as [Channel.Send]
// does. It ends the reservation whatever the outcome.
func (o Outgoing) Send(ctx context.Context, n int) error {
	if o.channel == nil {
		return channel.ErrLoanEnded
	}
	err := o.channel.inner.Commit(ctx, o.loan, o.bytes, n)
	runtime.KeepAlive(o.channel)
	return err
}

// Discard ends the reservation without sending. It does nothing if the
// reservation has ended, so it can be deferred.
func (o Outgoing) Discard() {
	if o.channel != nil {
		o.channel.inner.Discard(o.loan)
	}
}

// Incoming is a borrowed message. Copies of it name the same loan, and the zero
// value names none.
type Incoming struct {
	channel *Channel
	loan    stream.Loan
	bytes   []byte
}

// Borrow is Recv without the copy: it lends the next message where it lies. A
// message that came in pieces is put together in a buffer that the Channel
// reuses.
//
// A Channel lends one message at a time: Recv and Borrow wait until its Release.
func (c *Channel) Borrow(ctx context.Context) (Incoming, error) {
	bytes, loan, err := c.inner.Borrow(ctx)
	if err != nil {
		return Incoming{}, err
	}
	return Incoming{c, loan, bytes}, nil
}

// Bytes returns the message, which the caller may read until Release, even past
// Channel.Close. In direct mode a faulty peer can change it meanwhile, so copy
// what must be validated.
func (m Incoming) Bytes() []byte { return m.bytes }

// Release gives the message's memory back. Later calls do nothing.
func (m Incoming) Release() {
	if m.channel != nil {
		m.channel.inner.Release(m.loan)
	}
}
