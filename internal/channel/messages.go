// Package channel carries messages and remote memory access on a connection.
//
// Messages are records in a link's byte stream: the path's own link in direct
// mode, and otherwise a framedLink on top of any net.Conn. Remote access is
// arranged beside that stream, on a wire, so that unread messages never hold it
// up. docs/wire/channel.md describes the bytes.
package channel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
)

// A record starts with a little-endian word: its kind in the low byte, and a
// length above. Each record is part of one Commit, so one Peek shows all of it.
const (
	recordPad   = iota // one zero byte, filling room too small for a record
	recordWhole        // a message
	recordBegin        // the length of a message in pieces; abandons an unfinished one
	recordPiece        // the next bytes of that message

	headerSize = link.FrameHeaderSize
)

// maxSpare is the largest buffer that a direction keeps between loans.
const maxSpare = 4 << 20

// ErrTooLarge is the error of a message above the agreed maximum.
var ErrTooLarge = errors.New("the message is too large")

func protocolError(format string, args ...any) error {
	return fmt.Errorf("the peer broke the channel protocol: %s: %w", fmt.Sprintf(format, args...), syscall.EPROTO)
}

// Messages is the stream of messages in both directions.
type Messages struct {
	conn     *stream.Conn
	link     link.Link
	copier   link.Copier
	closed   chan struct{}
	maxSize  int // of a message
	onePiece int // the largest message that is not cut up
	fragment int

	in, out side

	// Guarded by in.guard.
	total  int    // the length of the message that is arriving in pieces, or 0
	part   []byte // what a cancelled call had received of it
	broken error
}

// A side is the state of one direction.
type side struct {
	direction link.Direction
	guard     *link.Guard

	// Guarded by guard.
	lent    bool
	inPlace bool   // the loan is the link's memory, and not spare
	record  []byte // of a loan in place, with its header
	spare   []byte
	loans   uint64
	watched <-chan struct{} // the context whose end wakes the link
	unwatch func() bool

	loan     atomic.Uint64 // the current loan's number; whoever swaps it for 0 ends the loan
	queued   atomic.Int32  // calls that wait for the loan's end; raised under guard
	returned chan struct{} // holds a token when they should look again

	_ [64]byte // keeps a sender and a receiver off each other's cache line
}

func (m *Messages) init(conn *stream.Conn, maxSize int, cfg *Config) {
	m.conn, m.link, m.closed = conn, conn.Link(), make(chan struct{})
	m.copier = link.CopierOf(m.link)
	m.maxSize, m.fragment = maxSize, cfg.MaxFragSize
	m.onePiece = max(cfg.EagerLimit, cfg.MaxFragSize)
	m.in.direction, m.out.direction = link.Recv, link.Send
	for _, s := range []*side{&m.in, &m.out} {
		s.guard, s.returned = m.link.Guard(s.direction), make(chan struct{}, 1)
	}
}

// MaxMessageSize returns the largest message that both ends accept.
func (m *Messages) MaxMessageSize() int { return m.maxSize }

// enter takes a direction's guard at a time when nothing is on loan. The caller
// then calls stopped before it touches the link.
func (m *Messages) enter(ctx context.Context, s *side) error {
	if locked := s.guard.TryLock(); !locked || s.lent {
		return m.queue(ctx, s, locked)
	}
	return nil
}

// queue is the slow part of enter, whose fast part Send and Recv spell out.
func (m *Messages) queue(ctx context.Context, s *side, locked bool) error {
	if locked {
		s.guard.Unlock()
	}
	defer s.passTurn() // this call may have taken the token that others wait for
	for s.guard.LockUnless(ctx.Done()) {
		if !s.lent {
			return nil
		}
		if err := m.stopped(ctx, s); err != nil {
			s.guard.Unlock()
			return err
		}
		s.queued.Add(1)
		s.guard.Unlock()
		select {
		case <-s.returned:
		case <-m.closed:
		case <-ctx.Done():
		}
		s.queued.Add(-1)
	}
	return ctx.Err()
}

func (s *side) passTurn() {
	if s.queued.Load() > 0 {
		signal(s.returned)
	}
}

// signal leaves a token in a channel with room for one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// stopped returns the reason, if any, why a call must leave the link alone.
func (m *Messages) stopped(ctx context.Context, s *side) error {
	if err := m.conn.Stopped(s.direction); err != nil {
		return m.failure(s, err)
	}
	return ctx.Err()
}

func (m *Messages) failure(s *side, err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return io.EOF
	case s.direction == link.Send:
		return m.conn.OpError("send", err)
	}
	return m.conn.OpError("receive", err)
}

// wait blocks until the link may have news or ctx has ended. The hook on ctx
// outlives the call, so a loop with one context allocates only once.
func (m *Messages) wait(ctx context.Context, s *side) {
	if done := ctx.Done(); done != nil && done != s.watched {
		s.forgetContext()
		l, direction := m.link, s.direction
		s.watched, s.unwatch = done, context.AfterFunc(ctx, func() { l.Wake(direction) })
	}
	m.link.Wait(s.direction)
}

func (s *side) forgetContext() {
	if s.unwatch != nil {
		s.unwatch()
		s.watched, s.unwatch = nil, nil
	}
}

// A Loan names one reservation or borrowed message. Zero names none.
type Loan uint64

// lend starts a loan, of the link's memory if record is set.
func (m *Messages) lend(s *side, record []byte) Loan {
	s.lent, s.inPlace, s.record = true, record != nil, record
	if s.inPlace {
		m.conn.Retain()
	}
	s.loans++
	s.loan.Store(s.loans)
	return Loan(s.loans)
}

// reclaim takes the guard in order to end a loan, unless that has ended.
func (s *side) reclaim(loan Loan) bool {
	if loan == 0 || !s.loan.CompareAndSwap(uint64(loan), 0) {
		return false
	}
	s.guard.Lock()
	return true
}

// settle finishes what reclaim began.
func (m *Messages) settle(s *side) {
	inPlace := s.inPlace
	s.lent, s.record = false, nil
	if cap(s.spare) > maxSpare {
		s.spare = nil
	}
	s.guard.Unlock()
	s.passTurn()
	if inPlace {
		m.conn.Drop()
	}
}

// shut runs after the connection has closed.
func (m *Messages) shut() {
	close(m.closed)
	for _, s := range []*side{&m.in, &m.out} {
		s.guard.Lock()
		s.forgetContext()
		s.spare = nil
		if s == &m.in {
			m.part = nil
		}
		s.guard.Unlock()
	}
}
