package onesided

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/link"
)

// maxKeys bounds the keys that a queue remembers for a peer that is not at home.
const maxKeys = 1024

// A Translation is the owner's answer when it is asked for a key on its present device.
type Translation uint8

// The answers.
const (
	Revoked Translation = iota
	Found
	NotPinned
)

var (
	errRevoked   = fmt.Errorf("the peer's memory was revoked: %w", syscall.EACCES)
	errNotPinned = fmt.Errorf("the peer cannot pin its memory on the device that it uses now: %w", syscall.EACCES)
)

// Away is what a Queue needs while either end of its connection is on another
// device than its first.
type Away struct {
	// PeerMoved says that the peer's keys must be translated, and NoAtomics that
	// the peer is not on the adapter which granted them.
	PeerMoved, NoAtomics bool
	// MayReturn says that the first rail is thought to work. An operation that needs
	// it then waits, and does not fail.
	MayReturn bool
	// Background runs work without the session's lock, and then done with it.
	Background func(work, done func())
}

// A remoteName tells apart two registrations of the peer's that have had the same key.
type remoteName struct {
	key        link.Key
	attachment uint64
}

// A refusal is why memory at one end cannot be used on the present device.
type refusal struct {
	local  *registration
	remote remoteName
	err    error
}

// moving is a Queue's state on one queue pair, apart from doubted.
type moving struct {
	keys      map[remoteName]link.Key // the peer's, on its present device
	asked     remoteName
	asking    bool // the peer has been asked for that key
	wanted    bool // it has yet to be asked
	pinning   bool // local memory is being pinned
	refused   refusal
	needsHome bool
	doubted   []*link.Operation // were in flight when the last queue pair failed
}

// prepare reports whether op has what it needs on the present devices. If not, it
// has that fetched, or returns why it cannot be had.
func (q *Queue) prepare(op *link.Operation) (remote link.Key, ok bool, err error) {
	local, name := op.Local.(*registration), remoteName{op.Remote, op.Attachment}
	remote, known := op.Remote, true
	if q.PeerMoved {
		remote, known = q.keys[name]
	}
	switch pinned := local.on(q.Device) != nil; {
	case (op.Verb == link.FetchAdd || op.Verb == link.CompareSwap) && (q.NoAtomics || !q.Device.Limits.Atomics):
		err = link.ErrAtomicsUnavailable
	case known && pinned:
		ok = true
	case !pinned && q.refused.local == local, !known && q.refused.remote == name:
		err = q.refused.err
	case q.asking || q.wanted || q.pinning:
	case !pinned:
		q.pin(local)
	default:
		q.asked, q.wanted = name, true
	}
	return remote, ok, err
}

func (q *Queue) pin(local *registration) {
	var err error
	device := q.Device
	q.pinning = true
	q.Background(func() { _, err = local.pinOn(device) }, func() {
		if q.pinning = false; err != nil {
			q.refused = refusal{local: local, err: err}
		}
	})
}

// resolve returns the first operation if it can be posted, and the key to use. It
// ends those before it that never can.
func (q *Queue) resolve() (*link.Operation, link.Key) {
	for q.Waiting() {
		remote, ok, err := q.prepare(q.waiting[q.first])
		if ok {
			return q.waiting[q.first], remote
		}
		worksAtHome := err != nil && !errors.Is(err, errRevoked)
		if q.needsHome = q.needsHome || worksAtHome; err == nil || worksAtHome && q.MayReturn {
			break
		}
		if worksAtHome && isFollowed(q.waiting[q.first]) {
			q.stuck = err
			break
		}
		q.removeFirst().Done(err)
	}
	return nil, link.Key{}
}

// NeedsHome reports whether an operation has been impossible on this queue pair's
// devices: an atomic, or one whose memory cannot be pinned there.
func (q *Queue) NeedsHome() bool { return q.needsHome }

// WantsKey reports whether the session should ask the peer for the key that Ask returns.
func (q *Queue) WantsKey() bool { return q.wanted }

// Ask returns the key that the peer is asked to translate.
func (q *Queue) Ask() link.Key {
	q.wanted, q.asking = false, true
	return q.asked.key
}

// Translated takes the peer's answer to Ask.
func (q *Queue) Translated(key link.Key, answer Translation) error {
	if !q.asking {
		return errors.New("it translated a key unasked")
	}
	switch q.asking = false; answer {
	case Revoked:
		q.refused = refusal{remote: q.asked, err: errRevoked}
	case NotPinned:
		q.refused = refusal{remote: q.asked, err: errNotPinned}
	case Found:
		if q.keys == nil || len(q.keys) >= maxKeys && !q.Begun() {
			q.keys = map[remoteName]link.Key{}
		}
		q.keys[q.asked] = key
	}
	return nil
}

// Forget runs once a second. It lets what was refused be tried again. It also drops
// the translations that belong to no attachment, since a device may use a revoked
// key again, unless an operation is posted in part.
func (q *Queue) Forget() {
	if q.refused = (refusal{}); !q.Begun() {
		maps.DeleteFunc(q.keys, func(name remoteName, _ link.Key) bool { return name.attachment == 0 })
	}
}

// Withdraw implements link.Fabric.Withdraw for the queue's operations.
func (q *Queue) Withdraw(op *link.Operation) bool {
	i := slices.Index(q.waiting, op)
	if i < 0 || i == q.first && q.Begun() {
		return slices.Contains(q.doubted, op)
	}
	q.waiting = slices.Delete(q.waiting, i, i+1)
	op.Done(context.Canceled)
	return true
}

// Idle reports whether no operation is posted, in full or in part.
func (q *Queue) Idle() bool { return q.pieces == 0 && q.offset == 0 && !q.confirm }

// Begun reports whether the first operation is posted in part.
func (q *Queue) Begun() bool { return q.offset > 0 || q.confirm }

// Interrupt takes back the pieces that were on the send queue of a destroyed queue
// pair, in order. Reads will start again, and so will the writes that allow it. Other
// writes and atomics wait for Doubt.
func (q *Queue) Interrupt(pieces []Piece) {
	var posted, again []*link.Operation
	for _, p := range pieces {
		if p.last {
			posted = append(posted, p.op)
		}
	}
	if q.Begun() {
		posted = append(posted, q.removeFirst())
	}
	for _, op := range posted {
		if op.Verb == link.Read || op.Repeatable || isFollowed(op) {
			again = append(again, op)
		} else {
			q.doubted = append(q.doubted, op)
		}
	}
	q.waiting, q.first = slices.Concat(again, q.waiting[q.first:]), 0
	q.offset, q.confirm, q.pieces, q.bytes, q.fetches = 0, false, 0, 0, 0
	q.moving, q.repeating = moving{doubted: q.doubted}, true
}

// Doubt ends the writes and atomics that were interrupted, once the peer has
// destroyed its queue pair too, so that none of them can still take effect.
func (q *Queue) Doubt(err error) {
	for _, op := range q.doubted {
		op.Done(err)
	}
	q.doubted = nil
}
