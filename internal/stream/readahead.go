package stream

import (
	"context"
	"io"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// maxUnread bounds the bytes that are taken from the link ahead of the program.
const maxUnread = 32 << 10

// An unreadLink stands in for the receiver's link while bytes that were taken
// from it for a callback are still unread.
type unreadLink struct {
	link.Link
	receiver *Receiver
	bytes    []byte
}

func (l *unreadLink) Peek() ([]byte, error)                { return l.bytes, nil }
func (l *unreadLink) Get(link.Framing, []byte) (int, bool) { return 0, false }

func (l *unreadLink) Release(n int) {
	l.receiver.readAheadBytes.Add(-int64(n))
	if l.bytes = l.bytes[n:]; len(l.bytes) == 0 {
		l.receiver.link = l.Link
	}
}

// source returns the link from which new bytes come, and the bytes taken from it so far.
func (r *Receiver) source() (link.Link, []byte) {
	if u := r.unread; u != nil && len(u.bytes) > 0 {
		return u.Link, u.bytes
	}
	return r.link, nil
}

// readAhead returns the bytes that have arrived, in one piece and without
// consuming them. If there are none, it returns the end of the stream, if any.
func (r *Receiver) readAhead() (unread []byte, end error) {
	_, unread = r.source()
	for len(unread) < maxUnread {
		from, _ := r.source()
		data, err := from.Peek()
		if end = err; data == nil {
			break
		}
		unread = append(unread, data...)
		from.Release(len(data))
		r.readAheadBytes.Add(int64(len(data)))
		from, _ = r.source() // Peek may have changed it
		r.unread = &unreadLink{from, r, unread}
		r.link = r.unread
	}
	switch {
	case len(unread) > 0:
		return unread, nil
	case end == nil && r.state.Load()&stateNoWait != 0:
		return nil, io.EOF
	}
	return nil, end
}

// awaitMore waits until readAhead may have something new to say.
func (r *Receiver) awaitMore(ctx context.Context) error {
	from, unread := r.source()
	data, err := from.Peek()
	if data != nil {
		from.Release(0)
	}
	switch {
	case data == nil && err == nil:
		r.wait(ctx)
	case len(unread) >= maxUnread, err != nil && len(unread) > 0:
		// The callback wants more than it will ever see at once. Only it can end that.
		time.Sleep(foregroundPoll)
	}
	return r.failure(ctx)
}
