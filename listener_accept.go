package verbline

import (
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// A socket is package net's TCP or Unix listener.
type socket interface {
	net.Listener
	syscall.Conn
	SetDeadline(time.Time) error
	File() (*os.File, error)
}

// A socketListener waits in package net's Accept, which the fast paths interrupt
// with a deadline. No goroutine accepts ahead of the user, so a connection that
// nobody has asked for stays in the kernel's backlog for a successor.
type socketListener struct {
	plain socket
	owner *listener

	ready      chan arrival // holds the next link of a fast path
	forwarding sync.WaitGroup

	mu       sync.Mutex // held for a whole accept
	lastFast bool
}

func newSocketListener(plain socket, owner *listener) *socketListener {
	s := &socketListener{plain: plain, owner: owner, ready: make(chan arrival, 1)}
	s.forwarding.Go(s.forward)
	return s
}

func (s *socketListener) forward() {
	for {
		a, ok := s.owner.nextArrival(nil)
		if !ok {
			return
		}
		select {
		case s.ready <- a:
			// Send, then interrupt: accept lifts the deadline, then looks.
			s.interrupt()
		case <-s.owner.closed:
			link.Discard(a.Link)
		}
	}
}

// interrupt makes the accept in progress look again.
func (s *socketListener) interrupt() { _ = s.plain.SetDeadline(time.Unix(1, 0)) }

// accept returns package net's connection or error, or else a fast link, or
// nothing once the deadline has passed. It waits out a lack of descriptors or memory.
func (s *socketListener) accept() (net.Conn, arrival, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for pause := 5 * time.Millisecond; ; {
		_ = s.plain.SetDeadline(time.Time{})
		if s.owner.deadline.passed() {
			return nil, arrival{}, nil
		}
		if len(s.ready) > 0 {
			if s.lastFast = !s.lastFast || !hasBacklog(s.plain); s.lastFast {
				return nil, <-s.ready, nil
			}
			// It is the socket's turn, though another process may take its connection first.
			_ = s.plain.SetDeadline(time.Now().Add(pause))
		}
		conn, err := s.plain.Accept()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			continue
		case !exhausted(err):
			s.lastFast = false
			return conn, arrival{}, err
		}
		s.owner.node.events.publish(Event{
			Kind: EventRefused, Path: s.owner.plain, Addr: s.owner.addr.String(), Reason: ReasonResources, Err: err,
		})
		select {
		case a := <-s.ready:
			return nil, a, nil
		case <-time.After(pause):
			pause = min(2*pause, time.Second)
		case <-s.owner.deadline.done():
		case <-s.owner.closed:
			return nil, arrival{}, s.owner.opError("accept", net.ErrClosed)
		}
	}
}

func exhausted(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return errno == syscall.EMFILE || errno == syscall.ENFILE || errno == syscall.ENOBUFS || errno == syscall.ENOMEM
}

func (s *socketListener) close() error {
	err := s.plain.Close()
	s.forwarding.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ready) > 0 {
		link.Discard((<-s.ready).Link)
	}
	return err
}
