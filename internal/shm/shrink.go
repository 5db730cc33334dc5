//go:build linux

package shm

import (
	"os"
	"time"

	"github.com/verbline/verbline/internal/pool"
)

const (
	// idleAfter is how long a grown ring must carry less than its size before
	// it is given back, and how long a failure to grow is remembered.
	idleAfter = time.Second
	// maxShrinkPause bounds the back-off behind a reader that has stopped reading.
	maxShrinkPause = 4 * time.Second
)

// shrink gives back the writer's rings that the traffic no longer needs.
func (c *conn) shrink() {
	s, g := &c.send, &c.send.growth
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	if !s.lock.TryLock() {
		g.shrinker.Reset(idleAfter)
		return
	}
	defer s.lock.Unlock()
	if !c.loadConsumed() {
		return
	}
	if !s.lent {
		c.seal() // the reader cannot report a record as read while it is open
	}
	size, moved := uint64(len(s.ring)), s.position-g.checked
	g.checked = s.position
	drained := s.position-max(s.freed, s.start) < size/reportsPerLap && c.vacated(0)
	switch {
	case s.tier > 0 && moved < size && drained && !s.lent:
		c.enter(0)
		g.pause = idleAfter / 8 // a parked reader follows at once
	case moved > 0:
		g.pause = idleAfter
	default:
		g.pause = min(2*g.pause, maxShrinkPause)
	}
	mapped := false
	for tier := range g.rings {
		switch ring := &g.rings[tier]; {
		case ring.view == nil || tier == s.tier || s.lent: // a loan that CloseWrite has voided keeps its bytes
		case c.vacated(tier):
			c.giveBack(tier)
		default:
			ring.discardRead(s.freed)
		}
		mapped = mapped || g.rings[tier].view != nil
	}
	if mapped {
		g.shrinker.Reset(g.pause)
	}
}

// giveBack frees a vacated ring's pages, mapping and charge.
func (c *conn) giveBack(tier int) {
	ring := &c.send.growth.rings[tier]
	if ring.view != nil {
		_ = pool.Discard(ring.view) // at worst the pages stay until Close
	}
	c.unmapRing(ring)
}

func (c *conn) unmapRing(ring *senderRing) {
	pool.Unmap(ring.view)
	ring.view, ring.hasPages = nil, false
	c.transport.release(&ring.claim)
}

// discardRead frees the pages of a ring that the writer has left, except for those
// that the reader has yet to pass.
func (r *senderRing) discardRead(consumed uint64) {
	size, unread := len(r.view), r.endPosition-consumed
	if unread >= uint64(size) {
		return
	}
	r.hasPages = false
	pageSize := os.Getpagesize()
	from := (r.endOffset + pageSize - 1) / pageSize * pageSize
	to := (r.endOffset + size - int(unread)) / pageSize * pageSize
	if stop := min(to, size); from < stop {
		_ = pool.Discard(r.view[from:stop])
	}
	if to > size {
		_ = pool.Discard(r.view[:to-size])
	}
}

// followWriter runs on a timer while the reader has a grown ring mapped. A program
// that is not reading, such as a pool of idle connections, would never reach the
// switch that lets both ends unmap the ring. So followWriter passes the records
// that carry no data.
func (c *conn) followWriter() {
	r := &c.recv
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	if r.lock.TryLock() {
		defer r.lock.Unlock()
		if _, _ = c.Peek(); r.view == nil { // the program's next Peek gets the same answer
			return
		}
	}
	r.follower.Reset(idleAfter)
}
