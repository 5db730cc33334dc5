package softroce

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

type channel struct {
	dev    *device
	users  int
	closed bool

	mu          sync.Mutex
	changed     sync.Cond
	notified    fifo[*cq]
	interrupted bool
}

func (dev *device) CreateCompChannel() (verbs.CompChannel, error) {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	if err := dev.allocate(Object{Kind: Channel}, false); err != nil {
		return nil, err
	}
	ch := &channel{dev: dev}
	ch.changed.L = &ch.mu
	return ch, nil
}

func (ch *channel) notify(c *cq) {
	ch.mu.Lock()
	ch.notified.push(c)
	ch.mu.Unlock()
	ch.changed.Signal()
}

func (ch *channel) Watch(notified func(verbs.CQ) bool) error {
	for {
		if cq, err := ch.next(); err != nil || !notified(cq) {
			return err
		}
	}
}

func (ch *channel) next() (verbs.CQ, error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	for !ch.interrupted {
		if ch.notified.len() > 0 {
			return ch.notified.pop(), nil
		}
		ch.changed.Wait()
	}
	return nil, os.ErrClosed
}

func (ch *channel) Interrupt() {
	ch.mu.Lock()
	ch.interrupted = true
	ch.mu.Unlock()
	ch.changed.Broadcast()
}

func (ch *channel) Close() error {
	ch.dev.d.mu.Lock()
	defer ch.dev.d.mu.Unlock()
	if err := ch.dev.retire(Object{Kind: Channel}, &ch.closed, ch.users); err != nil {
		return err
	}
	ch.Interrupt()
	return nil
}

// An entry is a completion, and the slots of a work queue that polling it frees.
type entry struct {
	verbs.Completion
	freed *atomic.Uint64
	upTo  uint64
}

type cq struct {
	dev     *device
	channel *channel // may be nil
	users   int
	closed  bool

	// pollable lets an empty Poll take no lock. It is stored under mu, and is true
	// whenever there are entries or err is set.
	pollable atomic.Bool

	// mu is apart from the driver's, and taken after it, so that polling never
	// waits for a system call.
	mu      sync.Mutex
	entries fifo[entry]
	size    int
	armed   bool
	err     error // errOverrun or os.ErrClosed, once the queue is unusable
}

var errOverrun = fmt.Errorf("%s: the completion queue has overrun: %w", DeviceName, syscall.EOVERFLOW)

func (dev *device) CreateCQ(size int, notify verbs.CompChannel, vector int) (verbs.CQ, error) {
	d := dev.d
	ch, _ := notify.(*channel)
	switch {
	case size < 1 || size > d.profile.MaxCQEntries:
		return nil, refuse(syscall.EINVAL, "create a CQ of %d entries: the limit is %d", size, d.profile.MaxCQEntries)
	case vector < 0 || vector >= d.profile.CompletionVectors:
		return nil, refuse(syscall.EINVAL, "create a CQ on vector %d of %d", vector, d.profile.CompletionVectors)
	case notify != nil && (ch == nil || ch.dev != dev):
		return nil, refuse(syscall.EINVAL, "create a CQ on another device's channel")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := dev.allocate(Object{Kind: CQ, Size: size}, ch != nil && ch.closed); err != nil {
		return nil, err
	}
	if ch != nil {
		ch.users++
	}
	c := &cq{dev: dev, channel: ch, size: size}
	d.cqs = append(d.cqs, c)
	return c, nil
}

func (c *cq) Size() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.size
}

func (c *cq) Resize(size int) error {
	d := c.dev.d
	profile := &d.profile
	d.mu.Lock()
	defer d.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case profile.NoResize:
		return fmt.Errorf("%s: resize a CQ: %w", DeviceName, errors.ErrUnsupported)
	case c.err != nil:
		return c.err
	case size < max(1, c.entries.len()) || size > profile.MaxCQEntries:
		return refuse(syscall.EINVAL, "resize a CQ that holds %d entries to %d: the limit is %d", c.entries.len(), size, profile.MaxCQEntries)
	}
	if err := d.hooks.Allocate(Object{Kind: CQ, Size: size}); err != nil {
		return err
	}
	d.hooks.Release(Object{Kind: CQ, Size: c.size})
	c.size = size
	return nil
}

// Poll on a broken queue returns the entries that it had, and then an error.
func (c *cq) Poll(into []verbs.Completion) (int, error) {
	if !c.pollable.Load() {
		return 0, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil && c.entries.len() == 0 {
		return 0, c.err
	}
	n := min(len(into), c.entries.len())
	for i := range n {
		e := c.entries.pop()
		into[i] = e.Completion
		e.freed.Store(e.upTo)
	}
	c.pollable.Store(c.err != nil || c.entries.len() > 0)
	return n, nil
}

func (c *cq) Arm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if errors.Is(c.err, os.ErrClosed) {
		return c.err
	}
	c.armed = c.channel != nil
	return nil
}

func (c *cq) Close() error {
	d := c.dev.d
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := c.dev.retire(Object{Kind: CQ, Size: c.Size()}, &c.closed, c.users); err != nil {
		return err
	}
	if c.channel != nil {
		c.channel.users--
	}
	d.cqs = slices.DeleteFunc(d.cqs, func(other verbs.CQ) bool { return other == c })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.err = os.ErrClosed
	c.entries.truncate(0)
	c.pollable.Store(true)
	return nil
}

// add is called under the driver's lock.
func (c *cq) add(e entry) {
	c.mu.Lock()
	if c.err != nil || c.entries.len() == c.size {
		c.mu.Unlock()
		c.overrun()
		return
	}
	c.entries.push(e)
	c.pollable.Store(true)
	armed := c.armed
	c.armed = false
	c.mu.Unlock()
	if armed {
		c.channel.notify(c)
	}
}

// overrun breaks the queue. Its QPs fail later, since one of them may be in
// the middle of completing a request.
func (c *cq) overrun() {
	c.mu.Lock()
	already := c.err != nil
	c.err = cmp.Or(c.err, errOverrun)
	c.pollable.Store(true)
	c.mu.Unlock()
	if !already {
		c.dev.raise(verbs.AsyncEvent{Type: verbs.CQError, CQ: c})
		c.dev.d.brokenCQs.push(c)
	}
}

func (c *cq) failUsers() {
	for _, q := range c.dev.d.qps {
		if q.cq == c && q.state != verbs.StateError {
			q.raise(verbs.QPFatal)
			q.fail()
		}
	}
}
