package native

import (
	"io"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
)

// receiver is the state of the incoming stream.
type receiver struct {
	inflow
	ring, previousRing     []byte
	pinned, previousPinned *rdma.Memory // nil for the base ring
	keyed                  bool         // the peer may WRITE to ring
	offer                  offer
	switches               uint8 // how many have been received
	confirmDue             bool  // the last one, by a Switched frame

	lent       bool     // Peek has lent bytes of a window, which must stay where they are
	overflow   overflow // unread bytes that come before those in the windows
	limit      int      // the most unread bytes to hold
	toldUnread int      // the last overflow.length that the peer was told
	toldHeld   int      // the last held that the peer was told

	ended, closed bool // by the peer
}

// next returns the first unread bytes in the windows.
func (rx *receiver) next() []byte {
	offset, n := rx.unread()
	switch {
	case n == 0:
		return nil
	case rx.behind():
		return rx.previousRing[offset : offset+n : offset+n]
	}
	return rx.ring[offset : offset+n : offset+n]
}

// Peek implements link.Link.
func (c *conn) Peek() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	rx := &c.rx
	if rx.overflow.length > 0 {
		return rx.overflow.first(), nil
	}
	data := rx.next()
	switch rx.lent = data != nil; {
	case rx.lent:
		return data, nil
	case rx.ended:
		return nil, io.EOF
	}
	c.Seen(link.Recv)
	return nil, c.Err()
}

// Release implements link.Link.
func (c *conn) Release(n int) {
	c.Lock()
	defer c.Unlock()
	rx := &c.rx
	if rx.lent {
		rx.lent, rx.consumed = false, rx.consumed+uint64(n)
		c.dropReadWindows()
	} else if n > 0 {
		rx.overflow.remove(n)
		rx.overflow.trim(c.Endpoint, true)
	}
	if rx.due() || rx.crowded() || c.heldDue() {
		c.Progress()
	}
}
