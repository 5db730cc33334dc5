// Package stream turns a link into a net.Conn. Deadlines, closing, half-closing
// and the errors of package net are written here, once for every path.
package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/link"
)

// Info is what a connection knows beyond its link.
type Info struct {
	Network       string
	Local, Remote net.Addr
	// Closed, if set, is called once when the connection has closed.
	Closed func(*Conn)
}

// A Conn is a net.Conn over a link, which it owns.
type Conn struct {
	link   link.Link
	copier link.Copier
	sides  [2]side // by link.Direction
	info   Info

	closing atomic.Bool
	holds   atomic.Int32 // of the link's memory: one until Close, and one for each Retain

	mu         sync.Mutex
	closed     bool
	afterClose []func()
}

// New returns a connection that owns l.
func New(l link.Link, info Info) *Conn {
	c := &Conn{link: l, info: info}
	c.sides[link.Recv].guard = l.Guard(link.Recv)
	c.sides[link.Send].guard = l.Guard(link.Send)
	c.copier = link.CopierOf(l)
	c.holds.Store(1)
	return c
}

// Read implements net.Conn.
func (c *Conn) Read(p []byte) (int, error) {
	s := &c.sides[link.Recv]
	s.guard.Lock()
	if s.stop.Load() == 0 && c.copier.Get(p) {
		s.moved.Add(len(p))
		s.guard.Unlock()
		return len(p), nil
	}
	n, err := c.read(s, p)
	s.moved.Add(n)
	s.guard.Unlock()
	if err != nil && !errors.Is(err, io.EOF) {
		err = c.OpError("read", err)
	}
	return n, err
}

func (c *Conn) read(s *side, p []byte) (n int, _ error) {
	for s.stop.Load() == 0 {
		for n < len(p) {
			data, err := c.link.Peek()
			if data == nil {
				if err != nil && n == 0 {
					return 0, err
				}
				break
			}
			copied := copy(p[n:], data)
			c.link.Release(copied)
			n += copied
		}
		if n > 0 || len(p) == 0 {
			return n, nil
		}
		if !c.wait(link.Recv) {
			break
		}
		if c.copier.Get(p) {
			return len(p), nil
		}
	}
	return 0, s.cause()
}

// Write implements net.Conn.
func (c *Conn) Write(p []byte) (int, error) {
	s := &c.sides[link.Send]
	s.guard.Lock()
	if s.stop.Load() == 0 && c.copier.Put(p) {
		s.moved.Add(len(p))
		s.guard.Unlock()
		return len(p), nil
	}
	n, err := c.write(s, p)
	s.moved.Add(n)
	s.guard.Unlock()
	if err != nil {
		err = c.OpError("write", err)
	}
	return n, err
}

func (c *Conn) write(s *side, p []byte) (n int, _ error) {
	for going := s.stop.Load() == 0; going; {
		if n == len(p) {
			return n, nil
		}
		room, err := c.link.Reserve(len(p) - n)
		if err != nil {
			return n, err
		}
		if room == nil {
			going = c.wait(link.Send)
			continue
		}
		copied := c.copier.Fill(room, p[n:])
		// The path may hold bytes back only if another Commit is sure to follow.
		more := n+copied < len(p) && s.stop.Load() == 0
		if err := c.link.Commit(copied, more); err != nil {
			return n, err
		}
		if n += copied; n == len(p) {
			return n, nil
		}
		going = more
	}
	return n, s.cause()
}

// wait blocks until the link may have news, and reports whether to go on.
func (c *Conn) wait(d link.Direction) bool {
	c.link.Wait(d)
	return c.sides[d].stop.Load() == 0
}

// CloseWrite ends the stream that this end writes. The peer reads what was
// written and then io.EOF. A Write in progress fails with EPIPE.
func (c *Conn) CloseWrite() error {
	s := &c.sides[link.Send]
	before := c.interrupt(link.Send, stopShut)
	s.guard.Lock()
	defer s.guard.Unlock()
	switch {
	case s.stop.Load()&stopClosed != 0:
		return c.OpError("close", net.ErrClosed)
	case before&stopShut != 0:
		return nil
	}
	return c.OpError("close", c.link.CloseWrite())
}

// Close implements net.Conn. It waits for calls in progress to leave the link.
func (c *Conn) Close() error {
	if c.closing.Swap(true) {
		return c.OpError("close", net.ErrClosed)
	}
	for d := range c.sides {
		c.interrupt(link.Direction(d), stopClosed)
		c.sides[d].stopTimer()
	}
	recv, send := c.sides[link.Recv].guard, c.sides[link.Send].guard
	recv.Lock()
	send.Lock()
	err := c.link.Close()
	send.Unlock()
	recv.Unlock()
	c.Drop()
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	for _, f := range c.afterClose {
		f()
	}
	if c.info.Closed != nil {
		c.info.Closed(c)
	}
	return c.OpError("close", err)
}

// LocalAddr implements net.Conn.
func (c *Conn) LocalAddr() net.Addr { return c.info.Local }

// RemoteAddr implements net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return c.info.Remote }

// OpError describes a failed operation as package net would, or returns nil.
func (c *Conn) OpError(op string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // only a bare one lacks its context
		err = os.NewSyscallError(op, errno)
	}
	return &net.OpError{Op: op, Net: c.info.Network, Source: c.info.Local, Addr: c.info.Remote, Err: err}
}
