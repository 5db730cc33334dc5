// Package cqpool shares a device's completion queues among its connections.
//
// A connection reserves its worst case in a queue, so no queue can overrun.
// Queues belong to shards, each with one completion channel and one poller.
// A goroutine that waits for a completion may poll instead of the poller.
package cqpool

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	defaultSize  = 4096
	defaultGrace = 5 * time.Second
)

// Errors of Reserve. ErrClosed also fails the slots that Close finds.
var (
	ErrClosed   = errors.New("the completion queue pool is closed")
	ErrTooLarge = errors.New("reservation exceeds the largest completion queue")
)

// Config tunes a Pool. The zero value works.
type Config struct {
	// Size is the number of entries in a new queue, or the device's maximum
	// if that is less. The default is 4096.
	Size int
	// MaxShards, if set, lowers the limit on shards, which is one for each CPU.
	MaxShards int
	// Grace is how long an empty queue is kept. The default is 5 s.
	Grace time.Duration
	// Quota, if set, pays for the queues. The device is registered with it.
	Quota *quota.Group
}

// A Pool holds the completion queues of one device.
type Pool struct {
	device    verbs.Device
	info      verbs.DeviceInfo
	grace     time.Duration
	quota     *quota.Group
	maxShards int
	// Shards take completion vectors in turn from a random one, so that the
	// processes of a host do not all interrupt one CPU.
	firstVector, vectors int

	// byCQ maps a verbs.CQ to its *queue. It is apart from mu so that a slow
	// resize holds up only its own queue.
	byCQ sync.Map

	mu      sync.Mutex // taken before any queue's
	sizes   sizing
	shards  []*shard
	retired Stats // counts that belong to no present queue
	closed  bool
}

// New returns a pool for device. It creates and starts nothing yet.
func New(device verbs.Device, config Config) *Pool {
	limits := device.Limits()
	return &Pool{
		device:      device,
		info:        device.Info(),
		grace:       cmp.Or(config.Grace, defaultGrace),
		quota:       config.Quota,
		maxShards:   max(1, min(runtime.GOMAXPROCS(0), limits.CompletionVectors, cmp.Or(config.MaxShards, math.MaxInt))),
		firstVector: rand.N(max(1, limits.CompletionVectors)),
		vectors:     max(1, limits.CompletionVectors),
		sizes: sizing{
			initial:   cmp.Or(config.Size, defaultSize),
			largest:   limits.MaxCQEntries,
			resizable: true,
		},
	}
}

// Reserve sets room aside for one queue pair that never has more than entries
// completions outstanding, flushes included. If a limit refuses a new queue
// and no other has room, the error wraps a *quota.LimitError.
func (p *Pool) Reserve(entries int, handler Handler) (*Slot, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return nil, ErrClosed
	case entries < 1:
		return nil, fmt.Errorf("cannot reserve %d completion queue entries: at least 1 is needed", entries)
	case entries > p.sizes.largest:
		return nil, fmt.Errorf("%w: %d entries are needed and %s allows %d; use shallower work queues",
			ErrTooLarge, entries, p.info.Name, p.sizes.largest)
	}
	for {
		q, err := p.place(entries)
		if err != nil {
			return nil, err
		}
		s := &Slot{pool: p, queue: q, handler: handler, entries: entries}
		if q.admit(s) {
			q.reserved += entries
			q.shard.slots++
			q.expiry.Stop()
			return s, nil
		}
		// The queue failed this instant, and place passes over it from now on.
		if q.reserved == 0 {
			return nil, q.failure()
		}
	}
}

// place finds a queue with room. It prefers the shard that pickShard chooses, and
// falls back to any room that the other shards have.
func (p *Pool) place(entries int) (*queue, error) {
	live := slices.DeleteFunc(slices.Clone(p.shards), func(sh *shard) bool { return sh.broken.Load() })
	loads := make([]int, len(live))
	for i, sh := range live {
		loads[i] = sh.slots
	}
	var q *queue
	var err error
	if i := pickShard(loads, p.maxShards); i == len(live) {
		q, err = p.startShard(live, entries)
	} else if q = p.findRoom(live[i], entries); q == nil {
		q, err = p.create(live[i], entries)
	}
	if err == nil {
		return q, nil
	}
	for _, sh := range live {
		if q := p.findRoom(sh, entries); q != nil {
			return q, nil
		}
	}
	return nil, err
}

