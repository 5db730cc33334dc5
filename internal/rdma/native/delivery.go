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
	writePause     = 5 * time.Millisecond
)

// A run is a sender's writes since its last pause.
type run struct {
	writes int
	pause  stall
}

// signalWrite reports whether the frame that ends a write must be signaled.
func (c *conn) signalWrite() bool {
	r := &c.tx.run
	if r.writes < signaledWrites && !c.iwarp {
		r.writes++
		return true
	}
	r.writes = signaledWrites + 1
	r.pause.lasted(c, c.tx.posted, writePause)
	return false
}

// checkRun ends a long run of writes that has paused.
func (c *conn) checkRun() {
	tx := &c.tx
	if tx.run.writes > signaledWrites && tx.run.pause.lasted(c, tx.posted, writePause) {
		if tx.run.writes = 0; max(tx.delivered, tx.consumed) < tx.posted {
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
