package onesided

import (
	"errors"
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// Operations go out in pieces, and only so many at once, so that the stream and
// keepalives never wait behind a gigabyte.
const (
	maxPiece       = 256 << 10
	maxPostedBytes = 2 << 20
)

// A Queue turns operations into work requests. It posts nothing itself: the
// session that owns the send queue takes requests from Next, and reports their
// completions. The session sets the exported fields, and its lock guards the queue.
type Queue struct {
	Home       Domain       // of the local registrations
	Device     *rdma.Device // of the present queue pair
	Beacon     link.Key     // a byte that the peer lets this side READ
	Inline     int          // the most bytes in an inline request
	MaxPieces  int          // its share of the send queue
	MaxFetches int          // the most READs and atomics at once that both devices allow

	Resumable bool   // so Operation.Posted is called only for an Announced write
	Position  uint64 // how much of the stream has been posted
	// ConfirmWrites puts a READ behind each write. An adapter acknowledges a WRITE
	// before it is in memory, which only requests through the same adapter cannot see.
	ConfirmWrites bool
	Away
	moving
	announcing

	waiting []*link.Operation // from first on, not yet posted in full
	first   int
	offset  uint32 // of the next piece of waiting[first]
	confirm bool   // its pieces are posted, and only the READ that proves their arrival is left

	pieces, bytes int // on the send queue
	fetches       int // READs and atomics there, keepalives included
}

// A Piece is the record of one work request of an operation.
type Piece struct {
	op          *link.Operation
	length      uint32
	fetch, last bool
}

// Start checks an operation and queues it.
func (q *Queue) Start(op *link.Operation) error {
	if err := q.check(op); err != nil {
		return err
	}
	q.add(op)
	return nil
}

func (q *Queue) add(op *link.Operation) {
	if len(q.waiting) == cap(q.waiting) && q.first >= len(q.waiting)/2 {
		q.waiting, q.first = slices.Delete(q.waiting, 0, q.first), 0
	}
	q.waiting = append(q.waiting, op)
}

func (q *Queue) check(op *link.Operation) error {
	local, _ := op.Local.(*registration)
	atomic := op.Verb == link.FetchAdd || op.Verb == link.CompareSwap
	length := uint64(op.Length)
	if atomic {
		length = 8
	}
	switch {
	case op.Verb != link.Read && op.Verb != link.Write && !atomic:
		return fmt.Errorf("unknown remote operation %d", op.Verb)
	case atomic && !q.Home.Atomics():
		return fmt.Errorf("%s has no atomic operations: %w", q.Home.Device.Name, errors.ErrUnsupported)
	case local == nil || local.domain != q.Home || local.closed.Load():
		return fmt.Errorf("the local memory is not registered with %s", q.Device.Name)
	case op.LocalOffset > uint64(len(local.bytes)) || length > uint64(len(local.bytes))-op.LocalOffset:
		return fmt.Errorf("%d bytes at %d lie outside the %d that are registered", length, op.LocalOffset, len(local.bytes))
	case op.Verb != link.Write && local.rights&(link.Sink|link.PeerWrite) == 0:
		return errors.New("the local memory is not registered as a destination")
	}
	return nil
}

// Waiting reports whether an operation has not been posted in full.
func (q *Queue) Waiting() bool { return q.first < len(q.waiting) }

// Next returns the next request of a Waiting operation, if the limits allow one.
// With probeDue it starts no READ or atomic, so that a keepalive gets its turn.
func (q *Queue) Next(probeDue bool) (p Piece, work verbs.SendRequest, ok bool) {
	op, remote := q.resolve()
	if op == nil {
		return p, work, false
	}
	p = Piece{op: op, length: 8, fetch: op.Verb != link.Write || q.confirm, last: true}
	if q.pieces >= q.MaxPieces || q.bytes >= maxPostedBytes || p.fetch && (q.fetches >= q.MaxFetches || probeDue) {
		return p, work, false
	}
	work = verbs.SendRequest{
		RemoteAddr: remote.Addr + op.RemoteOffset + uint64(q.offset),
		RKey:       remote.RKey,
		CompareAdd: op.Operand,
		Swap:       op.Swap,
	}
	switch op.Verb {
	case link.FetchAdd:
		work.Opcode = verbs.FetchAdd
	case link.CompareSwap:
		work.Opcode = verbs.CompareSwap
	case link.Read, link.Write:
		p.length = min(op.Length-q.offset, maxPiece, uint32(q.Device.MaxMessage()))
		p.last = q.offset+p.length == op.Length
		if p.fetch {
			work.Opcode = verbs.Read
		} else if work.Opcode = verbs.Write; p.length > 0 && int(p.length) <= q.Inline {
			work.Flags = verbs.Inline
		}
	}
	work.Local = op.Local.(*registration).on(q.Device).Buffer(int(op.LocalOffset)+int(q.offset), int(p.length))
	if q.confirm {
		work, q.confirm = q.beaconRead(), false
	} else if p.last && !p.fetch && (q.ConfirmWrites || q.Device.IWARP()) {
		p.last, q.confirm = false, true // on iWARP, a WRITE completes when it has left
	}
	if p.fetch {
		q.fetches++
	}
	q.pieces, q.bytes, q.offset = q.pieces+1, q.bytes+int(p.length), q.offset+p.length
	if p.last {
		if op.Announced {
			op.Follower = q.Position + 1
		}
		if op.Posted != nil && (op.Announced || !q.Resumable) {
			op.Posted()
		}
		q.removeFirst()
	}
	return p, work, true
}

// Completed accounts for a piece, and reports whether its completion was an
// answer from the peer.
func (q *Queue) Completed(p Piece) (answered bool) {
	q.pieces, q.bytes = q.pieces-1, q.bytes-int(p.length)
	if p.fetch {
		q.fetches--
	}
	p.End(nil)
	return p.fetch || !q.Device.IWARP()
}

// End gives err to the piece's operation, if the piece is its last.
func (p Piece) End(err error) {
	if p.last {
		p.op.Done(err)
	}
}

// Fail ends the operations that are Waiting. The session has called End for the
// pieces on the send queue, and the queue pair is destroyed.
func (q *Queue) Fail(err error) {
	q.Doubt(err)
	for _, op := range q.waiting[q.first:] {
		op.Done(err)
	}
	q.waiting, q.first = nil, 0
}

// Probe returns a READ of the peer's beacon, if one more READ is allowed.
func (q *Queue) Probe() (work verbs.SendRequest, ok bool) {
	if q.fetches >= q.MaxFetches {
		return work, false
	}
	q.fetches++
	return q.beaconRead(), true
}

// Probed accounts for the completion of a Probe.
func (q *Queue) Probed() { q.fetches-- }

func (q *Queue) beaconRead() verbs.SendRequest {
	_, sink := q.Device.Beacon()
	return verbs.SendRequest{Opcode: verbs.Read, Local: sink, RemoteAddr: q.Beacon.Addr, RKey: q.Beacon.RKey}
}
