package cqpool

// Stats describes a pool.
type Stats struct {
	// What it holds now.
	CQs      int
	Entries  int // the sizes of the queues
	Reserved int // entries that slots hold
	Slots    int
	Pollers  int

	// What it has done since New.
	Completions uint64
	Polls       uint64 // calls of CQ.Poll
	Arms        uint64 // calls of CQ.Arm
	Wakeups     uint64 // notifications that a poller served
	Resizes     uint64
}

// Stats returns the pool's figures. It works after Close.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.retired
	for _, sh := range p.shards {
		if !sh.broken.Load() {
			stats.Pollers++
		}
		stats.Slots += sh.slots
		for _, q := range sh.queues {
			stats.CQs++
			stats.Entries += int(q.size.Load())
			stats.Reserved += q.reserved
			q.addCounts(&stats)
		}
	}
	return stats
}

func (q *queue) addCounts(to *Stats) {
	q.mu.Lock()
	defer q.mu.Unlock()
	to.Completions += q.counts.completions
	to.Polls += q.counts.polls
	to.Arms += q.counts.arms
	to.Wakeups += q.counts.wakeups
}
