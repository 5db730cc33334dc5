package rdma

import (
	"cmp"
	"maps"
	"slices"
)

// Stats describes an engine.
type Stats struct {
	Devices []DeviceStats // those that are open, by name
}

// DeviceStats describes one device. Totals count from its opening.
type DeviceStats struct {
	Name string

	CQs         int
	CQEntries   int // the sizes of the queues
	CQReserved  int // entries that connections hold
	Pollers     int
	QPs         int
	PinnedBytes int64

	WorkRequests uint64 // sends and receives posted
	Completions  uint64
	DriverCalls  uint64 // of the data path: posts, polls and arms
	PostCalls    uint64 // the posts among those
	// RingsPinned counts the windows and staging rings that were pinned for
	// growth, and RingsRefused those that a limit did not allow.
	RingsPinned, RingsRefused uint64

	// Counters are the device's own, of retransmissions and errors.
	Counters map[string]uint64
}

// counts are kept by each connection, so that none contends for them.
type counts struct {
	requests, posts, grown, notGrown uint64
}

func (ep *counts) add(other counts) {
	ep.requests += other.requests
	ep.posts += other.posts
	ep.grown += other.grown
	ep.notGrown += other.notGrown
}

func (ep *Endpoint) readCounts() counts {
	ep.Lock()
	defer ep.Unlock()
	return ep.counts
}

// Stats returns the engine's figures. It opens nothing.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	devices := slices.Collect(maps.Values(e.devices))
	e.mu.Unlock()
	var stats Stats
	for _, d := range devices {
		if d.hold() {
			stats.Devices = append(stats.Devices, d.stats())
			d.users.Done()
		}
	}
	slices.SortFunc(stats.Devices, func(a, b DeviceStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

func (d *Device) stats() DeviceStats {
	d.engine.mu.Lock()
	total, endpoints := d.past, slices.Collect(maps.Keys(d.endpoints))
	d.engine.mu.Unlock()
	for _, ep := range endpoints {
		total.add(ep.readCounts())
	}
	cqs := d.cqs.Stats()
	return DeviceStats{
		Name:         d.Name,
		CQs:          cqs.CQs,
		CQEntries:    cqs.Entries,
		CQReserved:   cqs.Reserved,
		Pollers:      cqs.Pollers,
		QPs:          len(endpoints),
		PinnedBytes:  d.pinned.Load(),
		WorkRequests: total.requests,
		Completions:  cqs.Completions,
		DriverCalls:  total.posts + cqs.Polls + cqs.Arms,
		PostCalls:    total.posts,
		RingsPinned:  total.grown,
		RingsRefused: total.notGrown,
		Counters:     d.handle.Counters(),
	}
}
