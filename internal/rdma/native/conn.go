package native

import (
	"net"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
)

// A conn is one end of a connection: an rdma.Session, and so a link.Link, and a
// link.Fabric. The lock of Shared guards it.
type conn struct {
	*rdma.Shared
	*rdma.Endpoint   // the present one, which a resume replaces under the lock
	link.NoShortcuts // for Fill and Get

	// The state of the streams, which says nothing of the queue pair.
	identity    uint64
	info        link.Info // made once, since its functions are allocated
	dialer      bool
	protocol    Protocol
	home        *rdma.Device // the first
	base        *rdma.Memory // the first endpoint's frames, and then the two base rings
	resume      resumption
	committed   bool // the dialer's first frame has been sent, or on the listener received
	agreed      bool // the greetings have been exchanged
	extended    bool // featureSocket is on offer, and once agreed in use
	railsAgreed bool // featureRails is in use
	striping    striping
	acceptance  acceptance
	tx          sender
	rx          receiver
	control     controlMessages

	// The state of the queue pair.
	iwarp      bool
	frames     *rdma.Memory // receive and send buffers
	epoch      uint32       // of the resume that made it
	moving     moving
	credits    credits
	ackDue     bool // a frame is due, even if it has nothing to say
	queue      sendQueue
	keepalive  keepalive
	tail       tailWatch
	operations onesided.Queue
}

// Info implements link.Link.
func (c *conn) Info() link.Info {
	info := c.info
	info.Device, info.Identity = *c.resume.device.Load(), c.identity
	return info
}

func (c *conn) stayDirect() {
	c.Lock()
	defer c.Unlock()
	c.resume.noTCP = true
}

func (c *conn) stats() link.Stats {
	c.Lock()
	defer c.Unlock()
	return link.Stats{
		SendQueue: int(c.tx.committed-c.tx.consumed) + c.tx.overflow.length + c.tx.peerUnread,
		Moves:     c.resume.moves,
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

// Finished implements rdma.Session.
func (c *conn) Finished() (orderly bool) {
	if c.resume.resumer == nil {
		return c.finish()
	}
	if !c.suspend() {
		c.end(c.Endpoint.Err())
	}
	return c.committed // the connection reports its own failure, unless it never began
}

// finish ends every operation that is left, in order. It reports whether either
// side had closed.
func (c *conn) finish() (orderly bool) {
	if c.resume.release != nil {
		c.resume.release()
	}
	c.control.wake()
	c.acceptance.told.Notify()
	c.reportDeclined()
	err := c.usable()
	for r, ok := c.queue.Pop(c.queue.Newest()); ok; r, ok = c.queue.Pop(c.queue.Newest()) {
		r.piece.End(err)
	}
	c.inheritStripes()
	c.operations.Fail(err)
	return c.rx.closed || c.tx.closeAcknowledged || c.acceptance.answer == frameDeclined
}

// usable says why control messages and operations can no longer be sent.
func (c *conn) usable() error {
	switch {
	case c.tx.closing:
		return net.ErrClosed
	case c.rx.closed:
		return c.EndedError(true)
	}
	return c.Err()
}

// sendError says why nothing more can be written, or returns nil.
func (c *conn) sendError() error {
	if err := c.Err(); !c.rx.closed && (err != nil || !c.tx.ending) {
		return err
	}
	return c.EndedError(c.rx.closed)
}

// Domain implements link.Fabric.
func (c *conn) Domain() link.Domain { return onesided.Domain{Device: c.home} }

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

// Withdraw implements link.Fabric.
func (c *conn) Withdraw(op *link.Operation) bool {
	c.Lock()
	defer c.Unlock()
	defer c.transmit() // others may have waited behind it
	return c.operations.Withdraw(op) || slices.ContainsFunc(c.striping.stripes, func(s *stripe) bool { return s.operations.Withdraw(op) })
}
