// Package loan has the buffers of messages that are lent many at a time.
//
// A sender's Pool is made of segments, each of which holds up to 64 buffers of one
// size. The receiver has a Mirror of every segment: the same pages on shm, and on
// rdma a copy that the sender's device writes to. A message in such a buffer
// travels as a reference. All other messages use a Heap, and are copied.
//
// The package does no I/O. Package channel carries what the two ends tell each other.
package loan

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// A Buffer is memory for one message.
type Buffer struct {
	Bytes []byte

	home   home
	index  int           // in its segment
	ticket atomic.Uint64 // odd while a user has the buffer
}

// A home is where a Buffer goes back to.
type home interface{ takeBack(*Buffer) }

// A Ticket names one period in which a user has a Buffer.
type Ticket uint64

// Lend gives the buffer to a user.
func (b *Buffer) Lend() Ticket { return Ticket(b.ticket.Add(1)) }

// Reclaim takes the buffer from its user, and reports false if that has been done.
func (b *Buffer) Reclaim(t Ticket) bool { return b.ticket.CompareAndSwap(uint64(t), uint64(t)+1) }

// Free gives back a buffer that no user has.
func (b *Buffer) Free() { b.home.takeBack(b) }

// A Heap reuses buffers of the Go heap, until the collector finds them idle. Each
// belongs to one channel, so that no buffer shows the bytes of another. The zero
// value is ready.
type Heap struct {
	once   sync.Once
	bySize *[bits.UintSize]sync.Pool // by the bit length of a capacity
}

func (h *Heap) pool(size int) *sync.Pool {
	h.once.Do(func() { h.bySize = new([bits.UintSize]sync.Pool) })
	return &h.bySize[bits.Len(uint(max(size, minBuffer)-1))]
}

// Reuse returns a Buffer for n bytes without allocating them. Its Bytes may
// therefore be too short, and the caller may replace them.
func (h *Heap) Reuse(n int) *Buffer {
	if b, ok := h.pool(n).Get().(*Buffer); ok {
		return b
	}
	return &Buffer{home: h}
}

// Get returns a Buffer with a capacity of at least n bytes.
func (h *Heap) Get(n int) *Buffer {
	b := h.Reuse(n)
	if cap(b.Bytes) < n {
		b.Bytes = make([]byte, bufferSize(n))
	}
	return b
}

func (h *Heap) takeBack(b *Buffer) { h.pool(cap(b.Bytes)).Put(b) }
