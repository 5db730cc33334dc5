package loan

import (
	"math"
	"math/bits"
)

const (
	// MaxSegments is the most segments that a Pool has.
	MaxSegments = 1024

	maxBuffers = 64 // in a segment: one for each bit of a mask
	minBuffer  = 256
	// usualSegment is the most bytes in a segment of several buffers.
	usualSegment = 1 << 20
	// headerSize is the room before a shared segment's buffers. It starts with the
	// mask of the buffers that the receiver has returned.
	headerSize = 4096
)

// bufferSize rounds n up to a power of two, or for large messages to a quarter of one.
func bufferSize(n int) int {
	step := 1 << bits.Len(uint(max(n, minBuffer)-1))
	if step > usualSegment/4 {
		step /= 8
	}
	return (max(n, 1) + step - 1) / step * step
}

// A Shape describes a segment.
type Shape struct {
	ID         int // below MaxSegments, and used again after the segment has gone
	BufferSize int
}

func (s Shape) count() int { return min(max(usualSegment/s.BufferSize, 1), maxBuffers) }

// size returns the bytes that the segment maps.
func (s Shape) size() int { return headerSize + s.count()*s.BufferSize }

// all returns the mask of all the segment's buffers.
func (s Shape) all() uint64 { return math.MaxUint64 >> (maxBuffers - s.count()) }

// carve divides a segment's memory into buffers.
func (s Shape) carve(mem []byte, h home) []Buffer {
	buffers := make([]Buffer, s.count())
	for i := range buffers {
		start := headerSize + i*s.BufferSize
		buffers[i].Bytes, buffers[i].home, buffers[i].index = mem[start:start+s.BufferSize:start+s.BufferSize], h, i
	}
	return buffers
}

// Room returns the bytes of the segments that count buffers of n bytes each need at most.
func Room(count, n int) int64 {
	const largest = 1 << 40 // keeps the sum from overflowing
	return int64(count) * int64(Shape{BufferSize: bufferSize(int(min(int64(n), largest)))}.size())
}

// A Reference names a buffer of a Pool: its segment, and in the low byte its index.
type Reference uint64
