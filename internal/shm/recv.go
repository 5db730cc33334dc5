//go:build linux

package shm

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// reportsPerLap is how often the reader tells the writer of its progress.
// Telling it for every record would cost a cache line each time.
const reportsPerLap = 16

// A receiver is the reading end of a lane. Its lock covers all but turnDue and the gauge.
type receiver struct {
	cursor          // its ring is only a part of the tier's ring if partial is set
	unread   []byte // of the record at the cursor
	size     int    // of that record
	reportAt uint64 // position at which to store lane.consumed next
	// lastLength is what Get last read from a header, before any check.
	lastLength uint64
	// unusual turns the fast paths off. It is set while ended, partial or taken is.
	unusual bool
	// turnDue makes the next Peek that finds a record yield to other goroutines first. wakeReader sets it.
	turnDue atomic.Bool
	lane

	ended bool
	// Of a record that was found open: how many bytes have been lent, and its
	// header once they have all been read.
	taken     int
	exhausted uint64

	tier     int
	start    uint64 // position at which this ring was entered
	view     []byte // this end's mapping of a grown ring, or nil
	viewAt   int    // where view begins in that ring
	partial  bool   // view does not cover the whole ring
	follower *time.Timer
	lock     *wait.Mutex // the connection's

	// A wait that follows a write differs from one that does not. net/http's server, for
	// one, waits for the next request after it writes, and for nothing while its handler runs.
	forAnswer, forMore wait.Waiter
	sentAtWait         uint64 // the bytes that this end had sent when its last wait ended

	_     [wordSpacing]byte // the sender reads the gauge for every record
	gauge floodGauge
}

// Peek implements link.Link.
func (c *conn) Peek() ([]byte, error) {
	r := &c.recv
	if len(r.unread) > 0 {
		return r.unread, nil
	}
	if r.turnDue.Load() && r.turnDue.Swap(false) && c.receivable() {
		wait.GiveTurn()
	}
	// Read before the header: whatever a peer wrote before it went is then seen.
	if !c.down.Load() && !r.unusual {
		word := r.headerWord().Load()
		if word>>32 != tag(r.position) {
			return nil, nil
		}
		if r.lend(uint32(word)) { // which is huge for any kind but data
			return r.unread, nil
		}
	}
	return c.peekSlowly()
}

// lend makes unread the bytes of the record at the cursor that have not been taken,
// if there are any and its length keeps it inside the ring.
func (r *receiver) lend(length uint32) bool {
	start := r.offset + headerSize
	if length <= uint32(r.taken) || length > uint32(len(r.ring)-start) {
		return false
	}
	sys.RaceAcquire()
	end := start + int(length)
	r.unread, r.size = r.ring[start+r.taken:end:end], recordSize(int(length))
	return true
}

// peekSlowly is Peek for everything but a plain record on a healthy link.
func (c *conn) peekSlowly() ([]byte, error) {
	r := &c.recv
	defer func() { r.unusual = r.ended || r.partial || r.taken > 0 }()
	// The bound keeps a peer that sends only control records from holding the
	// caller past its deadline. An honest one sends fewer in a row.
	for range 12 {
		if r.ended {
			return nil, io.EOF
		}
		down := c.down.Load()
		if c.broken.Load() != nil {
			return nil, c.failure()
		}
		if r.partial {
			if err := c.moveView(); err != nil {
				return nil, err
			}
		}
		word := r.headerWord().Load()
		if word>>32 != tag(r.position) || word == r.exhausted {
			if down {
				return nil, c.failure()
			}
			break
		}
		if c.interpret(word); len(r.unread) > 0 {
			return r.unread, nil
		}
	}
	return nil, nil
}

// interpret acts on the header at the cursor.
func (c *conn) interpret(word uint64) {
	r := &c.recv
	kind, value := uint32(word)>>kindShift, int(word&valueMask)
	open, size := (kind == kindOpen || kind == kindLast) && c.extended, ringSize(r.tier)
	switch {
	case (open || kind == kindData) && r.lend(uint32(value)):
		if open || r.taken > 0 {
			r.taken = value
		}
	case r.taken > 0 && r.taken == value && kind == kindLast:
		r.position += uint64(r.size)
		c.end()
	case r.taken > 0 && r.taken == value && open:
		r.exhausted = word
	case r.taken > 0 && r.taken == value && kind == kindData:
		r.taken, r.exhausted = 0, 0
		c.pass()
	case r.taken > 0:
		c.fail("it changed an open record of %d bytes to kind %d and length %d", r.taken, kind, value)
	case kind == kindWrap && r.ringOffset() > 0:
		r.position, r.offset = r.position+uint64(size-r.ringOffset()), 0
		c.report()
	case kind == kindSwitch && value < c.tiers():
		c.leaveRing(value)
		c.report()
	case kind == kindEnd:
		c.end()
	default:
		c.fail("it sent a record of kind %d and length %d at offset %d in a ring of %d bytes", kind, value, r.ringOffset(), size)
	}
}

// end passes the end of the stream.
func (c *conn) end() {
	sys.RaceAcquire()
	c.leaveRing(0)
	if c.recv.ended = true; c.extended { // a version 1 writer does not count the end's position
		c.report()
	}
}

// Release implements link.Link.
func (c *conn) Release(n int) {
	r := &c.recv
	if r.read.Add(n); n < len(r.unread) {
		r.unread = r.unread[n:]
		return
	}
	if r.unread = r.unread[:0]; n > 0 && r.taken == 0 {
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
	r.reportAt = r.position + uint64(ringSize(r.tier)/reportsPerLap)
	// Store, then load: pairs with the writer's arming and second look in park.
	r.consumed.Store(r.position)
	if r.writer.Load()&flagParked != 0 {
		c.doorbell.notify(r.writer)
	}
}
