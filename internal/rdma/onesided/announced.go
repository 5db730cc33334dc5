package onesided

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/link"
)

// announcing keeps an Announced write ahead of the message that tells of it, when
// the queue pair fails with both in flight. A queue pair works in order. So if the
// peer has any byte that was posted behind the write, the write has taken effect.
// Otherwise the peer has not been told, and the write is sent again before the stream.
type announcing struct {
	repeating bool  // such a write may be waiting
	stuck     error // why it cannot be sent again
}

// isFollowed reports whether op has been posted, so that its message may be under way.
func isFollowed(op *link.Operation) bool { return op.Follower != 0 }

// Arrived ends the interrupted writes that the peer has been told of, given how much
// of the stream it has received.
func (q *Queue) Arrived(received uint64) {
	q.waiting, q.first = slices.DeleteFunc(q.waiting[q.first:], func(op *link.Operation) bool {
		arrived := isFollowed(op) && received >= op.Follower
		if arrived {
			op.Done(nil)
		}
		return arrived
	}), 0
}

// HoldsStream reports whether the stream must wait for a write to be posted again.
func (q *Queue) HoldsStream() bool {
	if q.repeating {
		q.repeating = slices.ContainsFunc(q.waiting[q.first:], isFollowed)
	}
	return q.repeating
}

// Stuck returns an error if the stream would be held for good. The session must then
// end, since the message may not arrive without its write.
func (q *Queue) Stuck() error {
	if q.stuck == nil {
		return nil
	}
	return fmt.Errorf("a write whose notification is under way cannot be repeated on the new link: %w", q.stuck)
}
