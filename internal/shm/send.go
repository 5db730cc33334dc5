//go:build linux

package shm

import (
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// A sender is the writing end of a lane. Its lock covers all but warm.
type sender struct {
	lock *wait.Mutex // the connection's
	cursor
	room    int // bytes at the cursor that are known to be free and in one piece
	piece   int // the longest payload in this ring
	lent    bool
	ended   bool
	packing bool          // the loan is for an open record
	fence   atomic.Uint32 // for storeHeader
	lane

	closed bool // by Close
	open   openRecord
	tier   int
	start  uint64 // position at which this ring was entered
	freed  uint64 // lane.consumed, as last read and checked

	waiter     wait.Waiter
	growth     growth
	oneWayFrom uint64 // the position past which nothing has come back for a while
	bulk       bulkCopier
	warm       atomic.Int32 // bytes for warmUp, which looks before it takes the lock
}

// Reserve implements link.Link.
func (c *conn) Reserve(want int) ([]byte, error) {
	s := &c.send
	if !c.fits(want) {
		return c.reserveSlowly(want)
	}
	return s.lend(want), nil
}

func (s *sender) lend(n int) []byte {
	s.lent = true
	return s.ring[s.offset+headerSize:][:n:n]
}

// reserveSlowly is Reserve where the room that is known to be free does not serve.
func (c *conn) reserveSlowly(want int) ([]byte, error) {
	s := &c.send
	if err := c.sendError(); err != nil {
		return nil, err
	}
	pack := c.farBehind()
	if room := s.extension(want); pack && room != nil {
		s.lent, s.packing = true, true
		return room, nil
	}
	c.seal()
	n, err := c.makeRoom(want)
	if n == 0 {
		return nil, err
	}
	// The fast paths must stop where packing begins.
	if s.packing = pack; c.extended {
		s.room = max(min(s.room, packAbove-int(s.position-s.freed)), recordSize(n))
	}
	if pack {
		s.room = 0
	}
	return s.lend(n), nil
}

// Commit implements link.Link. Every record goes out at once, so that the
// reader copies one while the writer fills the next.
func (c *conn) Commit(n int, _ bool) error {
	s := &c.send
	switch {
	case n == 0 || s.ended:
	case s.packing:
		c.commitPacked(n)
	default:
		c.commit(n)
	}
	s.lent, s.packing = false, false
	return nil
}

// fits reports whether a record of n bytes can go at the cursor without a wrap, growth or an error.
func (c *conn) fits(n int) bool {
	s := &c.send
	return n <= s.piece && recordSize(n) <= s.room && s.reader.Load()&flagClosed == 0 && !c.down.Load()
}

// commit is the hot path, so what it calls for every record is inlined.
func (c *conn) commit(n int) {
	s := &c.send
	headerWord, word, size := s.headerWord(), header(s.position, kindData, n), recordSize(n)
	s.room -= size
	s.sent.Add(n)
	s.advance(size)
	s.clearNextHeader()
	if s.publish(headerWord, word) {
		c.wakeReader()
	}
	if answered := &c.recv.gauge.answered; !answered.Load() {
		answered.Store(true)
		s.oneWayFrom = s.position + oneWayAfter
	}
	if size >= minWarm {
		s.expectAnother(size)
	}
	if s.position > s.oneWayFrom && size <= floodRecord && s.room >= prefetchLead+size {
		prefetchForWriting(s.ring[s.offset+prefetchLead:][:size])
	}
}

// wakeReader notifies the parked peer. If the peer has parked again when the system call returns,
// the kernel has probably run it in this thread's place, and its next request is here already.
// This end would then never wait, so its next read must give other goroutines a turn.
func (c *conn) wakeReader() {
	reader := c.send.reader
	if c.doorbell.notify(reader); reader.Load()&flagParked != 0 {
		c.recv.turnDue.Store(true)
	}
}

// makeRoom returns how much of want now fits at the cursor, or 0.
func (c *conn) makeRoom(want int) (int, error) {
	s := &c.send
	s.growth.readBuffer, s.growth.retryIn = s.readBuffer.Load(), 0
	if want > s.piece {
		// The ring should hold a write twice over.
		for want > len(s.ring)/2 && c.enlarge() { //nolint:revive // enlarge does the work
		}
	} else if want >= busyRecord && c.busy() {
		c.enlarge()
	}
	for {
		n := min(want, s.piece)
		size, toEnd := recordSize(n), len(s.ring)-s.offset
		need := size
		if size > toEnd {
			if n < want && toEnd >= s.piece/4 {
				// A write that is cut anyway may as well use the rest of the ring.
				n, need = toEnd-headerSize, toEnd
			} else {
				need += toEnd
			}
		}
		if need > s.free() && !c.loadConsumed() {
			return 0, c.sendError()
		}
		if need <= s.free() {
			if need > toEnd {
				c.control(kindWrap, 0, cursor{s.ring, 0, s.position + uint64(toEnd)})
			}
			s.room = min(s.free(), len(s.ring)-s.offset)
			return n, nil
		}
		// Failing to grow may read the reader's progress, which no wait would see again.
		if seen := s.freed; !c.spill() && s.freed == seen {
			return 0, nil
		}
	}
}

// free leaves out room for one header, so that a switch or the end always fits.
func (s *sender) free() int {
	return len(s.ring) - recordAlign - int(s.position-max(s.freed, s.start))
}

// loadConsumed reads the reader's progress, and reports whether it is possible.
func (c *conn) loadConsumed() bool {
	s := &c.send
	consumed := s.consumed.Load()
	if consumed < s.freed || consumed > s.position || consumed%recordAlign != 0 {
		c.fail("it claims to have read up to %d, which is not between %d and %d", consumed, s.freed, s.position)
		return false
	}
	s.freed = consumed
	return true
}

// control sends a record without a payload, and goes on at next.
func (c *conn) control(kind, value int, next cursor) {
	s := &c.send
	headerWord, word := s.headerWord(), header(s.position, kind, value)
	s.cursor, s.room = next, 0
	s.clearNextHeader()
	if s.publish(headerWord, word) {
		c.doorbell.notify(s.reader)
	}
}

// clearNextHeader comes before publish, once the cursor has moved past a record. The
// reader looks at the cursor's header word next, where an earlier lap's payload could
// pass for a header. Reading it is cheaper than always clearing it.
func (s *sender) clearNextHeader() {
	if next := s.headerWord(); next.Load()>>32 == tag(s.position) {
		next.Store(0)
	}
}

// publish stores a header, and reports whether the reader must be woken.
func (s *sender) publish(headerWord *atomic.Uint64, word uint64) (parked bool) {
	sys.RaceRelease()
	// Store, then load: pairs with the reader's arming and second look in park.
	storeHeader(headerWord, word, &s.fence)
	return s.reader.Load()&flagParked != 0
}

// CloseWrite implements link.Link.
func (c *conn) CloseWrite() error {
	s := &c.send
	if s.ended {
		return nil
	}
	s.ended, s.room = true, 0
	sys.RaceRelease()
	if o := &s.open; o.length > 0 {
		// The place of the next header may be on loan, as the open record's extension.
		o.headerWord().Store(header(o.position, kindLast, o.length))
		*o = openRecord{}
	} else {
		s.headerWord().Store(header(s.position, kindEnd, 0))
	}
	c.doorbell.notify(s.reader)
	// The writer has left its ring for good, so shrink may free it.
	s.cursor = cursor{s.small, 0, s.leave()}
	s.tier, s.start = 0, s.position
	return nil
}

func (c *conn) sendError() error {
	switch down := c.down.Load(); {
	case c.send.ended, c.send.reader.Load()&flagClosed != 0 && c.broken.Load() == nil:
		return syscall.EPIPE
	case down:
		return c.failure()
	}
	return nil
}
