package rdma

import (
	"math/bits"

	"github.com/verbline/verbline/internal/verbs"
)

// A work request's ID is the endpoint's tag, this bit for a receive, and for a
// send its sequence number.
const (
	idReceive = 1 << 32
	tagShift  = 33
)

// A SendQueue counts the room in an endpoint's send queue, and keeps a record R
// of each request until it has completed. The endpoint's lock guards it.
type SendQueue[R any] struct {
	endpoint   *Endpoint
	head, tail uint32 // sequence numbers: the next to post, and the oldest outstanding
	unsignaled int
	records    []R // the length is a power of two
}

// Init prepares the queue, in Session.Prepare.
func (q *SendQueue[R]) Init(ep *Endpoint) {
	q.endpoint, q.records = ep, make([]R, 1<<bits.Len(uint(ep.needs.Sends-1)))
}

// Room returns how many more requests fit.
func (q *SendQueue[R]) Room() int { return q.endpoint.needs.Sends - int(q.head-q.tail) }

// Unsignaled returns how many of the newest requests will have no completion.
// The session signals often enough that a full queue always has one coming.
func (q *SendQueue[R]) Unsignaled() int { return q.unsignaled }

// Push adds a request, for which there is Room, to the next PostSends.
func (q *SendQueue[R]) Push(record R, work verbs.SendRequest) {
	work.ID = q.endpoint.tag | uint64(q.head)
	q.records[q.head&uint32(len(q.records)-1)] = record
	q.head++
	if q.unsignaled++; work.Flags&verbs.Signaled != 0 {
		q.unsignaled = 0
	}
	q.endpoint.batch = append(q.endpoint.batch, work)
}

// Pop removes the oldest record, unless it is later than the request through.
func (q *SendQueue[R]) Pop(through uint32) (record R, ok bool) {
	if through-q.tail >= q.head-q.tail {
		return record, false
	}
	oldest := &q.records[q.tail&uint32(len(q.records)-1)]
	record, *oldest = *oldest, record
	q.tail++
	return record, true
}

// Newest returns the sequence number of the last request that was pushed.
func (q *SendQueue[R]) Newest() uint32 { return q.head - 1 }

// PostSends posts the requests that were pushed, in one call of the driver.
func (ep *Endpoint) PostSends() {
	if len(ep.batch) == 0 {
		return
	}
	ep.counts.posts++
	ep.counts.requests += uint64(len(ep.batch))
	if ep.device.IWARP() {
		ep.order.posted(ep.batch)
	}
	_, err := ep.qp.PostSend(ep.batch)
	ep.batch = ep.batch[:0]
	if err != nil {
		ep.failLocked(driverFault("post a send", err))
	}
}

// PostReceives posts again the n receives that completed longest ago.
func (ep *Endpoint) PostReceives(n int) {
	if n == 0 {
		return
	}
	size := ep.needs.ReceiveSize
	ep.reposts = ep.reposts[:0]
	for range n {
		buffer := ep.receives.Buffer((ep.next+ep.posted)%ep.needs.Receives*size, size)
		ep.reposts = append(ep.reposts, verbs.RecvRequest{ID: ep.tag | idReceive, Local: buffer})
		ep.posted++
	}
	ep.counts.posts++
	ep.counts.requests += uint64(n)
	if _, err := ep.qp.PostRecv(ep.reposts); err != nil {
		ep.failLocked(driverFault("post a receive", err))
	}
}

// dispatcher is an Endpoint as the cqpool.Handler of its slot.
type dispatcher struct{ *Endpoint }

func (ep dispatcher) Complete(batch []verbs.Completion) {
	ep.Lock()
	defer ep.Unlock()
	if ep.finished {
		return // its session may have gone on with another endpoint
	}
	for i := range batch {
		switch done := &batch[i]; {
		case done.ID>>tagShift != ep.tag>>tagShift:
		case done.Status != verbs.Success:
			if done.ID&idReceive != 0 {
				ep.drained.Notify() // receives complete in order, so no message follows
			}
			ep.failLocked(completionFault(done.Status, done.Vendor))
		case done.ID&idReceive != 0:
			ep.received(done)
		default:
			ep.session.Sent(ep.order.completed(uint32(done.ID)))
		}
	}
	ep.session.Progress()
	if ep.fault != nil && ep.posted == 0 {
		ep.drained.Notify() // no receive is left to flush
	}
}

func (ep dispatcher) Fail(err error) {
	ep.fail(queueFault(err))
	ep.drained.Notify()
}

// received passes on the next message. That goes on after a fault, since what
// arrived before the fault still counts, but not after the peer's own violation.
func (ep *Endpoint) received(done *verbs.Completion) {
	if ep.err != nil {
		return
	}
	size := ep.needs.ReceiveSize
	buffer := ep.receives.Bytes[ep.next*size:][:min(done.Length, uint32(size))]
	ep.next, ep.posted = (ep.next+1)%ep.needs.Receives, ep.posted-1
	ep.Heard()
	if err := ep.session.Received(buffer, done); err != nil {
		ep.Violation(err)
		return
	}
	if !ep.established && ep.listener != nil {
		ep.handOver()
	}
}
