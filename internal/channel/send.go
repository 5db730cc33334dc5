package channel

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"github.com/verbline/verbline/internal/link"
)

// ErrLoanEnded is the error of sending a reservation twice.
var ErrLoanEnded = errors.New("the reservation has already been sent or discarded")

// Send sends p as one message. After an error the peer never delivers it.
func (m *Messages) Send(ctx context.Context, p []byte) error {
	if len(p) > m.maxSize {
		return m.badSize(len(p))
	}
	s := &m.out
	if locked := s.guard.TryLock(); !locked || s.lent {
		if err := m.queue(ctx, s, locked); err != nil {
			return err
		}
	}
	var err error
	// The hot path: with room at hand it calls nothing but ctx and the link.
	if len(p) <= m.onePiece && m.conn.Stopped(link.Send) == nil && ctx.Err() == nil && m.copier.PutFrame(recordWhole, p) {
		m.conn.Count(link.Send, headerSize+len(p))
	} else {
		err = m.send(ctx, p)
	}
	s.guard.Unlock()
	return err
}

func (m *Messages) badSize(n int) error {
	if n < 0 {
		return fmt.Errorf("cannot reserve %d bytes", n)
	}
	return fmt.Errorf("%w: it has %d bytes and the channel's maximum is %d; raise MaxMessageSize at both ends", ErrTooLarge, n, m.maxSize)
}

func (m *Messages) send(ctx context.Context, p []byte) error {
	if len(p) > m.onePiece {
		return m.sendPieces(ctx, p)
	}
	size := headerSize + len(p)
	room, err := m.reserve(ctx, size)
	if err != nil {
		return err
	}
	if len(room) < size {
		return m.sendCramped(ctx, p, room)
	}
	binary.LittleEndian.PutUint64(room, link.FrameHeader(recordWhole, len(p)))
	m.copier.Fill(room[headerSize:], p)
	return m.commit(size, false)
}

// sendCramped sends a small message for which the link has lent too little.
func (m *Messages) sendCramped(ctx context.Context, p, room []byte) error {
	if len(p) == 0 {
		if err := m.pad(room); err != nil {
			return err
		}
		return m.send(ctx, p)
	}
	if err := m.commit(0, false); err != nil {
		return err
	}
	return m.sendPieces(ctx, p)
}

// sendPieces may stop between any two pieces: the peer drops an unfinished
// message when the next one begins.
func (m *Messages) sendPieces(ctx context.Context, p []byte) error {
	for rest := p; len(rest) > 0; {
		headers := headerSize
		if len(rest) == len(p) {
			headers += headerSize
		}
		room, err := m.reserve(ctx, headers+min(len(rest), m.fragment))
		if err != nil {
			return err
		}
		if len(room) <= headers {
			if err := m.pad(room); err != nil {
				return err
			}
			continue
		}
		if len(rest) == len(p) {
			binary.LittleEndian.PutUint64(room, link.FrameHeader(recordBegin, len(p)))
		}
		n := m.copier.Fill(room[headers:], rest)
		binary.LittleEndian.PutUint64(room[headers-headerSize:], link.FrameHeader(recordPiece, n))
		rest = rest[n:]
		if err := m.commit(headers+n, len(rest) > 0); err != nil {
			return err
		}
	}
	return nil
}

// reserve waits for room, which may be less than want.
func (m *Messages) reserve(ctx context.Context, want int) ([]byte, error) {
	for {
		if err := m.stopped(ctx, &m.out); err != nil {
			return nil, err
		}
		room, err := m.link.Reserve(want)
		if room != nil {
			return room, nil
		}
		if err != nil {
			return nil, m.failure(&m.out, err)
		}
		m.wait(ctx, &m.out)
	}
}

func (m *Messages) commit(n int, more bool) error {
	if err := m.link.Commit(n, more); err != nil {
		return m.failure(&m.out, err)
	}
	m.conn.Count(link.Send, n)
	return nil
}

// pad uses up room that is too small, since the link may offer no other first.
func (m *Messages) pad(room []byte) error {
	clear(room)
	return m.commit(len(room), true)
}

// Reserve lends n bytes for the next message, until Commit or Discard.
func (m *Messages) Reserve(ctx context.Context, n int) ([]byte, Loan, error) {
	if n < 0 || n > m.maxSize {
		return nil, 0, m.badSize(n)
	}
	s := &m.out
	if err := m.enter(ctx, s); err != nil {
		return nil, 0, err
	}
	defer s.guard.Unlock()
	room, err := m.reserve(ctx, headerSize+min(n, maxSpare))
	if err != nil {
		return nil, 0, err
	}
	if len(room)-headerSize >= n {
		return room[headerSize : headerSize+n : headerSize+n], m.lend(s, room), nil
	}
	if err := m.commit(0, false); err != nil {
		return nil, 0, err
	}
	if cap(s.spare) < n {
		s.spare = make([]byte, n)
	}
	return s.spare[:n:n], m.lend(s, nil), nil
}

// Commit sends the first n of the bytes that Reserve lent, and ends the loan
// whatever the outcome.
func (m *Messages) Commit(ctx context.Context, loan Loan, reserved []byte, n int) error {
	s := &m.out
	if !s.reclaim(loan) {
		return ErrLoanEnded
	}
	err := m.stopped(ctx, s)
	if n < 0 || n > len(reserved) {
		err = fmt.Errorf("cannot send %d bytes of a reservation of %d", n, len(reserved))
	}
	switch {
	case err != nil:
		m.giveBack()
	case s.inPlace:
		binary.LittleEndian.PutUint64(s.record, link.FrameHeader(recordWhole, n))
		err = m.commit(headerSize+n, false)
	default:
		err = m.send(ctx, reserved[:n])
	}
	m.settle(s)
	return err
}

// Discard ends a reservation without sending. It ignores one that has ended.
func (m *Messages) Discard(loan Loan) {
	if m.out.reclaim(loan) {
		m.giveBack()
		m.settle(&m.out)
	}
}

func (m *Messages) giveBack() {
	if m.out.inPlace && m.open(&m.out) {
		_ = m.link.Commit(0, false) // the next call meets a failure again
	}
}

// open reports whether the link may still be called, if only to end a loan.
func (m *Messages) open(s *side) bool {
	err := m.conn.Stopped(s.direction)
	return err == nil || !errors.Is(err, net.ErrClosed)
}
