package verbline

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/quota"
)

// Stats is a snapshot of a Node. Its counts start when the Node is opened.
type Stats struct {
	Paths       []PathStats     `json:"paths"` // one for each path, in the order of the constants
	FailedDials uint64          `json:"failed_dials"`
	Fallbacks   []FallbackStats `json:"fallbacks"`
	// SharedBytes is the memory in the buffers of the Node's shared-memory
	// connections.
	SharedBytes   int64                `json:"shared_bytes"`
	Devices       []DeviceStats        `json:"devices"` // the open RDMA devices
	Quota         []QuotaStats         `json:"quota"`   // the Node's group and all below it
	Events        map[EventKind]uint64 `json:"events"`
	DroppedEvents uint64               `json:"dropped_events"` // by all feeds and the log
}

// PathStats counts the connections on one path. Only Dials and Accepts are counted
// for tcp and unix, whose connections are package net's own. A [Conn] is counted
// under the path on which it began, even after it has moved to another.
type PathStats struct {
	Path         Path   `json:"path"`
	Dials        uint64 `json:"dials"`
	Accepts      uint64 `json:"accepts"`
	Open         int    `json:"open"`
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	// SendQueue and RecvQueue are sums over the open connections; see [ConnStats].
	// BlockedWriters counts the connections on which a writer is waiting for room.
	SendQueue      int `json:"send_queue"`
	RecvQueue      int `json:"recv_queue"`
	BlockedWriters int `json:"blocked_writers"`
}

// FallbackStats counts the dials that could not use one path for one reason.
type FallbackStats struct {
	Path   Path   `json:"path"`
	Reason Reason `json:"reason"`
	Count  uint64 `json:"count"`
}

// DeviceStats describes a Node's use of one RDMA device. Each connection has a queue
// pair (QP) on the device, to which it posts work requests. The device reports their
// completions in completion queues (CQs), which connections share and goroutines
// called pollers read. Pinned memory is locked in RAM for the device's use.
type DeviceStats struct {
	Name        string `json:"name"`
	CQs         int    `json:"cqs"`
	CQEntries   int    `json:"cq_entries"`
	CQReserved  int    `json:"cq_reserved"` // entries promised to connections
	Pollers     int    `json:"pollers"`
	QPs         int    `json:"qps"`
	PinnedBytes int64  `json:"pinned_bytes"`

	WorkRequests uint64 `json:"work_requests"`
	Completions  uint64 `json:"completions"`
	DriverCalls  uint64 `json:"driver_calls"` // calls that move data or wait for it; on an adapter, each is a cgo call
	PostCalls    uint64 `json:"post_calls"`   // the driver calls that posted work requests

	// Counters are the device's own counts of retransmissions and errors. They cover
	// every process that uses the device, and their names depend on the vendor.
	Counters map[string]uint64 `json:"counters"`
}

// QuotaStats gives the use and the limits of one quota group.
type QuotaStats struct {
	Group string        `json:"group"` // its path in the tree
	Usage []quota.Usage `json:"usage"`
}

// counts is what a Node counts itself.
type counts struct {
	dials, accepts [len(pathNames)]atomic.Uint64
	failedDials    atomic.Uint64
	closed         [len(pathNames)]struct{ read, written uint64 } // under Node.mu

	mu        sync.Mutex
	fallbacks []FallbackStats
}

func (c *counts) fallback(path Path, reason Reason) {
	c.mu.Lock()
	defer c.mu.Unlock()
	at, found := slices.BinarySearchFunc(c.fallbacks, path, func(f FallbackStats, path Path) int {
		return cmp.Or(cmp.Compare(f.Path, path), cmp.Compare(f.Reason, reason))
	})
	if !found {
		c.fallbacks = slices.Insert(c.fallbacks, at, FallbackStats{Path: path, Reason: reason})
	}
	c.fallbacks[at].Count++
}

// Stats returns a snapshot. It takes time in proportion to the open connections.
func (n *Node) Stats() Stats {
	s := Stats{
		Paths:       n.pathStats(),
		FailedDials: n.counts.failedDials.Load(),
		SharedBytes: n.shm.SharedBytes(),
		Devices:     n.fabric.stats(),
		Quota:       appendQuotaStats(nil, n.Quota()),
	}
	n.counts.mu.Lock()
	s.Fallbacks = slices.Clone(n.counts.fallbacks)
	n.counts.mu.Unlock()
	s.Events, s.DroppedEvents = n.events.totals()
	return s
}

func (n *Node) pathStats() []PathStats {
	n.mu.Lock()
	defer n.mu.Unlock()
	all := make([]PathStats, len(pathNames))
	for p := range all {
		all[p] = PathStats{
			Path: Path(p), Dials: n.counts.dials[p].Load(), Accepts: n.counts.accepts[p].Load(),
			BytesRead: n.counts.closed[p].read, BytesWritten: n.counts.closed[p].written,
		}
	}
	for c := range n.conns {
		p, s := &all[c.path], c.stream.Stats()
		p.Open++
		p.BytesRead += s.Read
		p.BytesWritten += s.Written
		p.SendQueue += s.SendQueue
		p.RecvQueue += s.RecvQueue
		if s.Blocked > 0 {
			p.BlockedWriters++
		}
	}
	return all[PathSHM:]
}

func appendQuotaStats(all []QuotaStats, g *quota.Group) []QuotaStats {
	all = append(all, QuotaStats{Group: g.Path(), Usage: g.Usage()})
	last := ""
	for _, child := range g.Children() {
		// A removed group may linger beside a new one of its name; its use still shows in g's.
		if path := child.Path(); path != last {
			all, last = appendQuotaStats(all, child), path
		}
	}
	return all
}
