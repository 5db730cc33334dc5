package onesided

import "github.com/verbline/verbline/internal/link"

// minStriped is the smallest operation that may go to another queue pair. Package
// remote cuts a large read or write into operations of 64 or 256 KiB.
const minStriped = 32 << 10

// Surplus reports whether the first operation is large, and would wait behind
// others on this queue pair.
func (q *Queue) Surplus() bool {
	if q.bytes < minStriped || !q.Waiting() || q.Begun() {
		return false
	}
	op := q.waiting[q.first]
	return op.Length >= minStriped && !op.Announced // which must be on the stream's queue pair
}

// Load returns how many bytes the operations on the send queue move.
func (q *Queue) Load() int { return q.bytes }

// Takes reports whether q has room for the Surplus of from, and can start it at
// once. If q lacks a key or pinned memory for it, q gets those for a later one.
func (q *Queue) Takes(from *Queue) bool {
	if q.Waiting() || q.bytes >= maxPostedBytes {
		return false
	}
	_, ok, _ := q.prepare(from.waiting[from.first])
	return ok
}

// Take moves the Surplus of from to q.
func (q *Queue) Take(from *Queue) { q.add(from.removeFirst()) }

// Inherit takes all operations of a queue that has been interrupted.
func (q *Queue) Inherit(from *Queue) {
	for from.Waiting() {
		q.add(from.removeFirst())
	}
	q.doubted, from.doubted = append(q.doubted, from.doubted...), nil
}

// Empty reports whether the queue has no operation at all.
func (q *Queue) Empty() bool { return q.Idle() && !q.Waiting() && len(q.doubted) == 0 }

func (q *Queue) removeFirst() *link.Operation {
	op := q.waiting[q.first]
	q.waiting[q.first] = nil
	q.first, q.offset = q.first+1, 0
	return op
}
