//go:build linux

package shm

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// Wait implements link.Link. It polls, or has the sweeper poll, or parks.
func (c *conn) Wait(d link.Direction) {
	ready, waiter := false, &c.recv.waiter
	if d == link.Send {
		waiter = &c.send.waiter
		ready = !wait.Crowded() && waiter.Spin(c.sendable)
	} else {
		ready = !wait.Crowded() && (c.dropBack() || c.pollRecord())
	}
	if !ready && (!wait.Crowded() || !c.sit(d)) {
		c.bell.park(d)
	}
	if woken := &c.bell.woken[d&1]; woken.Load() {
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
	slot := r.slot()
	seen := slot.Load()
	return seen>>32 == tag(r.position) || r.waiter.SpinOn(slot, seen, c.receivable)
}

// sit leaves the polling to the sweeper, and reports whether there is news. The
// sweeper watches the one word that the peer's progress changes; all other news
// comes through bell.wake.
func (c *conn) sit(d link.Direction) bool {
	seat := &c.bell.seats[d]
	if d == link.Send {
		return c.sweeper.Wait(seat, c.send.consumed, c.send.freed, c.sendable)
	}
	slot := c.recv.slot()
	return c.sweeper.Wait(seat, slot, slot.Load(), c.receivable)
}

// Wake implements link.Link.
func (c *conn) Wake(d link.Direction) { c.bell.wake(d) }

// sendable reports whether a Reserve that found no room should try again.
func (c *conn) sendable() bool {
	s := &c.send
	return s.consumed.Load() != s.freed || s.reader.Load()&flagClosed != 0 || c.bell.woken[link.Send].Load() || c.down.Load()
}

// receivable reports whether a Peek that found nothing should try again.
func (c *conn) receivable() bool {
	r := &c.recv
	return r.slot().Load()>>32 == tag(r.position) || c.bell.woken[link.Recv].Load() || c.down.Load()
}
