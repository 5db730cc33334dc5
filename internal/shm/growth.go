//go:build linux

package shm

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
)

const (
	// defaultBuffer is how many bytes a direction holds while nobody reads, as TCP does.
	defaultBuffer = 4 << 20
	maxBuffer     = 16 << 20
	// Once a program sets one of a direction's two sizes, the other counts as unsetBuffer.
	unsetBuffer = 64 << 10

	// A reader that keeps up needs only one large ring, and is fastest with it. The
	// writer takes further ones once the reader has taken less than stallBytes in stallTime.
	stallBytes = 256 << 10
	stallTime  = 2 * time.Millisecond

	// A direction that moves busyBytes within busyTime in records of busyRecord
	// or more grows even if its ring is never full. In a small ring, each line
	// that the writer fills is still in the reader's cache, and must be won back.
	busyRecord = 1 << 10
	busyBytes  = 2 << 20
	busyTime   = 10 * time.Millisecond
)

// growth is a sender's account of its rings. Growing needs nothing of the peer:
// the segment spans all rings from the start, and the reader maps one when it gets there.
type growth struct {
	rings []senderRing // by tier, up to the highest that has been used

	writeBuffer atomic.Int32 // the size that this end's program has set, or 0
	readBuffer  uint32       // lane.readBuffer, as last read

	sampled   uint64 // the position at which busy last read the clock
	sampledAt time.Time

	fullAt    time.Time // when a large ring was found full
	fullFreed uint64    // how far the reader had got by then
	failedAt  time.Time

	retryIn time.Duration // how soon a writer that has found no room may be able to grow, or 0
	retry   *time.Timer   // wakes it then

	shrinker *time.Timer // runs shrink while any ring is mapped
	pause    time.Duration
	checked  uint64 // the position at the last call of shrink
}

// A senderRing is what the writer knows of one ring.
type senderRing struct {
	view     []byte // nil if it is not mapped, and for the small ring
	claim    claim
	hasPages bool // all of them

	// Just past the last record, from when the writer left the ring.
	endOffset   int
	endPosition uint64
}

// SetBuffer implements link.Link. A direction holds the sum of its writer's and its reader's size.
func (c *conn) SetBuffer(d link.Direction, bytes int) {
	bytes = min(max(bytes, 1), maxBuffer)
	if d == link.Send {
		c.send.growth.writeBuffer.Store(int32(bytes))
		c.Wake(link.Send)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.extended && !c.reset {
		c.recv.readBuffer.Store(uint32(bytes))
		c.doorbell.notify(c.recv.writer)
	}
}

// buffer returns how many bytes the direction should be able to hold.
func (g *growth) buffer() int {
	write, read := int(g.writeBuffer.Load()), int(min(g.readBuffer, maxBuffer))
	if write == 0 && read == 0 {
		return defaultBuffer
	}
	return min(cmp.Or(write, unsetBuffer)+cmp.Or(read, unsetBuffer), maxBuffer)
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

// enlarge moves from the small or the medium ring to a larger one, and reports whether it could.
func (c *conn) enlarge() bool {
	s := &c.send
	if s.tier >= firstLargeTier || s.growth.buffer() <= ringSize(s.tier) {
		return false
	}
	return c.growFrom(s.tier + 1)
}

// spill leaves a ring that is full for one that is free, and reports whether it could.
func (c *conn) spill() bool {
	s, g := &c.send, &c.send.growth
	if s.tier < firstLargeTier {
		return c.enlarge()
	}
	// Records take more room than their bytes: up to packAbove before they are
	// packed, and up to an eighth after that.
	buffer := g.buffer()
	if !c.extended || buffer <= largeRing || s.position-s.freed >= uint64(packAbove+buffer+buffer/8) {
		return false
	}
	now := time.Now()
	if g.fullAt.IsZero() || s.freed-g.fullFreed >= stallBytes {
		g.fullAt, g.fullFreed = now, s.freed
	}
	if left := stallTime - now.Sub(g.fullAt); left > 0 {
		g.retryIn = left
		return false
	}
	return c.growFrom(firstLargeTier)
}

// growFrom moves to the first vacated ring from a tier on, and reports whether it could.
func (c *conn) growFrom(tier int) bool {
	s, g := &c.send, &c.send.growth
	for tier < len(g.rings) && (tier == s.tier || !c.vacated(tier)) {
		tier++
	}
	if tier == c.tiers() || tier >= firstLargeTier && g.buffer() <= mediumRing {
		return false
	}
	if tier == len(g.rings) {
		g.rings = append(g.rings, senderRing{})
	}
	// A failure is remembered for a while, so that writes do not keep paying for it.
	if g.failedAt.IsZero() || time.Since(g.failedAt) >= idleAfter {
		if g.failedAt = (time.Time{}); c.provide(tier) == nil {
			c.enter(tier)
			g.pause, g.checked = idleAfter, s.position
			restart(&g.shrinker, idleAfter, c.shrink)
			return true
		}
		c.giveBack(tier)
		g.failedAt = time.Now()
	}
	g.retryIn = idleAfter
	return false
}

// provide charges and maps a ring and gives it its pages, as far as it lacks those.
func (c *conn) provide(tier int) (err error) {
	ring, size := &c.send.growth.rings[tier], ringSize(tier)
	if ring.hasPages {
		return nil
	}
	if ring.view == nil {
		if ring.claim, err = c.transport.claim(c.tenant, size); err != nil {
			return err
		}
	}
	return sys.Spend(sys.MappingCost(size), func() (err error) {
		if ring.view == nil {
			if ring.view, err = c.segment.View(ringOffset(tier, c.send.index), size); err != nil {
				return err
			}
		}
		err = pool.Populate(ring.view)
		ring.hasPages = err == nil
		return err
	})
}

// vacated reports whether the reader is done with a ring that the writer has left.
func (c *conn) vacated(tier int) bool {
	end := c.send.growth.rings[tier].endPosition
	return c.send.freed >= end || c.loadConsumed() && c.send.freed >= end
}

// enter switches to a vacated ring.
func (c *conn) enter(tier int) {
	s := &c.send
	c.seal()
	ring := s.small
	if tier > 0 {
		ring = s.growth.rings[tier].view
	}
	start := s.leave()
	s.tier, s.start, s.piece = tier, start, pieceSize(tier)
	c.control(kindSwitch, tier, cursor{ring, 0, start})
}

// leave notes that the record without a payload at the cursor is this ring's last.
// It returns the position after that record.
func (s *sender) leave() uint64 {
	last := s.cursor
	last.advance(recordAlign)
	ring := &s.growth.rings[s.tier]
	ring.endOffset, ring.endPosition = last.offset, last.position
	return last.position
}

// pieceSize is small enough that a ring which the reader has emptied always
// has room for one piece and a wrap, whatever the reader has yet to report.
func pieceSize(tier int) int { return min(ringSize(tier)*3/8, maxPayload) }

// restart has f called after d, by a timer that it makes on first use.
func restart(timer **time.Timer, d time.Duration, f func()) {
	if *timer == nil {
		*timer = time.AfterFunc(time.Hour, f) // f may use the timer, so it is stored first
	}
	(*timer).Reset(d)
}
