package mesh

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
)

// A share is one process's part of the segment. That process writes all of it,
// except each queue's head.
type share struct {
	recvArm    *atomic.Uint64 // see sleeper
	left       *atomic.Uint64 // nonzero once the process has closed on purpose
	barriers   *atomic.Uint64 // how many it has entered
	barrierArm *atomic.Uint64
	queues     []byte
	buffers    [][]byte // the eager ones, then the fragments
}

// A queue carries records from one process to one process. Head and tail count
// bytes from the beginning, and never wrap.
type queue struct {
	tail    *atomic.Uint64 // the sender's store publishes records and their buffers
	sendArm *atomic.Uint64
	head    *atomic.Uint64 // the receiver's store gives them back
	ring    []byte
}

// carve divides a segment. Every process makes the same allocations, and so
// finds the same parts.
func (p Plan) carve(segment *pool.Segment) (shares []share, err error) {
	alloc := func(size int) (b []byte) {
		if err == nil {
			b, err = segment.Alloc(size, line)
		}
		return b
	}
	eager, fragments := p.buffers()
	for range p.Procs {
		state := alloc(stateBytes)
		s := share{queues: alloc(p.queueArea())}
		for range eager {
			s.buffers = append(s.buffers, alloc(p.EagerLimit))
		}
		for range fragments {
			s.buffers = append(s.buffers, alloc(p.MaxFragSize))
		}
		if err != nil {
			return nil, err
		}
		s.recvArm, s.left = pool.Word64(state, 0), pool.Word64(state, 8)
		s.barriers, s.barrierArm = pool.Word64(state, line), pool.Word64(state, line+8)
		shares = append(shares, s)
	}
	return shares, nil
}

func (p Plan) queue(from share, to int) queue {
	size := queueWords + p.ring()
	b := from.queues[to*size:][:size:size]
	return queue{tail: pool.Word64(b, 0), sendArm: pool.Word64(b, 8), head: pool.Word64(b, line), ring: b[queueWords:]}
}

// poisoned in a head or tail tells the other end that the queue is given up.
const poisoned = 1<<64 - 1

// headerBytes is also the alignment of records, so a header never wraps.
const headerBytes = 16

// A header starts each record, and describes one piece of a message.
type header struct {
	total  uint32 // bytes in the message
	offset uint32 // where the piece goes; 0 starts a message, and voids an unfinished one
	length uint32
	buffer uint32 // 0 if the piece follows in the ring, or 1 + the index of the sender's buffer
}

func (h header) put(b []byte) {
	binary.LittleEndian.PutUint64(b[8:], uint64(h.length)|uint64(h.buffer)<<32)
	binary.LittleEndian.PutUint64(b, uint64(h.total)|uint64(h.offset)<<32)
}

// readHeader loads each field exactly once.
func readHeader(b []byte) header {
	private := [headerBytes]byte(b)
	le := binary.LittleEndian
	return header{le.Uint32(private[0:]), le.Uint32(private[4:]), le.Uint32(private[8:]), le.Uint32(private[12:])}
}

// span is the room that the record takes in its ring.
func (h header) span() int {
	if h.buffer != 0 {
		return headerBytes
	}
	return headerBytes + roundUp(int(h.length), headerBytes)
}

// wrap brings an offset of less than twice the ring's size into the ring.
func (q *queue) wrap(offset int) int {
	if offset >= len(q.ring) {
		return offset - len(q.ring)
	}
	return offset
}

// inline returns the n bytes after the header at offset, in two parts.
func (q *queue) inline(offset, n int) (first, second []byte) {
	first = q.ring[offset+headerBytes:]
	if n <= len(first) {
		return first[:n], nil
	}
	return first, q.ring[:n-len(first)]
}
