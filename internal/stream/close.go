package stream

import (
	"cmp"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// CloseWrite ends the stream that this end writes. The peer reads what was
// written and then io.EOF. A Write in progress fails with EPIPE.
func (c *Conn) CloseWrite() error {
	s := &c.send
	before := s.interrupt(stateShut)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch state := s.state.Load(); {
	case state&stateClosed != 0:
		return c.OpError("close", net.ErrClosed)
	case before&stateShut != 0, state&stateSuspended != 0: // Replace ends the stream
		return nil
	}
	return c.OpError("close", s.link.CloseWrite())
}

// Close implements net.Conn. It interrupts the calls in progress, and then waits
// for delivery without holding a lock, so that later calls fail at once.
func (c *Conn) Close() error {
	if c.closing.Swap(true) {
		return c.OpError("close", net.ErrClosed)
	}
	for _, h := range c.halves() {
		h.interrupt(stateClosed)
		h.deadline.stop()
	}
	for _, h := range c.halves() {
		h.mu.Lock() // waits for the call in progress to leave the link
		h.forgetContext()
		h.mu.Unlock()
	}
	var err error
	for _, l := range c.links { // which nobody changes from here on
		err = cmp.Or(err, c.closeLink(l))
	}
	c.retiring.Wait()
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	for _, f := range c.afterClose {
		f()
	}
	return c.OpError("close", err)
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

// closeLink ends a link in order, and reports bytes that it could not deliver.
func (c *Conn) closeLink(l *heldLink) error {
	defer l.release()
	defer l.Reset()
	l.Close()
	delivery := l.Delivery()
	if delivery.Done {
		return delivery.Err
	}
	var expired atomic.Bool
	timer := time.AfterFunc(c.config.Linger, func() {
		expired.Store(true)
		l.Wake(link.Send)
	})
	defer timer.Stop()
	for !delivery.Done && !expired.Load() {
		l.Wait(link.Send)
		delivery = l.Delivery()
	}
	if delivery.Done || delivery.Pending == 0 {
		return delivery.Err
	}
	return undeliveredError(fmt.Sprintf("the peer did not acknowledge the last %d bytes within %v of Close; check the peer and the network, or raise VERBLINE_LINGER",
		delivery.Pending, c.config.Linger))
}

// An undeliveredError says that Close stopped waiting. It is a timeout.
type undeliveredError string

func (e undeliveredError) Error() string { return string(e) }
func (e undeliveredError) Unwrap() error { return syscall.ETIMEDOUT }
func (e undeliveredError) Timeout() bool { return true }
