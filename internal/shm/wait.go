//go:build linux

package shm

import (
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// Wait implements link.Link. It polls, or has the poller poll, or parks.
func (c *conn) Wait(d link.Direction) {
	if d == link.Send {
		c.awaitRoom()
		c.wasWoken(link.Send, &c.send.waiter)
		return
	}
	r, waiter := &c.recv, &c.recv.forMore
	if c.send.sent.Load() != r.sentAtWait {
		waiter = &r.forAnswer
	}
	parked := c.awaitRecord(waiter)
	if r.turnDue.Load() {
		r.turnDue.Store(false) // the others have had their turn during the wait
	}
	if !c.wasWoken(link.Recv, waiter) {
		if r.sentAtWait = c.send.sent.Load(); parked > 0 {
			waiter.Parked(parked)
		}
	}
}

// wasWoken reports whether Wake has ended the wait, and tells its waiter.
func (c *conn) wasWoken(d link.Direction, waiter *wait.Waiter) bool {
	woken := &c.doorbell.woken[d&1]
	if !woken.Load() {
		return false
	}
	woken.Store(false)
	if waiter == &c.recv.forMore {
		waiter.CutShort()
	} else {
		waiter.Disregard() // the Wake may be left over from a deadline that ended no wait
	}
	return true
}

// poll looks for news without parking, and reports whether it found any. The caller polls
// alone, unless the process is crowded or becomes so meanwhile. Then a shared poller does.
func poll(alone, shared func() bool) bool {
	return !wait.Crowded() && alone() || wait.Crowded() && shared()
}

func (c *conn) awaitRoom() {
	s, g := &c.send, &c.send.growth
	if s.closed { // so the wait is for acceptance, which the poller cannot see
		c.doorbell.park(link.Send)
		return
	}
	if poll(func() bool { return s.waiter.Spin(c.sendable) }, func() bool { return c.delegate(link.Send) }) {
		return
	}
	if g.retryIn > 0 {
		if g.retry == nil {
			g.retry = time.AfterFunc(time.Hour, func() { c.Wake(link.Send) })
		}
		g.retry.Reset(g.retryIn)
		defer g.retry.Stop()
	}
	c.doorbell.park(link.Send)
}

// awaitRecord returns how long it was parked.
func (c *conn) awaitRecord(waiter *wait.Waiter) time.Duration {
	if r := &c.recv; r.unusual && (r.ended || r.partial && c.moveView() != nil) {
		return 0 // the next Peek reports that
	}
	if poll(func() bool { return c.letWriterLead() || c.pollRecord(waiter) }, func() bool { return c.delegate(link.Recv) }) {
		return 0
	}
	start := time.Now()
	c.doorbell.park(link.Recv)
	return max(time.Since(start), 1)
}

// answerIsNear reports whether this end has written since its last wait, and answers have
// been coming within a few polls. If so, it also prepares for the poll, as awaitRecord does:
// it keeps the flood gauge up to date, and warms up the lines of the next write.
func (c *conn) answerIsNear() bool {
	r := &c.recv
	if c.send.sent.Load() == r.sentAtWait || !r.forAnswer.Prompt() || c.doorbell.woken[link.Recv].Load() {
		return false
	}
	if c.letWriterLead(); c.send.warm.Load() != 0 {
		c.warmUp()
	}
	return true
}

// pollRecord polls for the next record, and reports whether there is news.
func (c *conn) pollRecord(waiter *wait.Waiter) bool {
	if c.send.warm.Load() != 0 {
		c.warmUp()
	}
	r := &c.recv
	headerWord := r.headerWord()
	seen := headerWord.Load()
	return r.isNews(seen) || waiter.SpinOn(headerWord, seen, c.receivable)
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

// sendable reports whether a Reserve that found no room should try again. After
// Close, it reports whether the link has been accepted or refused.
func (c *conn) sendable() bool {
	s := &c.send
	switch {
	case c.doorbell.woken[link.Send].Load() || c.down.Load():
		return true
	case s.closed:
		return c.Accepted()
	}
	return s.consumed.Load() != s.freed || s.readBuffer.Load() != s.growth.readBuffer || s.reader.Load()&flagClosed != 0
}

// receivable reports whether a Peek that found nothing should try again.
func (c *conn) receivable() bool {
	r := &c.recv
	return r.isNews(r.headerWord().Load()) || c.doorbell.woken[link.Recv].Load() || c.down.Load()
}

// isNews reports whether the word at the cursor is a header that the reader has yet to act on.
func (r *receiver) isNews(word uint64) bool {
	return word>>32 == tag(r.position) && word != r.exhausted
}
