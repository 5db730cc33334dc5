package stream

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// SyscallConn implements syscall.Conn. A link has no socket that carries its
// bytes, so the callbacks get a standIn. That is made by the first callback, since
// package os asks every connection for its RawConn and then ignores most.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return rawConn{c}, nil }

type rawConn struct{ c *Conn }

// Control implements syscall.RawConn. It does not wait for a Read in progress.
func (raw rawConn) Control(f func(fd uintptr)) error {
	c := raw.c
	// Only the socket that really joins the two processes has the peer's credentials.
	if socket := c.Info().Socket; socket != nil && c.config.Network == "unix" {
		if c.send.isClosed() {
			return c.OpError("raw-control", net.ErrClosed)
		}
		return c.OpError("raw-control", socket(f))
	}
	return c.withStandIn("raw-control", func(s *standIn) (err error) {
		r, call := &c.recv, func() { f(uintptr(s.user)) }
		if !r.mu.TryLock() {
			call() // the reader takes the bytes that arrive
			return nil
		}
		var unread []byte
		if !r.taken && r.state.Load()&(stateClosed|stateSuspended) == 0 {
			r.catchUp()
			var end error
			if unread, end = r.readAhead(); len(unread) == 0 {
				s.showEnd(end)
			}
		}
		if len(unread) == 0 {
			r.mu.Unlock() // so that a callback which takes long holds up no Read
			call()
			return nil
		}
		defer r.mu.Unlock()
		_, _, err = s.show(r, call)
		return err
	})
}

// Read implements syscall.RawConn.
func (raw rawConn) Read(f func(fd uintptr) (done bool)) error {
	ctx, r := context.Background(), &raw.c.recv
	return raw.c.withStandIn("raw-read", func(s *standIn) error {
		if err := r.Lock(ctx); err != nil {
			return err
		}
		defer r.Unlock()
		for {
			if err := r.prepare(ctx); err != nil {
				return err
			}
			var done bool
			consumed, end, err := s.show(r, func() { done = f(uintptr(s.user)) })
			if done || err != nil {
				return err
			}
			switch s.noticeWrites(); {
			case end != nil:
				return end // nothing more will come for the callback to wait for
			case consumed == 0:
				if err := r.awaitMore(ctx); err != nil {
					return err
				}
			}
		}
	})
}

// Write implements syscall.RawConn.
func (raw rawConn) Write(f func(fd uintptr) (done bool)) error {
	ctx, sender := context.Background(), &raw.c.send
	return raw.c.withStandIn("raw-write", func(s *standIn) error {
		s.writing.Lock()
		defer s.writing.Unlock()
		for pause := time.Duration(0); ; pause = min(2*pause+time.Microsecond, foregroundPoll) {
			if err := sender.failure(ctx); err != nil {
				return err
			}
			if broken := s.broken.Load(); broken != nil {
				return *broken
			}
			if f(uintptr(s.user)) {
				return nil
			}
			if !s.written() && sender.state.Load()&stateRawWrites == 0 {
				time.Sleep(pause) // the socket has room, so the callback waits for something else
				continue
			}
			pause = 0
			s.markWrites()
			if err := raw.c.flushRaw(); err != nil {
				return err
			}
		}
	})
}

// withStandIn runs use while the stand-in cannot be closed, and then sends what
// use has written to it.
func (c *Conn) withStandIn(op string, use func(*standIn) error) error {
	s, err := c.openStandIn()
	if err != nil {
		return c.OpError(op, err)
	}
	// Only Close wants the write lock. A callback inside another must not wait behind it.
	if !s.inUse.TryRLock() {
		return c.OpError(op, net.ErrClosed)
	}
	defer s.inUse.RUnlock()
	if err = net.ErrClosed; !c.recv.isClosed() {
		err = use(s)
		s.noticeWrites()
	}
	return c.OpError(op, err)
}

func (c *Conn) openStandIn() (*standIn, error) {
	if s := c.raw.Load(); s != nil {
		return s, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.raw.Load(); s != nil {
		return s, nil
	}
	if c.recv.isClosed() {
		return nil, net.ErrClosed
	}
	s, err := newStandIn(c)
	if err == nil {
		c.raw.Store(s)
	}
	return s, err
}

// flushRaw sends what callbacks have written, and obeys the write deadline.
func (c *Conn) flushRaw() error {
	ctx, s := context.Background(), &c.send
	if s.state.Load()&stateRawWrites == 0 {
		return nil
	}
	if err := s.Lock(ctx); err != nil {
		return err
	}
	defer s.Unlock()
	return c.raw.Load().forward(ctx, s)
}

// drainRaw is flushRaw for Close. It waits for the linger, but only briefly if the
// peer is known not to read.
func (c *Conn) drainRaw() error {
	s, limit := &c.send, c.config.Linger
	if s.state.Load()&stateRawWrites == 0 {
		return nil
	}
	if s.timedOut.Load() == s.Position()+1 || c.Stats().Blocked > limit {
		limit = link.SilentAfter
	}
	_ = c.SetWriteDeadline(time.Now().Add(limit))
	if err := c.flushRaw(); errors.Is(err, os.ErrDeadlineExceeded) {
		return undeliveredError("bytes that were written through SyscallConn were not delivered, because the peer does not read")
	}
	return nil
}

// closeRaw closes the stand-in, after the callbacks in progress.
func (c *Conn) closeRaw() {
	c.mu.Lock()
	s := c.raw.Load()
	c.mu.Unlock()
	if s != nil {
		s.close()
	}
}