// findRoom returns a queue of sh that has room or could be given it, or nil.
func (p *Pool) findRoom(sh *shard, entries int) *queue {
	queues := slices.DeleteFunc(slices.Clone(sh.queues), func(q *queue) bool { return q.failure() != nil })
	fills := make([]fill, len(queues))
	for i, q := range queues {
		fills[i] = fill{size: int(q.size.Load()), reserved: q.reserved}
	}
	i, size := p.sizes.pickQueue(fills, entries)
	if i < 0 {
		return nil
	}
	q := queues[i]
	if size == fills[i].size {
		return q
	}
	// A provider may hold its spinlock throughout. Pollers wait for q.mu instead.
	q.mu.Lock()
	err := q.cq.Resize(size)
	q.mu.Unlock()
	if err != nil {
		p.sizes.resizable = !errors.Is(err, errors.ErrUnsupported)
		return nil
	}
	p.retired.Resizes++
	granted := q.cq.Size()
	q.size.Store(int64(granted))
	if granted < q.reserved+entries {
		return nil
	}
	return q
}

// create adds an armed queue to sh.
func (p *Pool) create(sh *shard, entries int) (*queue, error) {
	size := p.sizes.newSize(entries)
	refuse := func(charge *quota.Charge, err error) (*queue, error) {
		charge.Release()
		return nil, fmt.Errorf("create a completion queue of %d entries on %s: %w", size, p.info.Name, err)
	}
	var charge *quota.Charge
	if p.quota != nil {
		var err error
		if charge, err = p.quota.Charge(p.info.Name, quota.CQ, 1); err != nil {
			return refuse(nil, err)
		}
	}
	cq, err := p.device.CreateCQ(size, sh.channel, sh.vector)
	for errors.Is(err, syscall.ENOMEM) && size/2 >= entries { // adapters pin the queue, and memlock may be short
		size /= 2
		cq, err = p.device.CreateCQ(size, sh.channel, sh.vector)
	}
	if err != nil {
		if !p.info.UserSpace {
			err = cgroup.Explain(err, p.info.Name, quota.CQ)
		}
		return refuse(charge, err)
	}
	if err := cq.Arm(); err != nil {
		return refuse(charge, errors.Join(err, cq.Close()))
	}
	q := newQueue(cq, sh, charge)
	q.emptySince = time.Now()
	q.expiry = time.AfterFunc(p.grace, func() { p.expire(q) })
	sh.queues = append(sh.queues, q)
	p.byCQ.Store(cq, q)
	return q, nil
}

// giveBack returns a released slot's room.
func (p *Pool) giveBack(s *Slot) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := s.queue
	q.reserved -= s.entries
	q.shard.slots--
	switch {
	case p.closed || q.reserved > 0:
	case q.failure() != nil:
		_ = p.destroy(q) // its slots have already been told of the queue's failure
	default:
		q.emptySince = time.Now()
		q.expiry.Reset(p.grace)
	}
}

// expire destroys q if it is empty, and has either failed or been empty for the grace period.
func (p *Pool) expire(q *queue) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if q.reserved > 0 || !slices.Contains(q.shard.queues, q) {
		return
	}
	if q.failure() != nil || time.Since(q.emptySince) >= p.grace {
		_ = p.destroy(q) // nobody uses the queue, so nobody is left to tell
	}
}

// destroy frees q, and with its last queue the shard, whatever the device says.
func (p *Pool) destroy(q *queue) error {
	q.fail(ErrClosed)
	q.expiry.Stop()
	p.byCQ.Delete(q.cq)
	q.addCounts(&p.retired)
	sh := q.shard
	sh.queues = slices.DeleteFunc(sh.queues, func(other *queue) bool { return other == q })
	err := q.cq.Close()
	q.charge.Release()
	if len(sh.queues) == 0 {
		p.shards = slices.DeleteFunc(p.shards, func(other *shard) bool { return other == sh })
		err = errors.Join(err, sh.stop())
	}
	return err
}

// Fail answers a CQError event: it fails the slots on cq and places no more
// there. The queue is destroyed after their release, never by this call. A
// queue that is not the pool's is ignored.
func (p *Pool) Fail(cq verbs.CQ, err error) {
	if q := p.lookup(cq); q != nil {
		q.fail(err)
	}
}

func (p *Pool) lookup(cq verbs.CQ) *queue {
	found, _ := p.byCQ.Load(cq)
	q, _ := found.(*queue)
	return q
}

// Close destroys every queue and waits for the pollers, also if the device
// is dead and refuses. Queue pairs must be destroyed first. A slot that is
// still held fails with ErrClosed, and its methods remain safe to call.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	var errs []error
	for len(p.shards) > 0 {
		errs = append(errs, p.destroy(p.shards[0].queues[0]))
	}
	return errors.Join(errs...)
}
