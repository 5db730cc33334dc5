package native

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// declineWait bounds the wait for a dialer to acknowledge a Declined frame. It
// outlasts one retransmission at the default ACK timeout.
const declineWait = time.Second

// acceptance is whether the listener's program has taken the connection. A dialer
// that is told "never" can dial again, since nothing that it wrote has been read.
type acceptance struct {
	accepted atomic.Bool // on the dialer; read without the lock
	answer   frameKind   // frameAccepted or frameDeclined, once decided or received
	due      bool        // the listener has yet to send answer
	told     wait.Signal // the dialer has the Declined frame, or never will
	notify   func()      // the dialer's Owner.NotAccepted, until it is called or Reset
}

// Bind implements link.Link.
func (c *conn) Bind(owner link.Owner) {
	c.Lock()
	defer c.Unlock()
	if c.dialer {
		c.acceptance.notify = owner.NotAccepted
		c.reportDeclined()
	} else {
		c.answer(frameAccepted)
	}
}

// Accepted implements link.Link.
func (c *conn) Accepted() bool { return !c.extended || !c.dialer || c.acceptance.accepted.Load() }

// answer tells the dialer the listener's decision, unless there has been one.
func (c *conn) answer(kind frameKind) bool {
	a := &c.acceptance
	if a.answer != 0 {
		return false
	}
	a.answer, a.due = kind, true
	c.transmit()
	return true
}

// answered takes the listener's decision.
func (c *conn) answered(kind frameKind) error {
	a := &c.acceptance
	if !c.dialer || !c.extended || a.answer != 0 {
		return errors.New("it accepted or declined the connection out of turn")
	}
	if a.answer = kind; kind == frameDeclined {
		c.NotAccepted()
	} else {
		a.accepted.Store(true)
		c.Notify(link.Send)
	}
	return nil
}

// reportDeclined tells the owner of a declined link, once its calls fail.
func (c *conn) reportDeclined() {
	if a := &c.acceptance; a.answer == frameDeclined && a.notify != nil && c.Err() != nil {
		go a.notify() // it may call the link, whose lock is held here
		a.notify = nil
	}
}

// Reset implements link.Link. A listener's link that was never bound first
// declines, even if its set-up is still under way.
func (c *conn) Reset() {
	c.Lock()
	c.acceptance.notify = nil
	declining := !c.dialer && (c.extended || !c.agreed) && c.Fault() == nil && c.answer(frameDeclined)
	c.Unlock()
	if declining {
		limit, cancel := context.WithTimeout(context.Background(), declineWait)
		defer cancel()
		_ = c.acceptance.told.Wait(limit) // a dialer that was not told sees a plain reset
	}
	c.Lock()
	ep, resumable := c.Endpoint, c.resume.resumer != nil
	if !resumable {
		c.protocol.Resumer = nil // set-up may still be under way
	}
	c.Unlock()
	if resumable {
		c.resetResumable()
	} else {
		ep.Reset()
	}
}
