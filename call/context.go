package call

import (
	"context"
	"sync"
	"time"
)

// A callContext is a handler's context. Most handlers never wait on theirs, so it
// puts off the allocations and the timer of a standard one until the first Done.
type callContext struct {
	parent   context.Context
	deadline time.Time // zero for none

	mu     sync.Mutex
	err    error
	inner  context.Context
	cancel context.CancelFunc
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner == nil {
		if c.deadline.IsZero() {
			c.inner, c.cancel = context.WithCancel(c.parent)
		} else {
			c.inner, c.cancel = context.WithDeadline(c.parent, c.deadline)
		}
		if c.err != nil {
			c.cancel()
		}
	}
	return c.inner.Done()
}

func (c *callContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.err != nil:
	case c.inner != nil:
		c.err = c.inner.Err()
	case c.expired():
		c.err = context.DeadlineExceeded
	default:
		c.err = c.parent.Err()
	}
	return c.err
}

func (c *callContext) expired() bool { return !c.deadline.IsZero() && time.Until(c.deadline) <= 0 }

// Value asks the standard context, through which package context attaches derived ones.
func (c *callContext) Value(key any) any {
	c.mu.Lock()
	inner := c.inner
	c.mu.Unlock()
	if inner == nil {
		return c.parent.Value(key)
	}
	return inner.Value(key)
}

// end cancels the context, unless it has ended.
func (c *callContext) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner != nil {
		c.cancel()
	} else if c.err == nil {
		c.err = context.Canceled
	}
}
