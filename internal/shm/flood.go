//go:build linux

package shm

import (
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/wait"
)

// A flood is records that come one way, as fast as the writer can make them. A
// reader that keeps up with it takes each line from the writer's own cache, or
// even shares it with the writer, and both slow down. So when it finds the ring
// empty, it lets the writer get ahead.
type flood struct {
	sample uint64 // bytes over which the rate is taken
	rate   uint64 // bytes in a microsecond
	lead   time.Duration
}

const floodRecord = 512 + recordAlign // the largest record of a smallFlood

var (
	smallFlood = flood{4 << 10, 200, 6 * time.Microsecond}
	bulkFlood  = flood{4 << 20, 8000, 16 * time.Microsecond} // by then a line has left the writer's cache
)

// A floodGauge belongs to the reader.
type floodGauge struct {
	answered atomic.Bool // the writer of this end sets it: the traffic is not one-way
	flooded  bool
	position uint64 // where the sample began
	since    time.Time
}

// letWriterLead pauses the reader during a flood, and reports whether it then found a record.
func (c *conn) letWriterLead() bool {
	r, g, kind := &c.recv, &c.recv.gauge, &smallFlood
	if r.size > floodRecord {
		kind = &bulkFlood
	}
	if moved := r.position - g.position; moved >= kind.sample {
		now := time.Now()
		g.flooded = !g.answered.Swap(false) && now.Sub(g.since) < time.Duration(moved/kind.rate)*time.Microsecond
		g.position, g.since = r.position, now
	}
	if g.flooded {
		g.flooded = !g.answered.Load() && wait.Idle(kind.lead) && c.receivable()
	}
	return g.flooded
}
