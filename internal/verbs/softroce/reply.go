package softroce

import (
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// Other stacks ask for a READ of any length at once. Its response leaves in
// bursts, so that it neither holds the driver's lock for long nor floods the link.
const (
	replyBurst = maxWindow
	replyPause = time.Millisecond
)

// A reply is the response to a READ or an atomic. Responses leave in order
// of PSN, since a later one tells the requester that the earlier is lost.
type reply struct {
	psn          uint32 // of its first packet
	sent         uint32 // packets
	addr         uint64
	rkey, length uint32
	original     uint64
	atomic       bool
	repeated     bool
}

func (q *qp) reply(r reply) {
	in := &q.in
	if !r.repeated {
		in.owed = 0 // the response acknowledges all that came before
	}
	// A requester that goes back asks again for all that follows.
	for n := in.replies.len(); r.repeated && n > 0; n-- {
		last := in.replies.at(n - 1)
		if wire.Distance(last.psn+q.packets(last.length), r.psn) <= 0 {
			break
		}
		in.replies.truncate(n - 1)
	}
	if r.repeated && in.replies.len() > in.resources {
		return
	}
	in.replies.push(r)
	if !in.pacer.isSet() {
		q.respond()
	}
}

// respond sends one burst of replies.
func (q *qp) respond() {
	in := &q.in
	for burst := replyBurst; in.replies.len() > 0; burst-- {
		if burst == 0 {
			in.pacer.set(replyPause)
			return
		}
		r := in.replies.at(0)
		p := wire.Packet{Opcode: wire.AtomicAck, PSN: r.psn + r.sent, Syndrome: wire.SyndromeAck, MSN: in.messages, Original: r.original}
		last := r.sent+1 == q.packets(r.length)
		if !r.atomic {
			mem, ok := q.exposed(r.rkey, r.addr, r.length, verbs.RemoteRead)
			switch {
			case !ok && r.repeated:
				// This may be a late copy of a READ that is long done, whose
				// key was then revoked. Only the requester can tell.
				q.sendAck(p.PSN, wire.NakAccess)
				in.replies.pop()
				continue
			case !ok:
				q.raise(verbs.QPAccessError)
				q.abort(p.PSN, wire.NakAccess)
				return
			}
			p.Opcode, p.Payload = readOpcodes[position(r.sent == 0, last)], q.segment(mem, uint64(r.sent))
		}
		q.transmit(&p)
		if r.sent++; last {
			in.replies.pop()
		}
	}
	if !in.listed {
		q.acknowledge()
	}
}

// oweAck has one acknowledgement sent for the whole batch of packets.
func (q *qp) oweAck() {
	in := &q.in
	if in.owed == 0 {
		in.owed = wire.SyndromeAck
	}
	if !in.listed {
		in.listed = true
		q.d.pendingAcks.push(q)
	}
}

// nak asks for the expected packet again.
func (q *qp) nak(syndrome uint8) {
	q.in.owed, q.in.stalled = syndrome, true
	q.acknowledge()
}

// acknowledge sends what is owed, unless replies have to go first. An ACK never
// names a READ or an atomic. If the response to that was lost, Soft-RoCE would take
// the ACK for it, and report success without having stored any data.
func (q *qp) acknowledge() {
	in := &q.in
	if in.owed == 0 || in.replies.len() > 0 || q.peer == nil {
		return
	}
	if in.owed == wire.SyndromeAck {
		q.sendAck(in.lastData, in.owed)
	} else {
		q.sendAck(in.expected, in.owed)
	}
	in.owed = 0
}

func (q *qp) sendAck(psn uint32, syndrome uint8) {
	q.transmit(&wire.Packet{Opcode: wire.Ack, PSN: psn, Syndrome: syndrome, MSN: q.in.messages})
}
