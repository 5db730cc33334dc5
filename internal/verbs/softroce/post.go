package softroce

import (
	"fmt"
	"os"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// A send is a request on the send queue.
type send struct {
	verbs.SendRequest
	first, end uint64       // its sequence numbers; a READ has one for each response packet
	fault      verbs.Status // found locally, and reported once earlier requests are done
}

// fetches reports whether only a response with data can complete the request.
func (s *send) fetches() bool {
	return s.Opcode == verbs.Read || s.Opcode == verbs.CompareSwap || s.Opcode == verbs.FetchAdd
}

var errQueueFull = fmt.Errorf("%s: the work queue is full: %w", DeviceName, syscall.ENOMEM)

func (q *qp) PostSend(requests []verbs.SendRequest) (n int, err error) {
	q.d.mu.Lock()
	defer q.d.unlock()
	if q.closed {
		return 0, os.ErrClosed
	}
	unhurried := q.out.ackTimeout >= 16*gatherTime // that timer runs while a packet is held
	for ; n < len(requests); n++ {
		if err = q.checkSend(&requests[n]); err != nil {
			break
		}
		q.enqueue(&requests[n])
		unhurried = unhurried && requests[n].Unhurried
	}
	q.flush()
	q.schedule()
	q.d.mayGather = unhurried && n > 0
	return n, err
}

func (q *qp) checkSend(r *verbs.SendRequest) error {
	inline := r.Flags&verbs.Inline != 0
	switch r.Opcode {
	case verbs.WriteImmediate:
		if q.d.profile.IWARP {
			return refuse(syscall.EINVAL, "post a WRITE WITH IMMEDIATE: iWARP has none")
		}
		fallthrough
	case verbs.Send, verbs.Write:
		if inline && uint64(r.Local.Length) > uint64(q.inline) {
			return refuse(syscall.EINVAL, "post %d bytes inline: the QP takes %d", r.Local.Length, q.inline)
		}
	case verbs.CompareSwap, verbs.FetchAdd:
		if q.d.profile.NoAtomics {
			return refuse(syscall.EINVAL, "post an atomic: the device has none")
		}
		if r.Local.Length != atomicSize {
			return refuse(syscall.EINVAL, "post an atomic with a buffer of %d bytes", r.Local.Length)
		}
		fallthrough
	case verbs.Read:
		if inline {
			return refuse(syscall.EINVAL, "post a READ or an atomic inline")
		}
	default:
		return refuse(syscall.EINVAL, "post unknown opcode %d", r.Opcode)
	}
	switch {
	case q.state != verbs.StateRTS && q.state != verbs.StateError:
		return refuse(syscall.EINVAL, "post a send in QP state %d", q.state)
	case r.Local.Length > maxMessage:
		return refuse(syscall.EINVAL, "post %d bytes: the limit is 2 GiB", r.Local.Length)
	case q.sends.full():
		return errQueueFull
	}
	return nil
}

func (q *qp) enqueue(r *verbs.SendRequest) {
	n := q.sends.tail
	q.sends.tail++
	s := q.sends.at(n)
	*s = send{SendRequest: *r}
	if q.state == verbs.StateError {
		return
	}
	s.first = q.out.posted
	s.end = s.first + uint64(q.packets(r.Local.Length))
	q.out.posted = s.end
	switch {
	case q.awaitsFirstMessage, s.fetches() && q.out.depth == 0:
		s.fault = verbs.LocalQPError
	case r.Flags&verbs.Inline != 0:
		mem, ok := q.pd.local(r.Local, 0)
		if !ok {
			s.fault = verbs.LocalProtectionError
		}
		copy(q.inlineSlot(n), mem)
	}
}

func (q *qp) inlineSlot(n uint64) []byte { return q.inlineData[q.sends.slot(n)*q.inline:][:q.inline] }

// packets is the number of packets in a message.
func (q *qp) packets(length uint32) uint32 {
	return max(1, uint32((uint64(length)+uint64(q.mtu)-1)/uint64(q.mtu)))
}

// memory returns the local buffer of send n, if its key still allows the access.
func (q *qp) memory(n uint64) ([]byte, bool) {
	s := q.sends.at(n)
	switch {
	case s.Flags&verbs.Inline != 0:
		return q.inlineSlot(n)[:s.Local.Length], true
	case s.Opcode == verbs.Read && q.d.profile.IWARP:
		return q.pd.local(s.Local, verbs.LocalWrite|verbs.RemoteWrite)
	case s.fetches():
		return q.pd.local(s.Local, verbs.LocalWrite)
	}
	return q.pd.local(s.Local, 0)
}

func (q *qp) PostRecv(requests []verbs.RecvRequest) (n int, err error) {
	q.d.mu.Lock()
	defer q.d.unlock()
	if q.closed {
		return 0, os.ErrClosed
	}
	if q.state == verbs.StateReset {
		return 0, refuse(syscall.EINVAL, "post a receive in QP state RESET")
	}
	for ; n < len(requests); n++ {
		if q.receives.full() {
			err = errQueueFull
			break
		}
		*q.receives.at(q.receives.tail) = requests[n]
		q.receives.tail++
	}
	q.flush()
	return n, err
}
