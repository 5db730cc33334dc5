package channel

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/stream"
)

// ErrLoanEnded is the error of sending a reservation twice.
var ErrLoanEnded = errors.New("the reservation has already been sent or discarded")

// Send sends p as one message. After an error the peer never delivers it.
func (m *Messages) Send(ctx context.Context, p []byte) error {
	if len(p) <= m.onePiece && ctx.Err() == nil && m.out.TryPut(recordWhole, p) {
		return nil
	}
	return m.SendParts(ctx, p)
}

// SendParts sends the parts, one after another, as one message.
func (m *Messages) SendParts(ctx context.Context, parts ...[]byte) error {
	total := 0
	for _, part := range parts {
		total += len(part)
	}
	if total > m.maxSize {
		return m.badSize(total)
	}
	err := m.out.Lock(ctx)
	if err == nil {
		err = m.send(ctx, parts, total, m.onePiece)
		m.out.Unlock()
	}
	return m.opError("send", err)
}

// fill copies the parts' bytes from offset on to the link's room, and returns how many.
func (m *Messages) fill(room []byte, parts [][]byte, offset int) (n int) {
	for _, part := range parts {
		skipped := min(offset, len(part))
		if offset -= skipped; skipped < len(part) && n < len(room) {
			n += m.out.Fill(room[n:], part[skipped:])
		}
	}
	return n
}

func (m *Messages) badSize(n int) error {
	if n < 0 {
		return fmt.Errorf("cannot reserve %d bytes", n)
	}
	return fmt.Errorf("%w: it has %d bytes and the channel's maximum is %d; raise MaxMessageSize at both ends", ErrTooLarge, n, m.maxSize)
}

// send cuts the message up if it is longer than onePiece.
func (m *Messages) send(ctx context.Context, parts [][]byte, total int, onePiece int) error {
	if total > onePiece {
		return m.sendPieces(ctx, parts, total)
	}
	size := headerSize + total
	room, err := m.out.Reserve(ctx, size)
	if err != nil {
		return err
	}
	if len(room) < size {
		return m.sendCramped(ctx, parts, total, room)
	}
	binary.LittleEndian.PutUint64(room, recordHeader(recordWhole, total))
	m.fill(room[headerSize:], parts, 0)
	return m.out.Commit(size, false)
}

// sendCramped sends a small message for which the link has lent too little.
func (m *Messages) sendCramped(ctx context.Context, parts [][]byte, total int, room []byte) error {
	if total == 0 {
		if err := m.pad(room); err != nil {
			return err
		}
		return m.send(ctx, parts, total, 0)
	}
	if err := m.out.Commit(0, false); err != nil {
		return err
	}
	return m.sendPieces(ctx, parts, total)
}

// sendPieces may stop between any two pieces: the peer drops an unfinished
// message when the next one begins.
func (m *Messages) sendPieces(ctx context.Context, parts [][]byte, total int) error {
	for sent := 0; sent < total; {
		headers := headerSize
		if sent == 0 {
			headers += headerSize
		}
		room, err := m.out.Reserve(ctx, headers+min(total-sent, m.fragment))
		if err != nil {
			return err
		}
		if len(room) <= headers {
			if err := m.pad(room); err != nil {
				return err
			}
			continue
		}
		if sent == 0 {
			binary.LittleEndian.PutUint64(room, recordHeader(recordBegin, total))
		}
		n := m.fill(room[headers:], parts, sent)
		sent += n
		binary.LittleEndian.PutUint64(room[headers-headerSize:], recordHeader(recordPiece, n))
		if err := m.out.Commit(headers+n, sent < total); err != nil {
			return err
		}
	}
	return nil
}

// pad uses up room that is too small, since the link may offer no other first.
func (m *Messages) pad(room []byte) error {
	clear(room)
	return m.out.Commit(len(room), true)
}

// Reserve lends n bytes for the next message, until Commit or Discard.
func (m *Messages) Reserve(ctx context.Context, n int) ([]byte, stream.Loan, error) {
	if n < 0 || n > m.maxSize {
		return nil, 0, m.badSize(n)
	}
	if err := m.out.Lock(ctx); err != nil {
		return nil, 0, m.opError("send", err)
	}
	defer m.out.Unlock()
	room, err := m.out.Reserve(ctx, headerSize+min(n, maxSpare))
	if err == nil && len(room)-headerSize >= n {
		m.reserved = room
		return room[headerSize : headerSize+n : headerSize+n], m.out.Lend(true), nil
	}
	if err == nil {
		err = m.out.Commit(0, false)
	}
	if err != nil {
		return nil, 0, m.opError("send", err)
	}
	if cap(m.outSpare) < n {
		m.outSpare = make([]byte, n)
	}
	return m.outSpare[:n:n], m.out.Lend(false), nil
}

// Commit sends the first n of the bytes that Reserve lent, and ends the loan
// whatever the outcome.
func (m *Messages) Commit(ctx context.Context, loan stream.Loan, reserved []byte, n int) error {
	if !m.out.Reclaim(loan) {
		return ErrLoanEnded
	}
	defer m.endReservation()
	if n < 0 || n > len(reserved) {
		m.cancelReservation()
		return fmt.Errorf("cannot send %d bytes of a reservation of %d", n, len(reserved))
	}
	err := m.out.Check(ctx)
	switch {
	case err != nil:
		m.cancelReservation()
	case m.out.InPlace():
		binary.LittleEndian.PutUint64(m.reserved, recordHeader(recordWhole, n))
		err = m.out.Commit(headerSize+n, false)
	default: // the bytes are in the spare buffer, or in a link that has been replaced
		err = m.send(ctx, [][]byte{reserved[:n]}, n, m.fragment)
	}
	return m.opError("send", err)
}

// Discard ends a reservation without sending. It ignores one that has ended.
func (m *Messages) Discard(loan stream.Loan) {
	if m.out.Reclaim(loan) {
		m.cancelReservation()
		m.endReservation()
	}
}

func (m *Messages) cancelReservation() {
	if m.out.InPlace() {
		_ = m.out.Commit(0, false) // the next call meets a failure again
	}
}

func (m *Messages) endReservation() {
	trimSpare(&m.outSpare)
	m.out.EndLoan()
}
