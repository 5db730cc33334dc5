package stream

import "github.com/verbline/verbline/internal/link"

// Link returns the link, for a caller that uses it in place of Read and Write.
// Each time it takes a guard, and after each Wait, that caller checks Stopped
// before it touches the link.
func (c *Conn) Link() link.Link { return c.link }

// Stopped returns the reason, if any, why calls in one direction must stop:
// net.ErrClosed, EPIPE after CloseWrite, or os.ErrDeadlineExceeded.
func (c *Conn) Stopped(d link.Direction) error {
	if s := &c.sides[d&1]; s.stop.Load() != 0 {
		return s.cause()
	}
	return nil
}

// Count adds to the bytes that Moved reports. The caller holds the guard.
func (c *Conn) Count(d link.Direction, n int) { c.sides[d&1].moved.Add(n) }

// Retain keeps the link's memory mapped, even past Close, until Drop. The
// caller holds a guard and has seen that the connection is not closed.
func (c *Conn) Retain() { c.holds.Add(1) }

// Drop ends one Retain.
func (c *Conn) Drop() {
	if c.holds.Add(-1) == 0 {
		c.link.Free()
	}
}

// AfterClose has f called at the end of Close, or now if that has passed.
func (c *Conn) AfterClose(f func()) {
	c.mu.Lock()
	closed := c.closed
	if !closed {
		c.afterClose = append(c.afterClose, f)
	}
	c.mu.Unlock()
	if closed {
		f()
	}
}
