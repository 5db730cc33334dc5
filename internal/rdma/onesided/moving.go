package onesided

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/link"
)

// maxKeys bounds the keys that a queue remembers for a peer that is not at home.
const maxKeys = 1024

var errKeyUnknown = fmt.Errorf("the peer's memory was revoked, or cannot be pinned on the device that it uses now: %w", syscall.EACCES)

// Away is what a Queue needs while either end of its connection is on another
// device than its first.
type Away struct {
	// PeerMoved says that the peer's keys must be translated, and NoAtomics that
	// the peer is not on the adapter which granted them.
	PeerMoved, NoAtomics bool
	// Background runs work without the session's lock, and then done with it.
	Background func(work, done func())
}

// moving is a Queue's state across the queue pairs of one connection.
type moving struct {
	keys    map[link.Key]link.Key // the peer's, at home and on its present device
	asking  bool                  // the peer has been asked for the key of the first operation
	wanted  bool                  // it has yet to be asked
	pinning bool                  // the first operation's local memory is being pinned
	doubted []*link.Operation     // were in flight when the last queue pair failed
}

// resolve reports whether the first operation has what it needs on the present
// devices. If not, it has that fetched, or else ends the operation and reports ended.
func (q *Queue) resolve(op *link.Operation) (remote link.Key, ok, ended bool) {
	local := op.Local.(*registration)
	remote, known := op.Remote, true
	if q.PeerMoved {
		remote, known = q.keys[op.Remote]
	}
	switch atomic := op.Verb == link.FetchAdd || op.Verb == link.CompareSwap; {
	case q.asking || q.wanted || q.pinning:
	case atomic && (q.NoAtomics || !q.Device.Limits.Atomics):
		q.endFirst(link.ErrAtomicsUnavailable)
		return remote, false, true
	case local.on(q.Device) == nil:
		var err error
		device := q.Device
		q.pinning = true
		q.Background(func() { _, err = local.pinOn(device) }, func() {
			if q.pinning = false; err != nil {
				q.endFirst(err)
			}
		})
	case !known:
		q.wanted = true
	default:
		return remote, true, false
	}
	return remote, false, false
}

// endFirst ends the first operation, of which nothing is on the send queue.
func (q *Queue) endFirst(err error) {
	q.waiting[q.first].Done(err)
	q.waiting[q.first] = nil
	q.first, q.offset = q.first+1, 0
}

// WantsKey reports whether the session should ask the peer for the key that Ask returns.
func (q *Queue) WantsKey() bool { return q.wanted }

// Ask returns the key that the peer is asked to translate.
func (q *Queue) Ask() link.Key {
	q.wanted, q.asking = false, true
	return q.waiting[q.first].Remote
}

// Translated takes the peer's answer to Ask.
func (q *Queue) Translated(key link.Key, found bool) error {
	if !q.asking {
		return errors.New("it translated a key unasked")
	}
	if q.asking = false; !found {
		q.endFirst(errKeyUnknown)
		return nil
	}
	if q.keys == nil || len(q.keys) == maxKeys {
		q.keys = map[link.Key]link.Key{}
	}
	q.keys[q.waiting[q.first].Remote] = key
	return nil
}

// ForgetKeys drops the translations, since a device may use a revoked key again.
// It keeps them while an operation is posted in part.
func (q *Queue) ForgetKeys() {
	if q.offset == 0 {
		clear(q.keys)
	}
}

// Idle reports whether no operation is posted, in full or in part.
func (q *Queue) Idle() bool { return q.pieces == 0 && q.offset == 0 && !q.confirm }

// Begun reports whether the first operation is posted in part.
func (q *Queue) Begun() bool { return q.offset > 0 || q.confirm }

// Interrupt takes back the pieces that were on the send queue of a destroyed queue
// pair, in order. Reads will start again. Writes and atomics wait for Doubt.
func (q *Queue) Interrupt(pieces []Piece) {
	var posted, again []*link.Operation
	for _, p := range pieces {
		if p.last {
			posted = append(posted, p.op)
		}
	}
	if q.Begun() {
		posted, q.first = append(posted, q.waiting[q.first]), q.first+1
	}
	for _, op := range posted {
		if op.Verb == link.Read || op.Repeatable {
			again = append(again, op)
		} else {
			q.doubted = append(q.doubted, op)
		}
	}
	q.waiting, q.first = slices.Concat(again, q.waiting[q.first:]), 0
	q.offset, q.confirm, q.pieces, q.bytes, q.fetches = 0, false, 0, 0, 0
	q.moving = moving{doubted: q.doubted}
}

// Doubt ends the writes and atomics that were interrupted, once the peer has
// destroyed its queue pair too, so that none of them can still take effect.
func (q *Queue) Doubt(err error) {
	for _, op := range q.doubted {
		op.Done(err)
	}
	q.doubted = nil
}
