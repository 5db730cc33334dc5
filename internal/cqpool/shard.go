package cqpool

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/verbline/verbline/internal/verbs"
)

// A shard is a completion channel, the queues that notify it, and its poller.
// It lives as long as it has a queue.
type shard struct {
	channel verbs.CompChannel
	vector  int
	done    chan struct{} // closed when the poller has returned
	// broken is set before the poller fails the shard's queues, and read by
	// admit after a queue is listed, so a new queue cannot escape both.
	broken atomic.Bool

	// Guarded by Pool.mu.
	queues []*queue
	slots  int
}

// startShard starts a shard on a vector that none of live uses, and returns
// its first queue.
func (p *Pool) startShard(live []*shard, entries int) (*queue, error) {
	channel, err := p.device.CreateCompChannel()
	if err != nil {
		return nil, fmt.Errorf("create a completion channel on %s: %w", p.info.Name, err)
	}
	sh := &shard{channel: channel, vector: p.firstVector, done: make(chan struct{})}
	for slices.ContainsFunc(live, func(other *shard) bool { return other.vector == sh.vector }) {
		sh.vector = (sh.vector + 1) % p.vectors
	}
	q, err := p.create(sh, entries)
	if err != nil {
		return nil, errors.Join(err, channel.Close())
	}
	p.shards = append(p.shards, sh)
	go p.runPoller(sh)
	return q, nil
}

// runPoller serves the queues of sh in the order of their notifications. It
// never takes Pool.mu, under which stop waits for it.
func (p *Pool) runPoller(sh *shard) {
	defer close(sh.done)
	err := sh.channel.Watch(func(cq verbs.CQ) bool {
		if q := p.lookup(cq); q != nil {
			q.notified()
		}
		return true
	})
	// After stop, no queue is left to fail.
	p.failShard(sh, fmt.Errorf("wait for completions on %s: %w", p.info.Name, err))
}

func (p *Pool) failShard(sh *shard, err error) {
	sh.broken.Store(true)
	for _, found := range p.byCQ.Range {
		if q := found.(*queue); q.shard == sh {
			q.fail(err)
		}
	}
}

func (sh *shard) stop() error {
	sh.channel.Interrupt()
	<-sh.done
	return sh.channel.Close()
}
