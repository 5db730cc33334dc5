package channel

import (
	"context"
	"encoding/binary"

	"github.com/verbline/verbline/internal/link"
)

// firstGuess is the most that a peer's word alone makes a receiver allocate.
// Beyond it, a buffer grows with the bytes that have really come.
const firstGuess = 1 << 20

// Recv returns the next message, in buf's capacity if it fits.
func (m *Messages) Recv(ctx context.Context, buf []byte) ([]byte, error) {
	s := &m.in
	if locked := s.guard.TryLock(); !locked || s.lent {
		if err := m.queue(ctx, s, locked); err != nil {
			return nil, err
		}
	}
	// The hot path, for a whole message that fits in buf while nothing is amiss.
	room := buf[:min(cap(buf), m.maxSize)]
	for m.total == 0 && m.broken == nil && m.conn.Stopped(link.Recv) == nil && ctx.Err() == nil {
		if n, whole := m.copier.GetFrame(recordWhole, room); whole {
			m.conn.Count(link.Recv, headerSize+n)
			s.guard.Unlock()
			return buf[:n], nil
		}
		if data, err := m.link.Peek(); data != nil || err != nil {
			break
		}
		m.wait(ctx, s)
	}
	message, record, err := m.receive(ctx, buf[:0])
	if record != nil {
		message = append(buf[:0], record[headerSize:]...)
		m.consume(len(record))
	}
	s.guard.Unlock()
	return message, err
}

// Borrow lends the next message until Release.
func (m *Messages) Borrow(ctx context.Context) ([]byte, Loan, error) {
	s := &m.in
	if err := m.enter(ctx, s); err != nil {
		return nil, 0, err
	}
	defer s.guard.Unlock()
	message, record, err := m.receive(ctx, s.spare[:0])
	switch {
	case err != nil:
		return nil, 0, err
	case record != nil:
		message = record[headerSize:]
	default:
		s.spare = message
	}
	return message[:len(message):len(message)], m.lend(s, record), nil
}

// Release ends the loan of a message. It ignores one that has ended.
func (m *Messages) Release(loan Loan) {
	s := &m.in
	if !s.reclaim(loan) {
		return
	}
	if s.inPlace && m.open(s) {
		m.consume(len(s.record))
	}
	m.settle(s)
}

func (m *Messages) consume(n int) {
	m.link.Release(n)
	m.conn.Count(link.Recv, n)
}

// receive waits for a message. One that came whole is returned as its record,
// which the caller consumes; one that came in pieces is put together, in buf if
// it fits.
func (m *Messages) receive(ctx context.Context, buf []byte) (message, record []byte, _ error) {
	message = buf
	if m.part != nil {
		message, m.part = m.part, nil
	}
	for {
		if m.broken != nil || m.conn.Stopped(link.Recv) != nil || ctx.Err() != nil {
			err := m.broken
			if err == nil {
				err = m.stopped(ctx, &m.in)
			}
			if err != nil {
				m.keep(message, buf)
				return nil, nil, err
			}
		}
		data, err := m.link.Peek()
		if data == nil {
			if err != nil {
				m.total = 0
				return nil, nil, m.failure(&m.in, err)
			}
			m.wait(ctx, &m.in)
			continue
		}
		// The peer can still change data, so the header is read just this once.
		var header uint64
		if len(data) >= headerSize {
			header = binary.LittleEndian.Uint64(data)
		} else if data[0] != recordPad {
			m.refuse("a record is cut off after %d bytes", len(data))
			continue
		}
		kind, n, present := byte(header), header>>8, uint64(len(data)-headerSize)
		switch {
		case kind == recordWhole && n <= present && n <= uint64(m.maxSize):
			m.total = 0
			return nil, data[:headerSize+n], nil
		case kind == recordPad:
			m.consume(1)
		case kind == recordBegin && n > 0 && n <= uint64(m.maxSize):
			m.total, message = int(n), buf
			m.consume(headerSize)
		case kind == recordPiece && n > 0 && n <= present && m.total > 0 && n <= uint64(m.total-len(message)):
			message = append(m.grow(message, int(n)), data[headerSize:headerSize+n]...)
			m.consume(headerSize + int(n))
			if len(message) < m.total {
				continue
			}
			if m.total = 0; len(message) <= cap(buf) && !sameStart(message, buf) {
				message = append(buf, message...)
			}
			return message, nil, nil
		default:
			m.refuse("a record of kind %d and length %d is out of place or too long", kind, n)
		}
	}
}

func (m *Messages) refuse(format string, args ...any) {
	m.total, m.broken = 0, m.failure(&m.in, protocolError(format, args...))
}

// grow makes room for n more bytes of the arriving message.
func (m *Messages) grow(message []byte, n int) []byte {
	need := len(message) + n
	if need <= cap(message) {
		return message
	}
	size := m.total
	if need < size/4 {
		size = min(size, max(4*need, firstGuess))
	}
	return append(make([]byte, 0, size), message...)
}

// keep saves the start of a message for the next call. The caller gets buf
// back, so what lies there moves.
func (m *Messages) keep(message, buf []byte) {
	switch {
	case m.total == 0 || len(message) == 0:
	case sameStart(message, buf):
		m.part = append([]byte(nil), message...)
	default:
		m.part = message
	}
}

func sameStart(a, b []byte) bool { return cap(a) > 0 && cap(b) > 0 && &a[:1][0] == &b[:1][0] }
