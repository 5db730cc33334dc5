//go:build linux

package shm

import (
	"io"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// reportsPerLap is how often the reader tells the writer of its progress.
// Telling it for every record would cost a cache line each time.
const reportsPerLap = 16

// A receiver is the reading end of a lane. One goroutine at a time uses it.
type receiver struct {
	cursor
	unread   []byte // of the record at the cursor
	size     int    // of that record
	reportAt uint64 // position at which to store lane.consumed next
	ended    bool
	lane

	waiter wait.Waiter
	_      [wordSpacing]byte // the sender reads the gauge for every record
	gauge  floodGauge
}

// Peek implements link.Link.
func (c *conn) Peek() ([]byte, error) {
	r := &c.recv
	if len(r.unread) > 0 {
		return r.unread, nil
	}
	// Read before the header: whatever a peer wrote before it went is then seen.
	down := c.down.Load()
	word := r.headerWord().Load()
	if !down && word>>32 != tag(r.position) && !r.ended {
		return nil, nil
	}
	if !down && r.open(word) {
		return r.unread, nil
	}
	return c.peekControl()
}

// open makes the record with this header the current one, if it holds data
// and lies inside the ring.
func (r *receiver) open(word uint64) bool {
	n, start := uint64(uint32(word)), r.offset+headerSize // n is huge for any other kind
	if n-1 >= uint64(len(r.ring)-start) || r.ended {
		return false
	}
	sys.RaceAcquire()
	end := start + int(n)
	r.unread, r.size = r.ring[start:end:end], recordSize(int(n))
	return true
}

// peekControl is Peek for everything but a plain record on a healthy link.
func (c *conn) peekControl() ([]byte, error) {
	r := &c.recv
	// The bound keeps a peer that sends only control records from holding the
	// caller past its deadline. An honest one sends fewer in a row.
	for range 4 * tiers {
		if r.ended {
			return nil, io.EOF
		}
		down := c.down.Load()
		if c.broken.Load() != nil {
			return nil, c.failure()
		}
		word := r.headerWord().Load()
		if word>>32 != tag(r.position) {
			if down {
				return nil, c.failure()
			}
			break
		}
		if r.open(word) {
			return r.unread, nil
		}
		switch kind, value := uint32(word)>>kindShift, int(word&valueMask); {
		case kind == kindWrap && r.offset > 0:
			r.advance(len(r.ring) - r.offset)
			c.report()
		case kind == kindSwitch && value < tiers:
			r.cursor = cursor{r.rings[value], 0, r.position + recordAlign}
			c.report()
		case kind == kindEnd:
			sys.RaceAcquire()
			r.ended = true
		default:
			c.fail("it sent a record of kind %d and length %d at offset %d in a ring of %d bytes", kind, value, r.offset, len(r.ring))
		}
	}
	return nil, nil
}

// Release implements link.Link.
func (c *conn) Release(n int) {
	r := &c.recv
	if n < len(r.unread) {
		r.unread = r.unread[n:]
		return
	}
	if n > 0 {
		r.unread = r.unread[:0]
		c.pass()
	}
}

// pass moves the cursor past the current record.
func (c *conn) pass() {
	r := &c.recv
	if r.advance(r.size); r.position >= r.reportAt {
		c.report()
	}
}

// report gives the room before the cursor back to the writer.
func (c *conn) report() {
	r := &c.recv
	r.reportAt = r.position + uint64(len(r.ring)/reportsPerLap)
	// Store, then load: pairs with the writer's arming and second look in park.
	r.consumed.Store(r.position)
	if r.writer.Load()&flagParked != 0 {
		r.waiter.ExpectWakeUp()
		c.doorbell.notify(r.writer)
	}
}
