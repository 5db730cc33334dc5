package softroce

import (
	"math/bits"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A responder executes the peer's requests, each once and in order.
type responder struct {
	expected   uint32 // PSN
	lastData   uint32 // the PSN of the latest packet of a SEND or WRITE
	messages   uint32 // completed, for the MSN
	gotRequest bool
	rnrTimer   uint8

	// The SEND or WRITE that has begun and not ended.
	partial  messageKind
	received uint32
	target   verbs.Buffer // of a WRITE; LKey holds the remote key

	resources int                // READs and atomics accepted at once
	results   fifo[atomicResult] // of the latest atomics, to answer repeats
	replies   fifo[reply]        // not yet sent in full
	pacer     timer

	owed    uint8 // the syndrome to send once replies are out; 0 for none
	listed  bool  // in Driver.pendingAcks
	stalled bool  // a NAK has asked for expected, so later packets draw none
}

type messageKind uint8

const (
	noMessage messageKind = iota
	sendMessage
	writeMessage
)

type atomicResult struct {
	psn      uint32
	original uint64
}

func (in *responder) start(a *verbs.QPAttr) {
	in.expected, in.messages = a.RecvPSN&wire.Mask24, 0
	in.lastData = in.expected - 1
	in.gotRequest, in.partial, in.owed, in.stalled = false, noMessage, 0, false
	in.results.truncate(0)
	in.resources = 0
	if a.ResponderResources > 0 {
		// Soft-RoCE rounds the depth that it was granted up to a power of two.
		in.resources = 1 << bits.Len8(a.ResponderResources-1)
	}
}

func (q *qp) handleRequest(p *wire.Packet) {
	in := &q.in
	switch ahead := wire.Distance(p.PSN, in.expected); {
	case ahead < 0:
		q.d.counts[duplicateRequests]++
		q.repeat(p)
		return
	case ahead > 0:
		if !in.stalled {
			q.d.counts[outOfSequenceRequests]++
			q.nak(wire.NakSequence)
		}
		return
	}
	if !in.gotRequest && q.state == verbs.StateRTR {
		q.raise(verbs.CommEstablished)
	}
	in.gotRequest, in.stalled, q.awaitsFirstMessage = true, false, false
	if in.owed != 0 {
		in.owed = wire.SyndromeAck // a NAK that is still unsent is out of date
	}
	switch op := p.Opcode; op {
	case wire.SendFirst, wire.SendMiddle, wire.SendLast, wire.SendOnly:
		q.takeSend(p, op == wire.SendFirst || op == wire.SendOnly, op == wire.SendLast || op == wire.SendOnly)
	case wire.WriteFirst, wire.WriteMiddle, wire.WriteLast, wire.WriteOnly:
		q.takeWrite(p, op == wire.WriteFirst || op == wire.WriteOnly, op == wire.WriteLast || op == wire.WriteOnly)
	case wire.WriteLastImmediate, wire.WriteOnlyImmediate:
		q.takeWriteImmediate(p)
	case wire.ReadRequest:
		q.takeRead(p)
	case wire.CompareSwap, wire.FetchAdd:
		q.takeAtomic(p)
	default: // a SEND with immediate data or a key to invalidate
		q.reject(wire.NakInvalidRequest)
	}
}

// fits reports whether a packet's opcode and length suit its place in a message.
func (q *qp) fits(p *wire.Packet, kind messageKind, first, last bool) bool {
	if first {
		kind = noMessage
	}
	n := len(p.Payload)
	return q.in.partial == kind && (n == q.mtu || last && n < q.mtu && (n > 0 || first))
}

// haveReceive reports whether a receive is posted, and refuses the packet if not.
func (q *qp) haveReceive() bool {
	switch {
	case !q.receives.empty():
		return true
	case q.d.profile.IWARP:
		q.reject(wire.NakOperation)
	default:
		q.d.counts[rnrNaksSent]++
		q.nak(wire.SyndromeRNR | q.in.rnrTimer)
	}
	return false
}

func (q *qp) takeSend(p *wire.Packet, first, last bool) {
	in := &q.in
	switch {
	case !q.fits(p, sendMessage, first, last):
		q.reject(wire.NakInvalidRequest)
		return
	case !q.haveReceive():
		return
	case first:
		in.received = 0
	}
	switch mem, ok := q.pd.local(q.receives.at(q.receives.head).Local, verbs.LocalWrite); {
	case !ok:
		q.completeRecv(verbs.Completion{Status: verbs.LocalProtectionError})
		q.abort(q.in.expected, wire.NakOperation)
	case len(p.Payload) > len(mem[in.received:]):
		q.completeRecv(verbs.Completion{Status: verbs.LocalLengthError})
		q.abort(q.in.expected, wire.NakInvalidRequest)
	default:
		in.received += uint32(copy(mem[in.received:], p.Payload))
		if last {
			q.completeRecv(verbs.Completion{Length: in.received})
		}
		q.accept(p, sendMessage, last)
	}
}

// takeWriteImmediate takes the last packet of a WRITE WITH IMMEDIATE.
func (q *qp) takeWriteImmediate(p *wire.Packet) {
	if !q.haveReceive() {
		return
	}
	if q.takeWrite(p, p.Opcode == wire.WriteOnlyImmediate, true); q.state != verbs.StateError {
		q.completeRecv(verbs.Completion{Length: q.in.received, Immediate: p.Immediate, HasImmediate: true})
	}
}

func (q *qp) takeWrite(p *wire.Packet, first, last bool) {
	in := &q.in
	if !q.fits(p, writeMessage, first, last) {
		q.reject(wire.NakInvalidRequest)
		return
	}
	if first {
		in.received, in.target = 0, verbs.Buffer{Addr: p.Addr, Length: p.Length, LKey: p.RKey}
	}
	left, n := in.target.Length-in.received, uint32(len(p.Payload))
	if n > left || last != (n == left) || in.target.Length > maxMessage {
		q.reject(wire.NakInvalidRequest)
		return
	}
	// The key is checked for each packet, since it may be revoked meanwhile.
	mem, ok := q.exposed(in.target.LKey, in.target.Addr, in.target.Length, verbs.RemoteWrite)
	if !ok {
		q.reject(wire.NakAccess)
		return
	}
	in.received += uint32(copy(mem[in.received:], p.Payload))
	q.accept(p, writeMessage, last)
}

// exposed returns memory that both its key and the QP open to the peer.
func (q *qp) exposed(rkey uint32, addr uint64, length uint32, need verbs.Access) ([]byte, bool) {
	if q.access&need == 0 {
		return nil, false
	}
	return q.pd.remote(rkey, addr, length, need)
}

// accept moves past a packet of a SEND or a WRITE.
func (q *qp) accept(p *wire.Packet, kind messageKind, last bool) {
	in := &q.in
	in.lastData = in.expected
	in.expected, in.partial = (in.expected+1)&wire.Mask24, kind
	if last {
		in.partial = noMessage
		in.messages++
	}
	if p.AckRequest {
		q.oweAck()
	}
}

// mayFetch reports whether a new READ or atomic is in order.
func (in *responder) mayFetch() bool {
	busy := 0
	for i := range in.replies.len() {
		if !in.replies.at(i).repeated {
			busy++
		}
	}
	return in.partial == noMessage && busy < in.resources
}

func (q *qp) takeRead(p *wire.Packet) {
	in := &q.in
	if !in.mayFetch() || p.Length > maxMessage {
		q.reject(wire.NakInvalidRequest)
		return
	}
	if _, ok := q.exposed(p.RKey, p.Addr, p.Length, verbs.RemoteRead); !ok {
		q.reject(wire.NakAccess)
		return
	}
	in.expected = (in.expected + q.packets(p.Length)) & wire.Mask24
	in.messages++
	q.reply(reply{psn: p.PSN, addr: p.Addr, rkey: p.RKey, length: p.Length})
}

func (q *qp) takeAtomic(p *wire.Packet) {
	in := &q.in
	if !in.mayFetch() || q.d.profile.NoAtomics || p.Addr%atomicSize != 0 {
		q.reject(wire.NakInvalidRequest)
		return
	}
	mem, ok := q.exposed(p.RKey, p.Addr, atomicSize, verbs.RemoteAtomic)
	if !ok {
		q.reject(wire.NakAccess)
		return
	}
	var original uint64
	if p.Opcode == wire.FetchAdd {
		original = word(mem).Add(p.SwapAdd) - p.SwapAdd
	} else {
		original = compareSwap(word(mem), p.Compare, p.SwapAdd)
	}
	if in.results.len() == in.resources {
		in.results.pop()
	}
	in.results.push(atomicResult{p.PSN, original})
	in.expected = (in.expected + 1) & wire.Mask24
	in.messages++
	q.reply(reply{psn: p.PSN, atomic: true, original: original})
}

// repeat answers a request that has been executed already. Only a READ is
// executed again.
func (q *qp) repeat(p *wire.Packet) {
	in := &q.in
	switch p.Opcode {
	case wire.ReadRequest:
		if int(q.packets(p.Length)) <= wire.Distance(in.expected, p.PSN) {
			q.reply(reply{psn: p.PSN, addr: p.Addr, rkey: p.RKey, length: p.Length, repeated: true})
		}
	case wire.CompareSwap, wire.FetchAdd:
		for i := in.results.len() - 1; i >= 0; i-- { // newest first, as PSNs wrap
			if r := in.results.at(i); r.psn == p.PSN {
				q.reply(reply{psn: p.PSN, atomic: true, original: r.original, repeated: true})
				return
			}
		}
	default:
		q.oweAck()
	}
}

// reject ends the connection over the expected packet, where no receive can
// report why.
func (q *qp) reject(syndrome uint8) {
	switch syndrome {
	case wire.NakAccess:
		q.raise(verbs.QPAccessError)
	case wire.NakInvalidRequest:
		q.raise(verbs.QPRequestError)
	default:
		q.raise(verbs.QPFatal)
	}
	q.abort(q.in.expected, syndrome)
}

func (q *qp) abort(psn uint32, syndrome uint8) {
	q.sendAck(psn, syndrome)
	q.fail()
}
