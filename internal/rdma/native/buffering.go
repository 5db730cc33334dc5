package native

import (
	"time"

	"github.com/verbline/verbline/internal/link"
)

// A direction holds defaultBuffer bytes that nobody reads, however small its
// window is. When the reader stops, the receiver moves unread bytes from the
// window to its overflow and reports them as consumed. When the receiver does not
// do that, because its process is paused or is an older release, the sender keeps
// further bytes in an overflow of its own. The receiver's Ack frames say how much
// it holds, so that the two together accept no more than the receiver has room for.
const (
	defaultBuffer = 4 << 20
	maxBuffer     = 64 << 20

	readerStall = time.Millisecond      // before the receiver uses its overflow
	peerStall   = 10 * time.Millisecond // before the sender uses its own

	// No Commit in the sender's overflow crosses a multiple of cell, counted from
	// the window's start. So moving a cell at a time to the ring splits none.
	cell = baseWindow / 4
)

// SetBuffer implements link.Link.
func (c *conn) SetBuffer(d link.Direction, bytes int) {
	c.Lock()
	defer c.Unlock()
	if bytes = min(max(bytes, baseWindow), maxBuffer); d == link.Send {
		c.tx.limit = bytes
	} else {
		c.rx.limit = bytes
	}
	c.stallExpired()
}

// stallExpired looks again at everything that waits for a stall.
func (c *conn) stallExpired() {
	c.checkRun()
	c.Notify(link.Send)
	c.Progress()
}

// spill empties a window that blocks the sender, if the reader has stopped.
func (c *conn) spill() {
	rx := &c.rx
	o := &rx.overflow
	unread := int(rx.received - rx.consumed)
	if !rx.crowded() || rx.ended || o.length+max(rx.size, unread) >= rx.limit ||
		!o.stall.lasted(c, rx.consumed-uint64(o.length), c.patience(readerStall)) || rx.lent {
		return
	}
	for data := rx.next(); len(data) > 0; data = rx.next() {
		if len(o.room()) < len(data) {
			o.extend(c.Endpoint, len(data), func() {})
			break
		}
		o.add(copy(o.room(), data))
		rx.consumed += uint64(len(data))
		o.trim(c.Endpoint, true) // an earlier chunk may have been too small
	}
	c.dropReadWindows()
}

// held is what an Ack tells the sender: how much of defaultBuffer it cannot count
// on, beside the bytes that have not been reported consumed.
func (rx *receiver) held() int {
	if rx.overflow.refused {
		return defaultBuffer
	}
	return max(rx.overflow.length+defaultBuffer-rx.limit, 0)
}

// heldDue reports whether the sender should be told of a change in held: at once
// if it has risen, and otherwise in steps.
func (c *conn) heldDue() bool {
	held, told := c.rx.held(), c.rx.toldHeld
	return held != told && c.extended && !c.rx.ended && (held > told || held == 0 || told-held >= minChunk)
}

// overflowRoom lends room in the sender's overflow, if the peer has stopped
// taking bytes and the buffer's limit allows more.
func (c *conn) overflowRoom() []byte {
	tx := &c.tx
	o := &tx.overflow
	end := tx.committed + uint64(o.length)
	allowed := tx.limit - tx.peerHeld - int(end-tx.consumed)
	if allowed <= 0 || !c.Ready() || !o.stall.lasted(c, tx.consumed, c.patience(peerStall)) {
		return nil
	}
	room := o.room()
	if len(room) == 0 {
		o.extend(c.Endpoint, 0, func() { c.Notify(link.Send) })
		return nil
	}
	return room[:min(len(room), allowed, cell-tx.offset(end)%cell)]
}

// refill moves bytes from the sender's overflow to its ring, as far as they
// fit. It lets the ring run empty if a larger window is waiting.
func (c *conn) refill() {
	tx := &c.tx
	o := &tx.overflow
	for o.length > 0 && (tx.growth.stage != growthGranted || !tx.maySwitch()) {
		offset, room := tx.room()
		data := o.first()
		if data = data[:min(len(data), cell-offset%cell)]; len(data) > room {
			return
		}
		tx.commit(copy(tx.ring[offset:], data), false)
		o.remove(len(data))
		o.trim(c.Endpoint, true)
	}
}

// tidyOverflows runs once a second. It unmaps what is not in use, and lets a
// mapping that was refused be tried again.
func (c *conn) tidyOverflows() {
	c.tx.overflow.trim(c.Endpoint, c.tx.lent)
	c.rx.overflow.trim(c.Endpoint, false)
	if c.tx.overflow.refused {
		c.Notify(link.Send)
	}
	c.tx.overflow.refused, c.rx.overflow.refused = false, false
}
