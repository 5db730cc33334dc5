package channel

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/loan"
)

const (
	// A device writes a message to the receiver's Mirror only between these sizes.
	// A smaller one is copied sooner than the write is acknowledged.
	minWritten, maxWritten = 64 << 10, 1 << 30

	// A Pool has room for this many of the largest messages, and at least minPool bytes.
	largestInPool = 4
	minPool       = 16 << 20
)

// loans is a mux's part in loans: the Pool for what it sends, and the Mirror of
// the peer's. It implements loan.Receiver.
type loans struct {
	mux    *mux
	pool   *loan.Pool
	mirror *loan.Mirror
	// On rdma a Mirror pins memory, which an end agrees to by calling Take.
	taking, peerTaking atomic.Bool
}

func newLoans(m *mux, maxSize int) *loans {
	config := loan.Config{Limit: max(loan.Room(largestInPool, maxSize), minPool), Payer: m.payer}
	if m.fabric != nil {
		config.Domain = m.fabric.Domain()
	}
	l := &loans{mux: m}
	l.pool = loan.NewPool(config, l)
	l.mirror = loan.NewMirror(config, func(id int, mask uint64) {
		m.post(notice{kind: frameReturned, words: words{uint64(id), mask}})
	})
	return l
}

// Offer implements loan.Receiver.
func (l *loans) Offer(shape loan.Shape, file *os.File) {
	n := notice{kind: frameSegment, words: words{uint64(shape.ID), uint64(shape.BufferSize)}}
	if file != nil {
		n.files = []*os.File{file}
	}
	l.mux.post(n)
}

// Withdraw implements loan.Receiver.
func (l *loans) Withdraw(id int) { l.mux.post(notice{kind: frameWithdraw, words: words{uint64(id)}}) }

// suit reports whether a message of n bytes should travel as a reference.
func (l *loans) suit(n int) bool {
	if l == nil || l.mux.fabric == nil {
		return l != nil && n > 0
	}
	return n >= minWritten && n <= maxWritten && l.peerTaking.Load()
}

// receive handles the frames from frameSegment to frameTaking.
func (l *loans) receive(f frame, body []byte) (err error) {
	switch f.kind {
	case frameSegment:
		err = l.receiveSegment(word(body, 0), word(body, 1))
	case frameMirrored:
		err = l.pool.Answered(word(body, 0), f.code == 1, link.Key{Addr: word(body, 1), RKey: uint32(word(body, 2))})
	case frameWithdraw:
		err = l.mirror.Remove(word(body, 0))
	case frameReturned:
		err = l.pool.Returned(word(body, 0), word(body, 1))
	default:
		l.peerTaking.Store(true)
	}
	if err != nil {
		return protocolError("%v", err)
	}
	return nil
}

// receiveSegment answers an offer. If this end lacks the memory or a descriptor,
// it refuses, and the sender copies its messages.
func (l *loans) receiveSegment(id, bufferSize uint64) (err error) {
	var file *os.File
	if l.mux.files != nil {
		var files []*os.File
		if files, err = l.mux.files.takeFiles(1); err == nil {
			file = files[0]
			defer file.Close()
		}
	} else if !l.taking.Load() {
		return errors.New("it offers a segment of loans that nobody asked for")
	}
	answer := notice{kind: frameMirrored, words: words{id}}
	if err == nil {
		var key link.Key
		if key, err = l.mirror.Add(id, bufferSize, file); err == nil {
			answer.code, answer.words = 1, words{id, key.Addr, uint64(key.RKey)}
		}
	}
	if errors.Is(err, loan.ErrFaulty) {
		return err
	}
	l.mux.post(answer)
	return nil
}

// Loan returns a buffer of at least n bytes for a later SendLoan.
func (c *Channel) Loan(ctx context.Context, n int) (b *loan.Buffer, err error) {
	if n < 0 || n > c.maxSize {
		return nil, c.badSize(n)
	}
	if err = cmp.Or(c.mux.failure(), ctx.Err()); err == nil && c.mux.loans.suit(n) {
		b, err = c.mux.loans.pool.Get(ctx, n)
	}
	if b == nil && err == nil {
		b = c.outHeap.Get(n)
	}
	return b, c.opError("send", err)
}

// SendLoan sends the first n of the bytes that a buffer was lent for, and takes
// the buffer over whatever the outcome.
func (c *Channel) SendLoan(ctx context.Context, b *loan.Buffer, lent, n int) error {
	if n < 0 || n > lent {
		b.Free()
		return fmt.Errorf("cannot send %d bytes of a loan of %d", n, lent)
	}
	if !b.Pooled() || !c.mux.loans.suit(n) {
		defer b.Free()
		return c.Send(ctx, b.Bytes[:n])
	}
	if c.mux.fabric != nil {
		write, registered := b.Write(n)
		if !registered {
			b.Free()
			return c.opError("send", c.mux.failure())
		}
		if err := c.mux.pipeline.Push(ctx, write, b); err != nil {
			return c.opError("send", err)
		}
	}
	return c.opError("send", c.sendReference(ctx, b, n))
}

func (m *Messages) sendReference(ctx context.Context, b *loan.Buffer, n int) error {
	const size = headerSize + wordSize
	err := m.out.Lock(ctx)
	if err == nil {
		defer m.out.Unlock()
	}
	for err == nil {
		var room []byte
		if room, err = m.out.Reserve(ctx, size); len(room) == size {
			binary.LittleEndian.PutUint64(room, recordHeader(recordLoan, n))
			binary.LittleEndian.PutUint64(room[headerSize:], uint64(b.HandOver()))
			return m.out.Commit(size, false)
		}
		if err == nil {
			err = m.pad(room)
		}
	}
	b.Free()
	return err
}

// Take returns the next message in a buffer, which the caller frees.
func (c *Channel) Take(ctx context.Context) ([]byte, *loan.Buffer, error) {
	if l := c.mux.loans; l != nil && c.mux.fabric != nil && !l.taking.Load() && !l.taking.Swap(true) {
		c.mux.post(notice{kind: frameTaking})
	}
	if err := c.in.Lock(ctx); err != nil {
		return nil, nil, c.opError("receive", err)
	}
	defer c.in.Unlock()
	var b *loan.Buffer
	got, err := c.receive(ctx, nil, func(total int) []byte {
		if b != nil {
			b.Free() // the sender has given up the message that it was for
		}
		b = c.inHeap.Reuse(total)
		return b.Bytes[:0]
	})
	if b != nil && (err != nil || got.record > 0 || got.buffer != nil) {
		b.Free()
		b = nil
	}
	switch {
	case err != nil:
		return nil, nil, err
	case got.buffer != nil:
		b = got.buffer
	case got.record > 0:
		b = c.inHeap.Get(len(got.bytes))
		got.bytes = append(b.Bytes[:0], got.bytes...)
		c.in.Release(got.record)
	default:
		if b == nil { // an earlier call received the start
			b = c.inHeap.Reuse(len(got.bytes))
		}
		b.Bytes = got.bytes
	}
	return slices.Clip(got.bytes), b, nil
}
