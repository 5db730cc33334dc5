package lease

import (
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
)

// A Gate is the holder's record of which leases have ended, and of the operations
// that are using each. Its methods never block.
type Gate struct {
	words   *pool.Segment
	shared  bool     // the owner writes the words too
	confirm func(ID) // tells the owner that an ended lease has no operation left
	closing func() bool
	freed   func()
	holds   atomic.Int64 // one until Close, and one for each call or operation
}

// NewGate returns a Gate whose words only this process has. It hears of the end
// of a lease through End, and answers through confirm, which must not block.
// closing reports whether this end has begun to close the connection.
func NewGate(confirm func(ID), closing func() bool) (*Gate, error) {
	words, err := mapWords(func() (*pool.Segment, error) { return pool.Private(wordsSize) })
	if err != nil {
		return nil, err
	}
	g := &Gate{words: words, confirm: confirm, closing: closing, freed: func() {}}
	g.holds.Store(1)
	return g, nil
}

func (g *Gate) hold() bool {
	for n := g.holds.Load(); n > 0; n = g.holds.Load() {
		if g.holds.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// Close frees the Gate once every operation has left. Its creator calls it once.
func (g *Gate) Close() {
	if g.holds.Add(-1) == 0 {
		_ = g.words.Close()
		g.freed()
	}
}

// End marks a lease as ended, and has that confirmed once no operation uses it.
func (g *Gate) End(id ID) {
	if !g.hold() {
		return
	}
	defer g.Close()
	for word := id.word(g.words.Bytes()); ; {
		old := word.Load()
		ended := old | endedMark
		if old&generationMask != id.generation() { // the lease was never used
			ended = id.generation() | endedMark
		}
		if word.CompareAndSwap(old, ended) {
			if ended&countMask == 0 {
				g.confirm(id)
			}
			return
		}
	}
}

// A Pass is one lease at its Gate. Without a Gate it lets everything through,
// since the owner then checks each access.
type Pass struct {
	Gate *Gate
	ID   ID
}

// Enter counts one more operation, unless the lease has ended. Its swap and the
// one that marks the end are on the same word, so one of them sees the other.
func (p Pass) Enter() bool { return p.Gate == nil || p.Gate.enter(p.ID) }

func (g *Gate) enter(id ID) bool {
	if !g.hold() {
		return false
	}
	for word := id.word(g.words.Bytes()); ; {
		old := word.Load()
		entered := old + 1
		switch generation := old & generationMask; {
		case generation < id.generation() && !g.shared: // the lease's first use
			entered = id.generation() + 1
		case generation != id.generation(), old&endedMark != 0:
			g.Close()
			return false
		}
		if word.CompareAndSwap(old, entered) {
			return true
		}
	}
}

// Leave undoes a successful Enter, once the operation can no longer touch the range.
func (p Pass) Leave() {
	if p.Gate != nil {
		p.Gate.leave(p.ID)
	}
}

func (g *Gate) leave(id ID) {
	defer g.Close()
	for word := id.word(g.words.Bytes()); ; {
		old := word.Load()
		if old&generationMask != id.generation() || old&countMask == 0 {
			return // a faulty owner has reused the slot
		}
		if word.CompareAndSwap(old, old-1) {
			if old&(endedMark|countMask) == endedMark|1 {
				g.confirm(id)
			}
			return
		}
	}
}

// Void reports whether the result of an operation that a device has completed
// must be thrown away. An owner that sees the connection close takes every lease
// for unused, while its device may still be answering a read.
func (p Pass) Void() bool { return p.Gate != nil && !p.Gate.shared && p.Gate.closing() }
