package native

import (
	"time"

	"github.com/verbline/verbline/internal/link"
)

// Only a signaled request tells the sender that bytes were delivered, and Close
// must know that even if the peer has fallen silent since. So after each pause
// the first writes are all signaled. A longer run of writes saves those
// completions, and a probe follows its last write. On iWARP only a probe tells.
const (
	signaledWrites = 64
	// A run that has saved provenRun completions is likely to go on after a pause.
	// So then only resumingWrites are signaled.
	provenRun      = 32
	resumingWrites = 2
	writePause     = 5 * time.Millisecond
)

// slowAnswer decides whether a timer is stopped once it has nothing left to watch.
// A timer that fires wakes the process, which costs about as much as a message.
// Among quick answers that is nothing, and setting it for each would cost more.
const slowAnswer = 100 * time.Microsecond

// A run is a sender's writes since the last pause that it noticed. It notices no
// pause between signaled writes, because no timer runs then.
type run struct {
	writes int
	grown  bool // an unsignaled write is queued
	pause  stall
	timed  time.Time // when pause's timer was set, until the peer has next read everything
	rested time.Time // when that timer was stopped, until the next write
}

// signalWrite reports whether the frame that ends a write must be signaled.
func (c *conn) signalWrite() bool {
	r := &c.tx.run
	if !r.rested.IsZero() {
		if time.Since(r.rested) >= c.patience(writePause) {
			r.end()
		}
		r.rested = time.Time{}
	}
	if r.writes < signaledWrites && !c.iwarp {
		r.writes++
		return true
	}
	r.writes, r.grown = min(max(r.writes, signaledWrites)+1, signaledWrites+provenRun), true
	return false
}

// end starts the count again after a pause.
func (r *run) end() {
	if r.writes == signaledWrites+provenRun {
		r.writes = signaledWrites - resumingWrites
	} else {
		r.writes = 0
	}
}

// post posts what is queued, and only then sets the timers that watch it, since
// setting one can take a system call.
func (c *conn) post() {
	c.PostSends()
	c.watchTail()
	if r := &c.tx.run; r.grown {
		r.grown = false
		c.runPaused()
	}
}

// runPaused reports whether nothing has been written for writePause, and otherwise keeps watch.
func (c *conn) runPaused() bool {
	r := &c.tx.run
	if !r.pause.timing {
		r.timed = time.Now()
	}
	return r.pause.lasted(c, c.tx.posted, c.patience(writePause))
}

// allRead notes that the peer has read every write, so that no probe need follow them.
func (r *run) allRead() {
	if r.timed.IsZero() {
		return
	}
	if now := time.Now(); now.Sub(r.timed) > slowAnswer && r.pause.stop() {
		r.rested = now
	}
	r.timed = time.Time{}
}

// checkRun ends a long run of writes that has paused.
func (c *conn) checkRun() {
	tx := &c.tx
	if tx.run.writes > signaledWrites && tx.run.rested.IsZero() && c.runPaused() {
		if tx.run.end(); max(tx.delivered, tx.consumed) < tx.posted {
			c.keepalive.due = true // even behind one that is outstanding, which covers less
		}
	}
}

// arrived records that the peer's device has all that was posted up to r.
func (c *conn) arrived(r request) {
	c.Heard()
	tx := &c.tx
	if tx.closing && (r.last || r.through != tx.delivered) {
		c.Notify(link.Send)
	}
	tx.delivered = max(tx.delivered, r.through)
	if r.last {
		tx.closeAcknowledged = true
		c.acceptance.told.Notify()
	}
}

// Delivery implements link.Link.
func (c *conn) Delivery() link.Delivery {
	c.Lock()
	defer c.Unlock()
	tx := &c.tx
	d := link.Delivery{Done: tx.closeAcknowledged || c.Err() != nil}
	if !c.rx.closed {
		d.Pending = int(tx.committed-max(tx.delivered, tx.consumed)) + tx.overflow.length
	}
	if !d.Done && c.Ready() {
		if !tx.closed { // or else the Close frame is the probe
			c.probe()
			c.transmit()
		}
		d.Silence = c.Silence()
	} else if !d.Done && c.resume.cause != nil {
		d.Silence = time.Since(c.resume.since) + c.resume.silent
	}
	if d.Pending > 0 {
		d.Err = c.Err()
	}
	return d
}
