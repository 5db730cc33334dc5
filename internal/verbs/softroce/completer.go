package softroce

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// handleResponse takes an acknowledgement, or data that was asked for.
func (q *qp) handleResponse(p *wire.Packet) {
	o := &q.out
	ahead := wire.Distance(p.PSN, uint32(o.acked))
	if q.state != verbs.StateRTS || ahead < 0 || uint64(ahead) >= o.sent-o.acked {
		return // repeated, or about nothing that was sent
	}
	seq := o.acked + uint64(ahead)
	if p.Opcode == wire.Ack && p.Syndrome&wire.SyndromeKind == 0 {
		seq++
	}
	// Every response acknowledges all the packets before its own.
	complete := q.acknowledgeUpTo(seq)
	switch {
	case p.Opcode == wire.Ack && p.Syndrome > wire.NakSequence && p.Syndrome <= wire.NakOperation:
		q.refused(seq, p.Syndrome)
	case !complete:
		q.recoverGap()
	case p.Opcode != wire.Ack:
		q.takeData(p)
	case p.Syndrome&wire.SyndromeKind == wire.SyndromeRNR:
		q.notReady(p.Syndrome &^ wire.SyndromeKind)
	case p.Syndrome == wire.NakSequence:
		q.d.counts[sequenceNaks]++
		q.recoverGap()
	case p.Syndrome&wire.SyndromeKind != 0:
		q.d.counts[malformedPackets]++
	}
	if q.state == verbs.StateRTS {
		q.resendRest()
	}
	q.schedule()
}

// acknowledgeUpTo completes the packets before seq. It returns false on
// meeting a READ or an atomic, whose response must then have been lost.
func (q *qp) acknowledgeUpTo(seq uint64) bool {
	for q.out.acked < seq {
		s := q.sends.at(q.sends.head)
		if s.fetches() {
			return false
		}
		q.advance(min(seq, s.end))
	}
	return true
}

// advance records progress within the oldest request, or to its end.
func (q *qp) advance(acked uint64) {
	o := &q.out
	o.acked = acked
	if s := q.sends.at(q.sends.head); acked == s.end {
		if s.Unhurried { // no traffic will follow, so the timer would only fire in vain
			o.timer.stop()
			o.early.timer.stop()
		}
		q.completeSend(verbs.Success)
	}
	if o.next <= acked { // it is less when the first attempt overtakes a retry
		o.next, o.cursor = acked, q.sends.head
	}
	for o.fetches.len() > 0 && *o.fetches.at(0) <= acked {
		o.fetches.pop()
	}
	o.retriesLeft, o.rnrLeft = o.retryCount, o.rnrCount
	o.paused, o.probing, o.recovering = false, false, false
	o.window = min(o.window+1, o.fullWindow)
	o.timer.clear()
	if o.next > acked && o.ackTimeout != 0 {
		o.timer.set(o.ackTimeout)
	}
	q.progressed()
	q.recharge()
}

// takeData stores the response to the oldest packet. A retry starts a new
// first-to-last run, so a READ's response is placed by its PSN alone.
func (q *qp) takeData(p *wire.Packet) {
	s := q.sends.at(q.sends.head)
	if !s.fetches() || (s.Opcode == verbs.Read) == (p.Opcode == wire.AtomicAck) {
		q.failSend(verbs.BadResponse)
		return
	}
	mem, ok := q.memory(q.sends.head)
	if !ok {
		q.failSend(verbs.LocalProtectionError)
		return
	}
	switch part := q.segment(mem, q.out.acked-s.first); {
	case p.Opcode == wire.AtomicAck:
		binary.NativeEndian.PutUint64(part, p.Original)
	case len(part) == len(p.Payload):
		copy(part, p.Payload)
	default:
		q.failSend(verbs.BadResponse)
		return
	}
	q.advance(q.out.acked + 1)
}

// refused ends the connection on a NAK that allows no retry. The responder is
// gone, so earlier requests that still lack their data are flushed.
func (q *qp) refused(seq uint64, syndrome uint8) {
	for q.sends.at(q.sends.head).end <= seq {
		q.completeSend(verbs.Flushed)
	}
	switch syndrome {
	case wire.NakInvalidRequest:
		q.failSend(verbs.RemoteInvalidRequest)
	case wire.NakAccess:
		q.failSend(verbs.RemoteAccessError)
	default:
		q.failSend(verbs.RemoteOperationError)
	}
}

func (q *qp) notReady(timer uint8) {
	o := &q.out
	if o.paused {
		return
	}
	q.d.counts[rnrNaksReceived]++
	if o.rnrLeft == 0 {
		q.d.counts[rnrRetriesExceeded]++
		q.failSend(verbs.RNRRetryExceeded)
		return
	}
	if o.rnrCount != unlimitedRNR {
		o.rnrLeft--
	}
	q.goBack()
	o.retriesLeft = o.retryCount // the peer has answered
	o.paused, o.probing = true, true
	o.timer.set(rnrDelay(timer))
}

// recoverGap retries on the first sign of a loss. All that was in flight
// behind the lost packet gives the same sign, and must not cost a retry each.
func (q *qp) recoverGap() {
	if o := &q.out; !o.recovering && !o.paused {
		o.recovering = true
		q.retry()
	}
}

func (q *qp) timedOut() {
	if q.out.paused {
		q.out.paused = false
	} else {
		q.d.counts[ackTimeouts]++
		q.out.recovering = false
		q.retry()
	}
	q.schedule()
}

// retry spends one of the retries that any progress restores. A count of 7 is
// seven, as on an adapter, where Soft-RoCE takes it for no limit.
func (q *qp) retry() {
	o := &q.out
	if o.retriesLeft == 0 {
		q.d.counts[retriesExceeded]++
		q.failSend(verbs.RetryExceeded)
		return
	}
	o.retriesLeft--
	q.d.counts[retries]++
	o.window = max(o.window/2, minWindow)
	q.goBack()
}

func (q *qp) goBack() {
	o := &q.out
	o.next, o.cursor = o.acked, q.sends.head
	o.fetches.truncate(0)
	o.timer.clear()
	o.early.timer.clear()
	o.early.timed, o.early.resent = 0, 0
	q.recharge()
}
