package native

import (
	"io"
	"net"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
)

// A conn is one end of a connection: an rdma.Session, and so a link.Link, and a
// link.Fabric. The endpoint's lock guards it.
type conn struct {
	*rdma.Endpoint
	link.NoShortcuts

	// The state of the streams, which says nothing of the queue pair.
	identity uint64
	tx       sender
	rx       receiver
	control  controlMessages

	// The state of the queue pair.
	iwarp      bool
	frames     *rdma.Memory // receive and send buffers, then the two base rings
	credits    credits
	ackDue     bool // a frame is due, even if it has nothing to say
	queue      sendQueue
	keepalive  keepalive
	operations onesided.Queue
}

// sender is the state of the outgoing stream.
type sender struct {
	outflow
	ring      []byte
	staging   *rdma.Memory // holds ring, unless that is the base one
	target    link.Key
	lent      bool
	delivered uint64 // the peer's device has acknowledged this much
	demand    demand
	growth    growth

	ending, ended     bool // CloseWrite was called; its frame was posted
	closing, closed   bool // the same for Close
	closeAcknowledged bool
}

// receiver is the state of the incoming stream.
type receiver struct {
	inflow
	ring, previousRing     []byte
	pinned, previousPinned *rdma.Memory // nil for the base ring
	offer                  offer

	ended, closed bool // by the peer
}

// Bind implements link.Link.
func (c *conn) Bind(link.Owner) {}

// Info implements link.Link.
func (c *conn) Info() link.Info {
	return link.Info{Device: c.Device().Name, Identity: c.identity, Fabric: c}
}

// Reserve implements link.Link.
func (c *conn) Reserve(want int) ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	tx := &c.tx
	if err := c.SendError(c.rx.closed, c.tx.ending); err != nil {
		return nil, err // lent stays: whoever held a loan that is now void may still write to it
	}
	tx.lent = false
	offset, n := c.room()
	if n == 0 {
		tx.demand.starved = true
		tx.release()
		c.transmit()
		if offset, n = c.room(); n == 0 {
			c.Seen(link.Send)
			return nil, nil
		}
	}
	tx.lent = true
	end := offset + min(n, want)
	return tx.ring[offset:end:end], nil
}

func (c *conn) room() (offset, n int) {
	if !c.Ready() || c.tx.growth.stage == growthGranted {
		return 0, 0
	}
	return c.tx.room()
}

// Commit implements link.Link.
func (c *conn) Commit(n int, more bool) error {
	c.Lock()
	defer c.Unlock()
	if err := c.SendError(c.rx.closed, c.tx.ending); err != nil {
		return err
	}
	c.tx.lent = false
	if !c.Ready() && n > 0 {
		return c.Fault()
	}
	c.tx.commit(n, more)
	c.transmit()
	return nil
}

// CloseWrite implements link.Link.
func (c *conn) CloseWrite() error {
	c.Lock()
	defer c.Unlock()
	if c.Err() != nil && !c.rx.closed {
		return c.Err()
	}
	c.tx.ending = true
	c.tx.release()
	c.transmit()
	return nil
}

// Peek implements link.Link.
func (c *conn) Peek() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	rx := &c.rx
	offset, n := rx.unread()
	switch {
	case n > 0 && rx.behind():
		return rx.previousRing[offset : offset+n : offset+n], nil
	case n > 0:
		return rx.ring[offset : offset+n : offset+n], nil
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
	c.rx.consumed += uint64(n)
	c.dropReadWindows()
	if c.rx.due() {
		c.transmit()
	}
}

// Close implements link.Link.
func (c *conn) Close() {
	c.Lock()
	defer c.Unlock()
	c.tx.ending, c.tx.closing = true, true
	c.tx.release()
	c.control.wake()
	c.transmit()
}

// Delivery implements link.Link.
func (c *conn) Delivery() link.Delivery {
	c.Lock()
	defer c.Unlock()
	c.Seen(link.Send)
	tx := &c.tx
	d := link.Delivery{Done: tx.closeAcknowledged || c.Err() != nil}
	if !c.rx.closed {
		d.Pending = int(tx.committed - max(tx.delivered, tx.consumed))
	}
	if d.Pending > 0 {
		d.Err = c.Err()
	}
	return d
}

// Finished implements rdma.Session. It ends every operation that is left, in order.
func (c *conn) Finished() (orderly bool) {
	c.control.wake()
	err := c.usable()
	for r, ok := c.queue.Pop(c.queue.Newest()); ok; r, ok = c.queue.Pop(c.queue.Newest()) {
		r.piece.End(err)
	}
	c.operations.Fail(err)
	return c.rx.closed || c.tx.closeAcknowledged
}

// usable says why control messages and operations can no longer be sent.
func (c *conn) usable() error {
	switch {
	case c.tx.closing:
		return net.ErrClosed
	case c.rx.closed:
		return c.SendError(true, false)
	}
	return c.Fault()
}

// Domain implements link.Fabric.
func (c *conn) Domain() link.Domain { return onesided.Domain{Device: c.Device()} }

// Start implements link.Fabric.
func (c *conn) Start(op *link.Operation) error {
	c.Lock()
	defer c.Unlock()
	err := c.usable()
	if err == nil {
		err = c.operations.Start(op)
		c.transmit()
	}
	return err
}

// Accepted implements link.Link.
func (c *conn) Accepted() bool { return true }

// SetBuffer implements link.Link.
func (c *conn) SetBuffer(link.Direction, int) {}
