package native

import (
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	sendDepth   = 64
	sendBuffers = 12 // frames whose SEND has not completed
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
	last    bool   // it is the closing frame, or follows that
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
}

// allowsFrame reports whether a frame fits, with spare buffers and slots left over.
func (q *sendQueue) allowsFrame(spare int) bool {
	return q.frames+spare < sendBuffers && q.Room() > spare
}

// takeBuffer returns the index of a free frame buffer.
func (q *sendQueue) takeBuffer() int {
	i := q.buffer
	q.buffer, q.frames = (i+1)%sendBuffers, q.frames+1
	return i
}

// push queues a request. It is signaled if it asks to be, and otherwise often
// enough that a full queue always has a completion coming.
func (q *sendQueue) push(r request, signal bool, work verbs.SendRequest) {
	if signal || r.kind != requestWrite && q.Unsignaled()+1 >= min(q.depth, sendBuffers)/2 {
		work.Flags |= verbs.Signaled
	}
	q.Push(r, work)
}
