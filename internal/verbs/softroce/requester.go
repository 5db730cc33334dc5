package softroce

import (
	"time"

	"github.com/verbline/verbline/internal/roundtrip"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A requester sends a QP's requests until they are acknowledged. It counts
// packets in 64 bits from the first PSN, so only the wire ever wraps:
//
//	acked <= next <= sent <= posted
type requester struct {
	acked  uint64 // the oldest packet not acknowledged
	next   uint64 // the packet to send next; a retry moves it back
	sent   uint64 // the first packet never sent
	posted uint64 // the first packet of the next request to be posted
	cursor uint64 // the request that holds next

	depth   int          // READs and atomics allowed at once
	fetches fifo[uint64] // where each one that is under way ends

	window     uint64 // shrinks on loss, since each loss sends it all again
	fullWindow uint64
	charged    int    // packets counted in the peer's window
	writtenOff uint64 // packets before this one are not
	waiting    bool   // listed in peer.waiting

	timer                   timer // the ACK timer or, while paused, the RNR timer
	early                   earlyResend
	ackTimeout              time.Duration // 0 is no timer
	retryCount, retriesLeft uint8
	rnrCount, rnrLeft       uint8
	paused                  bool // by an RNR NAK
	probing                 bool // one packet at a time, until the receiver is ready
	recovering              bool // the gap at acked has been acted on
}

const unlimitedRNR = 7

func (q *qp) startRequester(a *verbs.QPAttr) {
	o, psn := &q.out, uint64(a.SendPSN&wire.Mask24)
	o.acked, o.next, o.sent, o.posted, o.writtenOff = psn, psn, psn, psn, psn
	o.cursor = q.sends.head
	o.depth = int(a.InitiatorDepth)
	o.fetches.truncate(0)
	o.fullWindow = uint64(min(q.peer.window, maxWindow))
	o.window = o.fullWindow
	o.ackTimeout = 0
	if a.AckTimeout != 0 {
		o.ackTimeout = timeout(a.AckTimeout)
	}
	o.retryCount, o.retriesLeft = a.RetryCount, a.RetryCount
	o.rnrCount, o.rnrLeft = a.RNRRetryCount, a.RNRRetryCount
	o.paused, o.probing, o.recovering = false, false, false
	o.early.trips, o.early.timed, o.early.resent = roundtrip.Estimator{}, 0, 0
}

// room is the number of packets that the QP's own window has left.
func (o *requester) room() int {
	switch {
	case o.paused:
		return 0
	case o.probing:
		return 1 - int(o.next-o.acked)
	}
	return int(o.window) - int(o.next-o.acked)
}

// sendRequests sends until the queue is empty or something must be waited for.
func (q *qp) sendRequests() {
	o := &q.out
	for o.cursor != q.sends.tail && o.room() > 0 {
		room := min(o.room(), q.peer.window-q.peer.inFlight)
		if room <= 0 {
			q.schedule()
			return
		}
		s := q.sends.at(o.cursor)
		if s.Flags&verbs.Fence != 0 && o.fetches.len() > 0 && *o.fetches.at(0) <= s.first ||
			s.fetches() && s.fault == verbs.Success && o.fetches.len() >= o.depth {
			return
		}
		mem, ok := q.memory(o.cursor)
		if !ok && s.fault == verbs.Success {
			s.fault = verbs.LocalProtectionError
		}
		if s.fault != verbs.Success {
			if o.cursor == q.sends.head {
				q.failSend(s.fault)
			}
			return
		}
		if o.next < o.sent {
			q.d.counts[resentPackets]++
		}
		first, answered := o.next, true
		if s.fetches() {
			q.sendFetch(s)
		} else {
			answered = q.sendData(s, mem, room == 1)
		}
		q.watch(answered && first == o.sent, first)
		o.sent = max(o.sent, o.next)
		if o.next == s.end {
			o.cursor++
		}
		q.recharge()
		if !o.timer.isSet() && o.ackTimeout != 0 {
			o.timer.set(o.ackTimeout)
		}
	}
}

// position is a packet's place in its message, as an index into a [4]Opcode.
func position(first, last bool) (i int) {
	if first {
		i |= 1
	}
	if last {
		i |= 2
	}
	return i
}

var (
	sendOpcodes      = [4]wire.Opcode{wire.SendMiddle, wire.SendFirst, wire.SendLast, wire.SendOnly}
	writeOpcodes     = [4]wire.Opcode{wire.WriteMiddle, wire.WriteFirst, wire.WriteLast, wire.WriteOnly}
	immediateOpcodes = [4]wire.Opcode{wire.WriteMiddle, wire.WriteFirst, wire.WriteLastImmediate, wire.WriteOnlyImmediate}
	readOpcodes      = [4]wire.Opcode{wire.ReadMiddle, wire.ReadFirst, wire.ReadLast, wire.ReadOnly}
)

// segment returns the part of a message that its ith packet carries.
func (q *qp) segment(mem []byte, i uint64) []byte {
	mem = mem[i*uint64(q.mtu):]
	return mem[:min(len(mem), q.mtu)]
}

// sendData sends the next packet of a SEND or a WRITE. A responder answers
// only when asked, so the packet that fills a window has to ask.
func (q *qp) sendData(s *send, mem []byte, fillsWindow bool) (asks bool) {
	o, opcodes := &q.out, &sendOpcodes
	switch s.Opcode {
	case verbs.Write:
		opcodes = &writeOpcodes
	case verbs.WriteImmediate:
		opcodes = &immediateOpcodes
	}
	i, last := o.next-s.first, o.next+1 == s.end
	asks = last || fillsWindow || (i+1)%(o.window/4) == 0
	q.transmit(&wire.Packet{
		Opcode:     opcodes[position(i == 0, last)],
		PSN:        uint32(o.next),
		AckRequest: asks,
		Addr:       s.RemoteAddr, RKey: s.RKey, Length: s.Local.Length, Immediate: s.Immediate,
		Payload: q.segment(mem, i),
	})
	o.next++
	return asks
}

// sendFetch sends an atomic, or asks for the next piece of a READ. Nothing
// slows a response, so a long READ goes in pieces that fit our own socket
// buffer. They have fixed bounds, since a responder repeats only what lies
// within one earlier request.
func (q *qp) sendFetch(s *send) {
	o := &q.out
	p := wire.Packet{PSN: uint32(o.next), AckRequest: true, Addr: s.RemoteAddr, RKey: s.RKey}
	end := s.end
	switch s.Opcode {
	case verbs.FetchAdd:
		p.Opcode, p.SwapAdd = wire.FetchAdd, s.CompareAdd
	case verbs.CompareSwap:
		p.Opcode, p.SwapAdd, p.Compare = wire.CompareSwap, s.Swap, s.CompareAdd
	default:
		i, piece, mtu := o.next-s.first, o.fullWindow/2, uint64(q.mtu)
		end = min(end, o.next+piece-i%piece)
		p.Opcode = wire.ReadRequest
		p.Addr += i * mtu
		p.Length = uint32(min((end-s.first)*mtu, uint64(s.Local.Length)) - i*mtu)
	}
	q.transmit(&p)
	o.fetches.push(end)
	o.next = end
}

// failSend ends the oldest request with an error, and with it the connection.
func (q *qp) failSend(status verbs.Status) {
	q.completeSend(status)
	q.fail()
}
