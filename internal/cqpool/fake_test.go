package cqpool

import (
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

// A fakeDevice has only completion queues, whose entries the test supplies. It
// fails the test on an overrun, a use after Close, or a leak.
type fakeDevice struct {
	verbs.Device
	t      testing.TB
	limits verbs.Limits

	// What the calls fail with. Set while the pool is quiet.
	resizeErr, createErr, channelErr, closeErr error

	cqs, channels, resizes atomic.Int32
}

func newFake(t testing.TB, maxEntries, vectors int) *fakeDevice {
	d := &fakeDevice{t: t, limits: verbs.Limits{MaxCQEntries: maxEntries, CompletionVectors: vectors}}
	t.Cleanup(func() {
		if cqs, channels := d.cqs.Load(), d.channels.Load(); cqs != 0 || channels != 0 {
			t.Errorf("%d CQs and %d channels are still open", cqs, channels)
		}
	})
	return d
}

func (d *fakeDevice) pool(config Config) *Pool {
	p := New(d, config)
	d.t.Cleanup(func() {
		if err := p.Close(); err != nil {
			d.t.Error(err)
		}
	})
	return p
}

func (d *fakeDevice) Info() verbs.DeviceInfo { return verbs.DeviceInfo{Name: "fake0"} }
func (d *fakeDevice) Limits() verbs.Limits   { return d.limits }

func (d *fakeDevice) CreateCompChannel() (verbs.CompChannel, error) {
	if d.channelErr != nil {
		return nil, d.channelErr
	}
	d.channels.Add(1)
	return &fakeChannel{device: d, events: make(chan *fakeCQ, 64), end: make(chan error, 2)}, nil
}

func (d *fakeDevice) CreateCQ(size int, channel verbs.CompChannel, vector int) (verbs.CQ, error) {
	if d.createErr != nil {
		return nil, d.createErr
	}
	if size > d.limits.MaxCQEntries || vector >= d.limits.CompletionVectors {
		return nil, syscall.EINVAL
	}
	d.cqs.Add(1)
	return &fakeCQ{device: d, channel: channel.(*fakeChannel), size: size, vector: vector}, nil
}

type fakeChannel struct {
	device *fakeDevice
	events chan *fakeCQ
	end    chan error
}

func (c *fakeChannel) Watch(notified func(verbs.CQ) bool) error {
	for {
		select {
		case cq := <-c.events:
			if !notified(cq) {
				return nil
			}
		case err := <-c.end:
			return err
		}
	}
}

func (c *fakeChannel) Interrupt() { c.end <- os.ErrClosed }

func (c *fakeChannel) Close() error {
	c.device.channels.Add(-1)
	return c.device.closeErr
}

type fakeCQ struct {
	device  *fakeDevice
	channel *fakeChannel
	vector  int

	mu              sync.Mutex
	size            int
	entries         []verbs.Completion
	armed, closed   bool
	pollErr, armErr error
	beforeArm       func() // runs once
}

func cqOf(s *Slot) *fakeCQ { return s.CQ().(*fakeCQ) }

// with runs f with the queue locked.
func (c *fakeCQ) with(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		c.device.t.Error("a closed CQ is used")
	}
	f()
}

// complete adds entries and notifies if the queue is armed.
func (c *fakeCQ) complete(qp uint32, ids ...uint64) {
	c.add(qp, ids...)
	c.with(func() {
		if c.armed {
			c.armed = false
			c.channel.events <- c
		}
	})
}

// add is complete with the notification still on its way.
func (c *fakeCQ) add(qp uint32, ids ...uint64) {
	c.with(func() {
		for _, id := range ids {
			c.entries = append(c.entries, verbs.Completion{QP: qp, ID: id})
		}
		if len(c.entries) > c.size {
			c.device.t.Errorf("overrun: %d entries in a CQ of %d", len(c.entries), c.size)
		}
	})
}

func (c *fakeCQ) Size() (size int) {
	c.with(func() { size = c.size })
	return size
}

func (c *fakeCQ) Resize(size int) error {
	c.device.resizes.Add(1)
	if size > c.device.limits.MaxCQEntries {
		return syscall.EINVAL
	}
	if c.device.resizeErr == nil {
		c.with(func() { c.size = size })
	}
	return c.device.resizeErr
}

func (c *fakeCQ) Poll(into []verbs.Completion) (n int, err error) {
	c.with(func() {
		if err = c.pollErr; err == nil {
			n = copy(into, c.entries)
			c.entries = slices.Delete(c.entries, 0, n)
		}
	})
	return n, err
}

func (c *fakeCQ) Arm() (err error) {
	var hook func()
	c.with(func() { hook, c.beforeArm = c.beforeArm, nil })
	if hook != nil {
		hook()
	}
	c.with(func() { c.armed, err = true, c.armErr })
	return err
}

func (c *fakeCQ) Close() error {
	c.with(func() { c.closed = true })
	c.device.cqs.Add(-1)
	return c.device.closeErr
}

// A recorder is a handler that keeps what it is given.
type recorder struct {
	mu       sync.Mutex
	ids      []uint64
	batches  int
	failures []error
}

func (r *recorder) Complete(batch []verbs.Completion) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.batches++
	for _, c := range batch {
		r.ids = append(r.ids, c.ID)
	}
}

func (r *recorder) Fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = append(r.failures, err)
}

func (r *recorder) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.ids)
}

func (r *recorder) expect(t *testing.T, ids ...uint64) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.ids, ids) {
		t.Fatalf("the handler got %v, want %v", r.ids, ids)
	}
}

// expectFailure checks for exactly one failure, or with nil for none.
func (r *recorder) expectFailure(t *testing.T, want error) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.failures) > 1 || !errors.Is(errors.Join(r.failures...), want) {
		t.Fatalf("the handler failed with %v, want %v", r.failures, want)
	}
}

// completeFunc is a handler that ignores failure.
type completeFunc func([]verbs.Completion)

func (f completeFunc) Complete(batch []verbs.Completion) { f(batch) }
func (completeFunc) Fail(error)                          {}

func attach(t testing.TB, p *Pool, entries int, qp uint32, handler Handler) *Slot {
	t.Helper()
	s, err := p.Reserve(entries, handler)
	if err != nil {
		t.Fatal(err)
	}
	s.Attach(qp)
	return s
}

func record(t testing.TB, p *Pool, entries int, qp uint32) (*Slot, *recorder) {
	t.Helper()
	r := new(recorder)
	return attach(t, p, entries, qp, r), r
}

func sequence(n int) []uint64 {
	ids := make([]uint64, n)
	for i := range ids {
		ids[i] = uint64(i)
	}
	return ids
}
