package native

import (
	"net"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
)

// A conn is one end of a connection: an rdma.Session, and so a link.Link, and a
// link.Fabric. The endpoint's lock guards it.
type conn struct {
	*rdma.Endpoint
	link.NoShortcuts // for Fill and Get

	// The state of the streams, which says nothing of the queue pair.
	identity   uint64
	agreed     bool // the greetings have been exchanged
	extended   bool // featureSocket is on offer, and once agreed in use
	acceptance acceptance
	tx         sender
	rx         receiver
	control    controlMessages

	// The state of the queue pair.
	iwarp      bool
	frames     *rdma.Memory // receive and send buffers, then the two base rings
	credits    credits
	ackDue     bool // a frame is due, even if it has nothing to say
	queue      sendQueue
	keepalive  keepalive
	tail       tailWatch
	operations onesided.Queue
}

// Info implements link.Link.
func (c *conn) Info() link.Info {
	return link.Info{Device: c.Device().Name, Identity: c.identity, Fabric: c, Stats: c.stats}
}

func (c *conn) stats() link.Stats {
	c.Lock()
	defer c.Unlock()
	return link.Stats{
		SendQueue: int(c.tx.committed-c.tx.consumed) + c.tx.overflow.length,
		RecvQueue: int(c.rx.visible-c.rx.consumed) + c.rx.overflow.length,
	}
}

// Close implements link.Link.
func (c *conn) Close() {
	c.Lock()
	defer c.Unlock()
	c.tx.ending, c.tx.closing = true, true
	c.tx.release()
	c.control.wake()
	c.flush()
}

// Finished implements rdma.Session. It ends every operation that is left, in order.
func (c *conn) Finished() (orderly bool) {
	c.control.wake()
	c.acceptance.told.Notify()
	c.reportDeclined()
	err := c.usable()
	for r, ok := c.queue.Pop(c.queue.Newest()); ok; r, ok = c.queue.Pop(c.queue.Newest()) {
		r.piece.End(err)
	}
	c.operations.Fail(err)
	return c.rx.closed || c.tx.closeAcknowledged || c.acceptance.answer == frameDeclined
}

// usable says why control messages and operations can no longer be sent.
func (c *conn) usable() error {
	switch {
	case c.tx.closing:
		return net.ErrClosed
	case c.rx.closed:
		return c.SendError(true, false)
	}
	return c.Err()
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
