package softroce

import (
	"time"

	"github.com/verbline/verbline/internal/roundtrip"
)

// A lost packet with none behind it draws no NAK, and the ACK timeout is sized for
// outages. So once the acknowledgement is later than the measured round trips
// explain, the requester sends its oldest packet again, at doubling intervals.
// That spends no retry, and the QP still fails only after all its ACK timeouts.

// earlyMargin is the least time beyond the usual round trip. It covers gatherTime
// and the coarseness of timers.
const earlyMargin = 3 * time.Millisecond

// earlyResend is a requester's state for that.
type earlyResend struct {
	timer  timer
	trips  roundtrip.Estimator
	timed  uint64 // the acknowledgement that ends the round trip being measured, or 0
	sentAt time.Time
	resent uint64 // the acknowledgement that answers the latest early packet, or 0
}

// watch follows the sending of packets. fresh says that they ask for an
// acknowledgement and have never been sent before.
func (q *qp) watch(fresh bool, first uint64) {
	o := &q.out
	if o.retryCount == 0 || o.ackTimeout == 0 || q.d.profile.FixedTimer {
		return
	}
	if e := &o.early; fresh && e.timed == 0 {
		e.timed, e.sentAt = first+1, q.d.now()
	}
	if !o.early.timer.isSet() {
		o.setEarlyTimer()
	}
}

func (o *requester) setEarlyTimer() {
	e := &o.early
	if wait := e.trips.Timeout(earlyMargin); e.trips.Known() && wait < o.ackTimeout {
		e.timer.set(wait)
	}
}

// progressed follows an acknowledgement of new packets.
func (q *qp) progressed() {
	o := &q.out
	e := &o.early
	if e.timed != 0 && o.acked >= e.timed {
		e.trips.Sample(q.d.now().Sub(e.sentAt))
		e.timed = 0
	}
	if e.timer.clear(); o.next > o.acked {
		o.setEarlyTimer()
	}
}

// resendRest goes back if the peer has acknowledged the packet that was sent early,
// and no more. It dropped those behind it while that one was missing.
func (q *qp) resendRest() {
	o := &q.out
	if e := &o.early; e.resent != 0 && o.acked >= e.resent {
		partial := o.acked == e.resent && o.next > o.acked
		if e.resent = 0; partial {
			q.goBack()
		}
	}
}

func (q *qp) resendEarly() {
	o, s := &q.out, q.sends.at(q.sends.head)
	mem, ok := q.memory(q.sends.head)
	if !ok || o.next == o.acked {
		return
	}
	q.d.counts[earlyResends]++
	next, fetches := o.next, o.fetches.len()
	if o.next = o.acked; s.fetches() {
		q.sendFetch(s)
		o.fetches.truncate(fetches)
	} else {
		q.sendData(s, mem, true)
	}
	o.early.resent, o.next = o.next, next
	o.early.timed = 0 // an acknowledgement could now answer either copy
	o.early.trips.BackOff()
	o.setEarlyTimer()
}
