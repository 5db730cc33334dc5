package mesh

import (
	"fmt"
	"math"

	"github.com/verbline/verbline/internal/units"
)

const (
	// MaxProcs is the most processes on one segment. Their queues grow with
	// the square: this many take 18 GiB.
	MaxProcs = 4096
	// MaxMessage is the size of the largest message.
	MaxMessage = 1 << 30

	line = 64   // bytes in a cache line
	page = 4096 // a constant, so that a plan is the same on every machine

	stateBytes = 2 * line // a process's own words
	queueWords = 2 * line // a line for the sender's words and one for the receiver's

	// A process's queues share queueBudget, within these bounds on each ring.
	queueBudget = 448 << 10
	minRing     = 1 << 10
	maxRing     = 32 << 10

	eagerBuffers    = 32
	fragmentBuffers = 6
)

// A Plan is the layout of a segment, and so its size. Each process gets the
// same share: its state, a queue to every process, and buffers for pieces that
// are too large for a queue. NewPlan makes one.
type Plan struct {
	Procs       int
	EagerLimit  int
	MaxFragSize int
}

// An Item is one line of a plan: Count things of Size bytes each.
type Item struct {
	Name        string
	Count, Size int64
}

// Bytes returns the item's part of the total.
func (i Item) Bytes() int64 { return i.Count * i.Size }

// NewPlan plans a segment for procs processes.
func NewPlan(procs, eagerLimit, maxFragSize int) (Plan, error) {
	p := Plan{procs, eagerLimit, maxFragSize}
	// These bounds keep every product in Items far inside 64 bits.
	switch {
	case procs < 1 || procs > MaxProcs:
		return Plan{}, fmt.Errorf("a segment serves 1 to %d processes, not %d", MaxProcs, procs)
	case maxFragSize < 1 || maxFragSize > MaxMessage:
		return Plan{}, fmt.Errorf("the maximum fragment size must be from 1 byte to 1 GiB, not %d", maxFragSize)
	case eagerLimit < 0 || eagerLimit > maxFragSize:
		return Plan{}, fmt.Errorf("the eager limit must be from 0 to the maximum fragment size (%d), not %d",
			maxFragSize, eagerLimit)
	case p.Total() > math.MaxInt:
		return Plan{}, fmt.Errorf("a segment of %s overflows this machine's addresses; "+
			"lower VERBLINE_MAX_FRAG_SIZE or VERBLINE_EAGER_LIMIT", units.Bytes(p.Total()))
	}
	return p, nil
}

// Items lists what the segment holds.
func (p Plan) Items() []Item {
	n := int64(p.Procs)
	eager, fragments := p.buffers()
	items := []Item{
		{"process state", n, stateBytes},
		{"queues", n * n, int64(queueWords + p.ring())},
		{"eager buffers", n * int64(eager), int64(roundUp(p.EagerLimit, line))},
		{"fragment buffers", n * int64(fragments), int64(roundUp(p.MaxFragSize, line))},
	}
	// Rings are whole lines, so they leave some of the budget. It stays in the
	// total, or adding a process could shrink the segment.
	spare := n * int64(p.queueArea()-p.Procs*(queueWords+p.ring()))
	used := sum(items) + spare
	return append(items, Item{"padding", 1, spare + roundUp(used, page) - used})
}

// Total returns the segment's size in bytes.
func (p Plan) Total() int64 { return sum(p.Items()) }

// queueArea is the room for one process's queues.
func (p Plan) queueArea() int {
	return min(max(queueBudget, p.Procs*(queueWords+minRing)), p.Procs*(queueWords+maxRing))
}

// ring is the room for records in one queue.
func (p Plan) ring() int { return p.queueArea()/p.Procs/line*line - queueWords }

// inlineLimit is the largest piece that travels inside a ring.
func (p Plan) inlineLimit() int { return p.ring() / 4 }

// buffers returns how many of each kind a process has: none of a kind whose
// pieces all fit in a ring.
func (p Plan) buffers() (eager, fragments int) {
	if p.EagerLimit > p.inlineLimit() {
		eager = eagerBuffers
	}
	if p.MaxFragSize > p.inlineLimit() {
		fragments = fragmentBuffers
	}
	return eager, fragments
}

func sum(items []Item) (total int64) {
	for _, item := range items {
		total += item.Bytes()
	}
	return total
}

func roundUp[N int | int64](n, unit N) N { return (n + unit - 1) / unit * unit }
