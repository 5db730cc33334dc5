package stream

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"
)

var errNoHalfClose = fmt.Errorf("the connection's RDMA protocol has no half-close; use Close: %w", errors.ErrUnsupported)

// CloseWrite ends the stream that this end writes. The peer reads what was
// written and then io.EOF. A Write in progress fails with EPIPE.
func (c *Conn) CloseWrite() error {
	if c.Info().NoHalfClose && !c.send.isClosed() {
		return c.OpError("close", errNoHalfClose)
	}
	if err := c.flushRaw(); err != nil {
		return c.OpError("close", err)
	}
	return c.OpError("close", c.send.shut())
}

func (s *Sender) shut() error {
	before := s.interrupt(stateShut)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch state := s.state.Load(); {
	case state&stateClosed != 0:
		return net.ErrClosed
	case before&stateShut != 0, state&stateSuspended != 0: // whoever resumes ends the stream
		return nil
	}
	return s.link.CloseWrite()
}

// CloseRead makes Read return io.EOF where it would wait. As with TCP on Linux,
// the peer notices nothing, and bytes that arrive can still be read.
func (c *Conn) CloseRead() error {
	if c.recv.interrupt(stateNoWait)&stateClosed != 0 {
		return c.OpError("close", net.ErrClosed)
	}
	return nil
}

// SetLinger is net.TCPConn.SetLinger. A negative time restores Config.Linger, and
// zero makes Close reset the connection.
func (c *Conn) SetLinger(linger time.Duration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.linger = &linger; linger < 0 {
		c.linger = nil
	}
	return c.CheckOpen()
}

// Close implements net.Conn. It interrupts the calls in progress, and then waits
// for delivery without holding a lock, so that later calls fail at once.
func (c *Conn) Close() error {
	if c.closing.Swap(true) {
		return c.OpError("close", net.ErrClosed)
	}
	err := c.drainRaw()
	for _, h := range c.halves() {
		h.interrupt(stateClosed)
		h.deadline.stop()
	}
	c.closeRaw()
	rule := closeRule{linger: c.config.Linger, inFull: c.config.LingerIsSet}
	for _, h := range c.halves() {
		h.mu.Lock() // waits for the call in progress to leave the link
		h.forgetContext()
		rule.cancellation = rule.cancellation || h.cancelled
		h.mu.Unlock()
	}
	if c.config.Counters.Read != nil {
		c.send.mu.Lock() // against a call that was suspended, and only now ends
		c.countIn(Counters{})
		c.send.mu.Unlock()
	}
	rule.cancellation = rule.cancellation || c.send.timedOut.Load() == c.send.Position()+1
	c.mu.Lock()
	older := c.older
	if c.linger != nil {
		rule.linger, rule.inFull, rule.abort = *c.linger, true, *c.linger == 0
	}
	c.mu.Unlock()

	for _, l := range older {
		err = cmp.Or(err, (&closer{conn: c, rule: rule, link: l}).close())
	}
	err = cmp.Or(err, (&closer{conn: c, rule: rule}).close())
	c.retiring.Wait()
	c.afterClose.run()
	return c.OpError("close", err)
}

// Closing reports whether Close has been called. It is true before the peer can know.
func (c *Conn) Closing() bool { return c.closing.Load() }

// AfterClose has f called at the end of Close, or now if that has passed.
func (c *Conn) AfterClose(f func()) { c.afterClose.add(f) }

// AfterLinks has f called once the connection's last link has been reset. That
// is during Close, or later if delivery goes on in the background.
func (c *Conn) AfterLinks(f func()) { c.afterLinks.add(f) }

// discard resets a link that neither half uses any more.
func (c *Conn) discard(l *heldLink) {
	l.Reset()
	l.release()
	if c.openLinks.Add(-1) == 0 {
		c.afterLinks.run()
	}
}
