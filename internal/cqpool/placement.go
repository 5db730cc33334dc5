package cqpool

import "slices"

// ownQueues is how many connections get a shard each, so that they share no
// lock. With each further ownQueues shards, every shard takes one more
// connection before another is started.
const ownQueues = 8

// pickShard returns the index of the shard for a new slot, given how many
// each one holds, or len(loads) if one should be started.
func pickShard(loads []int, limit int) int {
	if len(loads) == 0 {
		return 0
	}
	least := slices.Min(loads)
	if least > len(loads)/ownQueues && len(loads) < limit {
		return len(loads)
	}
	return slices.Index(loads, least)
}

// A fill says how much of a queue is taken.
type fill struct{ size, reserved int }

// sizing is what decides the sizes of a device's queues.
type sizing struct {
	initial, largest int
	resizable        bool
}

// pickQueue returns the first queue with room for entries, else the first that
// can grow enough, and the size that it must have. The index is -1 if there is
// neither. Taking the first lets later queues run empty and be given back.
func (z sizing) pickQueue(queues []fill, entries int) (index, size int) {
	for i, q := range queues {
		if entries <= q.size-q.reserved {
			return i, q.size
		}
	}
	if z.resizable {
		for i, q := range queues {
			if entries <= z.largest-q.reserved {
				return i, min(max(2*q.size, q.reserved+entries), z.largest)
			}
		}
	}
	return -1, 0
}

// newSize returns the size of a queue that is created to hold entries.
func (z sizing) newSize(entries int) int {
	return min(max(z.initial, entries), z.largest)
}
