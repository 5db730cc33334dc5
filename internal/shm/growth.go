//go:build linux

package shm

import (
	"math"
	"os"
	"time"

	"github.com/verbline/verbline/internal/pool"
)

const (
	// idleAfter is how long a grown ring must carry less than its size before
	// it is given back, and how long a failure to grow is remembered.
	idleAfter = time.Second
	// maxShrinkPause bounds the back-off behind a reader that has stopped reading.
	maxShrinkPause = time.Minute

	// A direction that moves busyBytes within busyTime in records of busyRecord
	// or more grows even if its ring is never full. In a small ring, each line
	// that the writer fills is still in the reader's cache, and must be won back.
	busyRecord = 1 << 10
	busyBytes  = 2 << 20
	busyTime   = 10 * time.Millisecond
)

// growth is a sender's account of its larger rings. The segment spans them
// from the start, so growing passes no descriptor and maps nothing: it only
// gives a ring its pages, which cannot fail at the reader.
type growth struct {
	claims [tiers]claim  // of each ring that has pages, but the first
	left   [tiers]cursor // just past the last record in each ring that was left

	sampled   uint64 // the position at which busy last read the clock
	sampledAt time.Time

	failed  time.Time
	timer   *time.Timer // runs shrink while any ring is claimed
	pause   time.Duration
	checked uint64 // the position at the last call of shrink
}

// grow moves to the smallest ring that holds a write of n bytes twice over, if it can.
func (c *conn) grow(n int) {
	for 2*min(n, ringSizes[tiers-1]) > len(c.send.ring) && c.growOnce() { //nolint:revive // growOnce does the work
	}
}

func (c *conn) busy() bool {
	s, g := &c.send, &c.send.growth
	if s.position-g.sampled < busyBytes {
		return false
	}
	before := g.sampledAt
	g.sampled, g.sampledAt = s.position, time.Now()
	return g.sampledAt.Sub(before) < busyTime
}

// growOnce moves to the next larger ring, and reports whether it could.
func (c *conn) growOnce() bool {
	s, g := &c.send, &c.send.growth
	next := s.tier + 1
	if next == tiers || !g.failed.IsZero() && time.Since(g.failed) < idleAfter || !c.vacated(next) {
		return false
	}
	if g.claims[next].bytes == 0 {
		var err error
		if g.claims[next], err = c.transport.claim(c.tenant, ringSizes[next]); err != nil {
			g.failed = time.Now()
			return false
		}
	}
	if pool.Populate(s.rings[next]) != nil {
		c.giveBack(next)
		g.failed = time.Now()
		return false
	}
	g.failed = time.Time{}
	c.enter(next)
	g.pause, g.checked = idleAfter, s.position
	if g.timer == nil {
		g.timer = time.AfterFunc(math.MaxInt64, c.shrink)
	}
	g.timer.Reset(idleAfter)
	return true
}

// vacated reports whether the reader is done with a ring that the writer has left.
func (c *conn) vacated(tier int) bool {
	end := c.send.growth.left[tier].position
	return c.send.freed >= end || c.loadConsumed() && c.send.freed >= end
}

// enter switches to a vacated ring.
func (c *conn) enter(tier int) {
	s := &c.send
	last := s.cursor
	last.advance(recordAlign)
	s.growth.left[s.tier] = last
	s.tier, s.start, s.piece = tier, last.position, pieceSize(tier)
	c.control(kindSwitch, tier, cursor{s.rings[tier], 0, last.position})
}

// pieceSize is small enough that a ring which the reader has emptied always
// has room for one piece and a wrap, whatever the reader has yet to report.
func pieceSize(tier int) int { return min(ringSizes[tier]*3/8, maxPayload) }

// shrink gives back the rings that the traffic no longer needs.
func (c *conn) shrink() {
	s, g := &c.send, &c.send.growth
	if !s.lock.TryLock() {
		c.shrinkLater(idleAfter)
		return
	}
	defer s.lock.Unlock()
	if c.closed.Load() || !c.loadConsumed() {
		return
	}
	size := uint64(len(s.ring))
	moved := s.position - g.checked
	g.checked = s.position
	drained := s.position-max(s.freed, s.start) < size/reportsPerLap && c.vacated(0)
	if s.tier > 0 && moved < size && drained && !s.lent && !s.ended {
		c.enter(0)
		g.pause = idleAfter / 8 // a parked reader follows at once
	} else if moved > 0 {
		g.pause = idleAfter
	} else {
		g.pause = min(2*g.pause, maxShrinkPause)
	}
	claimed := false
	for tier := 1; tier < tiers; tier++ {
		switch {
		case g.claims[tier].bytes == 0:
		case tier != s.tier && c.vacated(tier):
			c.giveBack(tier)
		case tier != s.tier:
			discardRead(g.left[tier], s.freed)
			claimed = true
		default:
			if s.ended {
				last := s.cursor
				last.advance(recordAlign)
				discardRead(last, s.freed)
			}
			claimed = true
		}
	}
	if claimed {
		c.shrinkLater(g.pause)
	}
}

// shrinkLater needs no lock: the timer is set before the first call of shrink.
func (c *conn) shrinkLater(pause time.Duration) {
	if !c.closed.Load() {
		c.send.growth.timer.Reset(pause)
	}
}

func (c *conn) giveBack(tier int) {
	_ = pool.Discard(c.send.rings[tier]) // at worst the pages stay until Close
	c.transport.release(&c.send.growth.claims[tier])
}

// discardRead frees the pages of a ring that the writer has finished with at
// end, but for those that the reader has yet to pass. A program that is not
// reading never reaches the record that would let the whole ring go.
func discardRead(end cursor, consumed uint64) {
	size := len(end.ring)
	unread := end.position - consumed
	if unread >= uint64(size) {
		return
	}
	pageSize := os.Getpagesize()
	from := (end.offset + pageSize - 1) / pageSize * pageSize
	to := (end.offset + size - int(unread)) / pageSize * pageSize
	if stop := min(to, size); from < stop {
		_ = pool.Discard(end.ring[from:stop])
	}
	if to > size {
		_ = pool.Discard(end.ring[:to-size])
	}
}
