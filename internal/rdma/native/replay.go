package native

import (
	"fmt"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
	"github.com/verbline/verbline/internal/roundtrip"
)

// A resume needs no copy of what was sent. The sender's ring keeps every byte
// until the peer reports it consumed, and control messages stay queued until the
// peer has taken them. Two things are kept for it alone: the ring of the window
// before a Switch, and where the bytes of Put are, which skip the ring.

// A formerWindow is the sender's window before the last Switch.
type formerWindow struct {
	window
	ring    []byte
	mapping *rdma.Memory // holds ring, unless that is the base one
}

// A directFrame is the payload of a frame that Put filled, in its send buffer.
// Fewer frames can be undispatched than there are buffers, so it is still there
// if the peer lacks it.
type directFrame struct {
	position uint64
	bytes    []byte
}

// ringAt returns the window that holds a stream position, and its ring.
func (tx *sender) ringAt(position uint64) (window, []byte) {
	if position < tx.start {
		return tx.former.window, tx.former.ring
	}
	return tx.window, tx.ring
}

// salvage copies the bytes of Put to the ring, before the send buffers go away.
func (c *conn) salvage() {
	for i, f := range c.queue.direct {
		if f.bytes != nil && f.position+uint64(len(f.bytes)) > c.tx.consumed {
			w, ring := c.tx.ringAt(f.position)
			copy(ring[w.offset(f.position):], f.bytes)
		}
		c.queue.direct[i] = directFrame{}
	}
}

// dropFormerWindow frees the former ring once the peer has consumed all of it.
func (c *conn) dropFormerWindow() {
	if tx := &c.tx; tx.former.mapping != nil && tx.settled() {
		c.DropWindow(tx.former.mapping, false)
		tx.former = formerWindow{}
	}
}

// interrupt takes back the operations that were posted on a queue pair that has been destroyed.
func (c *conn) interrupt() {
	var pieces []onesided.Piece
	for r, ok := c.queue.Pop(c.queue.Newest()); ok; r, ok = c.queue.Pop(c.queue.Newest()) {
		pieces = append(pieces, r.piece)
	}
	c.operations.Interrupt(pieces)
}

// detach forgets what belonged to a queue pair that has been destroyed. The
// windows keep their places and sizes but lose their keys, so only Data fills them.
func (c *conn) detach() {
	c.interrupt()
	c.inheritStripes()
	tx, rx := &c.tx, &c.rx
	c.DropWindow(tx.growth.staging, false)
	tx.staging, tx.growth, tx.writes, tx.demand.rest = nil, growth{}, 0, 0
	rx.keyed, rx.offer.keyed = false, false
	if rx.offer.stage != offerMade { // the peer's Resume frame says whether it took that one
		c.withdrawOffer()
	}
	c.tail.waiting, c.tail.trips = false, roundtrip.Estimator{}
	c.queue.block, c.keepalive, c.moving = nil, keepalive{}, moving{}
}

// positions returns what this end has received, for its Resume frame.
func (c *conn) positions() positions {
	p := positions{
		received: c.rx.received, epoch: c.epoch,
		controlReceived: c.control.received, controlTaken: c.control.received - uint8(c.control.in.count),
		switchesReceived: c.rx.switches, switchesSent: c.tx.switches,
	}
	for bit, seen := range map[uint8]bool{seenEnd: c.rx.ended, seenClose: c.rx.closed, seenAnswer: c.acceptance.answer != 0} {
		if seen {
			p.seen |= bit
		}
	}
	return p
}

// rewind makes the sender go on from where the peer is. It refuses positions
// that the peer cannot have reached.
func (c *conn) rewind(consumed uint64, p positions) error {
	tx, rx := &c.tx, &c.rx
	lostSwitch := p.switchesReceived != tx.switches
	switch {
	case p.received > tx.posted || consumed > p.received:
		return fmt.Errorf("it claims to have received %d bytes and read %d, of the %d sent", p.received, consumed, tx.posted)
	case lostSwitch && (!tx.unconfirmed || p.switchesReceived+1 != tx.switches || p.received > tx.start), !lostSwitch && p.received < tx.start:
		return fmt.Errorf("it claims to have seen %d changes of window by byte %d", p.switchesReceived, p.received)
	case p.seen&seenEnd != 0 && !tx.ended, p.seen&seenClose != 0 && !tx.closed:
		return fmt.Errorf("it claims to have seen an end that was not sent")
	}
	if err := tx.acknowledge(consumed); err != nil {
		return err
	}
	if err := c.control.rewind(p.controlReceived, p.controlTaken); err != nil {
		return err
	}
	tx.posted, tx.burst, tx.delivered = p.received, p.received, p.received
	c.operations.Arrived(p.received)
	tx.switchDue, tx.unconfirmed = lostSwitch, lostSwitch
	tx.ended, tx.closed = p.seen&seenEnd != 0, p.seen&seenClose != 0
	tx.closeAcknowledged = tx.closed
	c.dropFormerWindow()
	if p.switchesSent == rx.switches {
		c.withdrawOffer()
	}
	if a := &c.acceptance; !c.dialer {
		a.due = a.answer != 0 && p.seen&seenAnswer == 0
	}
	rx.confirmDue, rx.toldHeld = false, -1 // so an Ack tells it again
	if tx.unsent() {
		c.borrowLater()
	}
	return nil
}

// borrowLater gets full-size send buffers for a replay, which no writer may ask for.
func (c *conn) borrowLater() {
	ep := c.Endpoint
	c.Background(func() {}, func() {
		if c.Endpoint == ep {
			c.borrowBlock()
		}
	})
}
