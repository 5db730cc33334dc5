//go:build linux

package shm

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// Wait implements link.Link. It polls, or has the poller poll, or parks.
func (c *conn) Wait(d link.Direction) {
	ready, waiter := false, &c.recv.waiter
	if d == link.Send {
		waiter = &c.send.waiter
		ready = !wait.Crowded() && waiter.Spin(c.sendable)
	} else {
		ready = !wait.Crowded() && (c.dropBack() || c.pollRecord())
	}
	if !ready && (!wait.Crowded() || !c.delegate(d)) {
		c.doorbell.park(d)
	}
	if woken := &c.doorbell.woken[d&1]; woken.Load() {
		woken.Store(false)
		waiter.Disregard()
	}
}

// pollRecord polls for the next record, and reports whether there is news.
func (c *conn) pollRecord() bool {
	if c.send.warm.Load() != 0 {
		c.warmUp()
	}
	r := &c.recv
	headerWord := r.headerWord()
	seen := headerWord.Load()
	return seen>>32 == tag(r.position) || r.waiter.SpinOn(headerWord, seen, c.receivable)
}

// delegate leaves the polling to the poller, and reports whether there is news. The
// poller reads the one word that the peer's progress changes; all other news
// comes through doorbell.wake.
func (c *conn) delegate(d link.Direction) bool {
	waitSlot, ready := &c.doorbell.waitSlots[d], c.doorbell.sleepers[d].ready
	if d == link.Send {
		return c.poller.Wait(waitSlot, c.send.consumed, c.send.freed, ready)
	}
	headerWord := c.recv.headerWord()
	return c.poller.Wait(waitSlot, headerWord, headerWord.Load(), ready)
}

// Wake implements link.Link.
func (c *conn) Wake(d link.Direction) { c.doorbell.wake(d) }

// sendable reports whether a Reserve that found no room should try again.
func (c *conn) sendable() bool {
	s := &c.send
	return s.consumed.Load() != s.freed || s.reader.Load()&flagClosed != 0 || c.doorbell.woken[link.Send].Load() || c.down.Load()
}

// receivable reports whether a Peek that found nothing should try again.
func (c *conn) receivable() bool {
	r := &c.recv
	return r.headerWord().Load()>>32 == tag(r.position) || c.doorbell.woken[link.Recv].Load() || c.down.Load()
}
