package native

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
)

// Received implements rdma.Session.
func (c *conn) Received(frame []byte, _ *verbs.Completion) error {
	h, payload, err := parseFrame(frame)
	if err != nil {
		return err
	}
	if err := c.credits.receive(h.credits); err != nil {
		return err
	}
	if c.committed = true; c.resume.awaiting || h.kind == frameResume {
		return c.resumed(h, payload)
	}
	if h.consumed != c.tx.consumed {
		if err := c.tx.acknowledge(h.consumed); err != nil {
			return err
		}
		if c.tx.consumed == c.tx.posted {
			c.tx.run.allRead()
		}
		c.queue.freeRead(c.tx.consumed)
		c.dropFormerWindow()
		c.Notify(link.Send)
	}
	if err := c.control.peerTook(h.taken); err != nil {
		return err
	}
	rx := &c.rx
	switch {
	case h.kind == frameAck && (h.length != 0 || len(payload) > 0) && !c.extended:
		return fmt.Errorf("it sent an Ack of length %d", h.length)
	case h.kind == frameAck:
		if c.tx.peerUnread = 0; len(payload) > 0 {
			c.tx.peerUnread = int(min(order.Uint32(payload), 2*maxBuffer))
		}
		if held := int(min(h.length, maxBuffer)); held != c.tx.peerHeld {
			if held > c.tx.peerHeld && c.tx.staging != nil {
				c.tx.demand.rest = idlePeriods // a larger window would not help a reader that has stopped
			}
			c.tx.peerHeld = held
			c.Notify(link.Send)
		}
		return nil
	case h.kind > frameResume:
		return c.receivedMoving(h, payload)
	case rx.closed:
		return fmt.Errorf("it sent a frame of kind %d after closing", h.kind)
	case h.kind == frameAccepted, h.kind == frameDeclined:
		return c.answered(h.kind)
	case h.kind == frameControl:
		return c.control.arrived(payload)
	case h.kind == frameOffer:
		return c.offered(h.length, parseKey(payload))
	case h.kind == frameClose:
		rx.closed = true
		c.endStripes()
		c.Notify(link.Send)
		c.control.wake()
		return c.streamEnded()
	case rx.ended:
		return fmt.Errorf("it sent a frame of kind %d after the end of its stream", h.kind)
	case h.kind == frameEnd:
		return c.streamEnded()
	case h.kind == frameAsk:
		return c.asked(h.length)
	case h.kind == frameSwitch:
		return c.switched(h.length)
	case h.kind == frameWritten && !rx.keyed:
		return errors.New("it claims to have written to a window that it has no key for")
	}
	offset, err := rx.accept(h.length, h.partial)
	if err != nil {
		return err
	}
	copy(rx.ring[offset:], payload)
	if !h.partial {
		c.Notify(link.Recv)
	}
	return nil
}

func (c *conn) streamEnded() error {
	rx := &c.rx
	// A peer that answers this side's Close drops what it had left to send.
	if rx.visible != rx.received && !c.tx.closed {
		return errors.New("it ended its stream inside a burst")
	}
	rx.ended = true
	c.Notify(link.Recv)
	c.withdrawOffer()
	c.DropWindow(rx.pinned, true)
	c.dropReadWindows()
	return nil
}
