package channel

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/verbline/verbline/internal/loan"
	"github.com/verbline/verbline/internal/stream"
)

// firstGuess is the most that a receiver allocates before the data arrives, whatever
// length the peer announces. Beyond it, a buffer grows with the bytes that have really come.
const firstGuess = 1 << 20

// Recv returns the next message, in buf's capacity if it fits.
func (m *Messages) Recv(ctx context.Context, buf []byte) ([]byte, error) {
	if err := m.in.Lock(ctx); err != nil {
		return nil, m.opError("receive", err)
	}
	// The hot path is a whole message that fits in buf. For anything else,
	// errors included, receive looks again.
	if m.total == 0 && m.broken == nil {
		if n, ok := m.in.Get(ctx, recordWhole, buf[:min(cap(buf), m.maxSize)]); ok {
			m.in.Unlock()
			return buf[:n], nil
		}
		if data, _ := m.in.Peek(ctx); len(data) >= headerSize {
			header, body := binary.LittleEndian.Uint64(data), data[headerSize:]
			if n := header >> 8; byte(header) == recordWhole && n <= uint64(min(len(body), cap(buf), m.maxSize)) {
				copy(buf[:n], body)
				m.in.Release(headerSize + int(n))
				m.in.Unlock()
				return buf[:n], nil
			}
		}
	}
	defer m.in.Unlock()
	got, err := m.receive(ctx, buf[:0], nil)
	switch {
	case got.record > 0:
		got.bytes = append(buf[:0], got.bytes...)
		m.in.Release(got.record)
	case got.buffer != nil:
		got.bytes = append(buf[:0], got.bytes...)
		got.buffer.Free()
	}
	return got.bytes, err
}

// Borrow lends the next message until Release.
func (m *Messages) Borrow(ctx context.Context) ([]byte, stream.Loan, error) {
	if err := m.in.Lock(ctx); err != nil {
		return nil, 0, m.opError("receive", err)
	}
	defer m.in.Unlock()
	got, err := m.receive(ctx, m.inSpare[:0], nil)
	if err != nil {
		return nil, 0, err
	}
	if m.borrowed = got; got.record == 0 && got.buffer == nil {
		m.inSpare = got.bytes
	}
	return slices.Clip(got.bytes), m.in.Lend(got.record > 0), nil
}

// Release ends the loan of a message. It ignores one that has ended.
func (m *Messages) Release(lent stream.Loan) {
	if !m.in.Reclaim(lent) {
		return
	}
	if m.in.InPlace() {
		m.in.Release(m.borrowed.record)
	}
	if m.borrowed.buffer != nil {
		m.borrowed.buffer.Free()
	}
	m.borrowed = arrival{}
	trimSpare(&m.inSpare)
	m.in.EndLoan()
}

// An arrival is a message, and where it lies: in the link, in a buffer of the
// Mirror, or else in memory that is the caller's.
type arrival struct {
	bytes  []byte
	record int          // the size of its record, which the caller consumes
	buffer *loan.Buffer // which the caller frees
}

// receive waits for a message. One that comes in pieces is put together in buf
// if it fits. If bufferFor is set, it replaces buf once the length is known.
func (m *Messages) receive(ctx context.Context, buf []byte, bufferFor func(total int) []byte) (arrival, error) {
	message := buf
	if m.part != nil {
		message, m.part = m.part, nil
	}
	for m.broken == nil {
		data, err := m.in.Peek(ctx)
		if err != nil {
			if ctx.Err() != nil {
				m.keep(message, buf)
			} else {
				m.total = 0
			}
			return arrival{}, m.opError("receive", err)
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
			return arrival{bytes: data[headerSize : headerSize+n], record: headerSize + int(n)}, nil
		case kind == recordLoan && m.mirror != nil && present >= wordSize && n <= uint64(m.maxSize):
			b, err := m.mirror.Resolve(loan.Reference(word(data, 1)), int(n))
			if err != nil {
				m.refuse("%v", err)
				continue
			}
			m.total = 0
			m.in.Release(headerSize + wordSize)
			return arrival{bytes: b.Bytes[:n], buffer: b}, nil
		case kind == recordPad:
			m.in.Release(1)
		case kind == recordBegin && n > 0 && n <= uint64(m.maxSize):
			if bufferFor != nil {
				buf = bufferFor(int(n))
			}
			m.total, message = int(n), buf
			m.in.Release(headerSize)
		case kind == recordPiece && n > 0 && n <= present && m.total > 0 && n <= uint64(m.total-len(message)):
			message = append(m.grow(message, int(n)), data[headerSize:headerSize+n]...)
			m.in.Release(headerSize + int(n))
			if len(message) < m.total {
				continue
			}
			if m.total = 0; len(message) <= cap(buf) && !sameStart(message, buf) {
				message = append(buf, message...)
			}
			return arrival{bytes: message}, nil
		default:
			m.refuse("a record of kind %d and length %d is out of place or too long", kind, n)
		}
	}
	return arrival{}, m.broken
}

func (m *Messages) refuse(format string, args ...any) {
	m.total, m.broken = 0, m.opError("receive", protocolError(format, args...))
	m.broke(m.broken)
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
