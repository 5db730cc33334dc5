package native

import (
	"math"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	sendDepth   = 64
	sendBuffers = rdma.SendBuffersSize / frameSize // frames that may still need their bytes

	// A connection's own send buffers hold only small frames, which include all
	// but Data. For larger ones it borrows a block from the device's pool.
	smallPayload = link.MaxControl
	smallFrame   = headerSize + smallPayload

	never = math.MaxUint64 // a stream position that no peer reaches
)

// requestKind says what to do when a request on the send queue has completed.
type requestKind uint8

const (
	requestWrite   requestKind = iota // stream bytes; its frame follows
	requestFrame                      // frees a buffer
	requestWritten                    // frees a buffer, and the staging ring before through
	requestProbe
	requestPiece // of a one-sided operation
)

// A request is the record of one work request.
type request struct {
	kind    requestKind
	last    bool   // it is the Close or Declined frame, or follows that
	large   bool   // its buffer is in the block
	through uint64 // the stream position that had been posted
	piece   onesided.Piece
}

// sendQueue counts local room, which credits say nothing about: the peer may
// answer a frame before its completion has been polled.
type sendQueue struct {
	rdma.SendQueue[request]
	depth  int
	frames int // buffers in use
	buffer int // the next one

	// The device has copied an inline frame, so its buffer is free once the peer
	// has read the stream that far. Request and reply then need few completions.
	freeAt     [sendBuffers]uint64 // that position for each buffer, or never
	freedEarly int                 // frames that have not completed, and hold no buffer

	direct [sendBuffers]directFrame // for each buffer that Put filled last

	block     *rdma.Memory // the large buffers, or nil
	large     int          // how many of them are in use
	busy      bool         // one has been used in this second
	borrowing bool
	refused   bool // no block could be had in this second
}

// allowsFrame reports whether a frame fits, with spare buffers and slots left over.
func (q *sendQueue) allowsFrame(spare int) bool {
	return q.frames+spare < sendBuffers && q.Room() > spare
}

// payloadLimit returns the most bytes that the next frame can carry.
func (q *sendQueue) payloadLimit() int {
	if q.block == nil {
		return smallPayload
	}
	return maxPayload
}

// takeBuffer returns a free buffer for a frame of size bytes.
func (c *conn) takeBuffer(size int) (memory *rdma.Memory, offset int) {
	q := &c.queue
	i := q.buffer
	q.direct[i].bytes, q.freeAt[i] = nil, never
	if size <= c.Inline() {
		q.freeAt[i] = c.tx.posted
	}
	q.buffer, q.frames = (i+1)%sendBuffers, q.frames+1
	if size <= smallFrame {
		return c.frames, sendOffset + i*smallFrame
	}
	q.large, q.busy = q.large+1, true
	return q.block, i * frameSize
}

// freeRead frees the oldest buffers, as far as the peer's reading allows.
func (q *sendQueue) freeRead(consumed uint64) {
	for q.frames > 0 && q.freeAt[(q.buffer+sendBuffers-q.frames)%sendBuffers] <= consumed {
		q.frames, q.freedEarly = q.frames-1, q.freedEarly+1
	}
}

// frameCompleted frees the buffer of the oldest frame, unless freeRead has.
func (q *sendQueue) frameCompleted(r request) {
	if r.large {
		q.large--
	}
	if q.freedEarly > 0 {
		q.freedEarly--
	} else {
		q.frames--
	}
}

// borrowBlock tries to get large buffers. It may release the lock meanwhile.
func (c *conn) borrowBlock() {
	if q := &c.queue; q.block == nil && !q.refused && !q.borrowing && c.Endpoint.Ready() {
		q.borrowing = true
		block := c.BorrowSendBuffers() // the endpoint cannot finish meanwhile
		q.block, q.refused, q.busy, q.borrowing = block, block == nil, true, false
	}
}

// returnIdleBlock runs once a second, and gives back a block that was not used in it.
func (c *conn) returnIdleBlock() {
	q := &c.queue
	switch {
	case q.block == nil || q.busy || c.tx.lent || c.tx.unsent():
	case q.large > 0:
		c.probe() // its completion retires the unsignaled frames
	default:
		c.salvage()
		q.block = nil
		c.ReturnSendBuffers()
	}
	q.busy, q.refused = false, false
}

// push queues a request. It is signaled if it asks to be, and otherwise often
// enough that a full queue always has a completion coming.
func (q *sendQueue) push(r request, signal bool, work verbs.SendRequest) {
	unsignaled := q.Unsignaled() + 1
	halfFull := unsignaled >= q.depth/2 || min(unsignaled, q.frames) >= sendBuffers/2
	if signal || halfFull && r.kind != requestWrite {
		work.Flags |= verbs.Signaled
	}
	q.Push(r, work)
}
