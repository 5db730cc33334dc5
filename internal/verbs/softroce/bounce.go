package softroce

import (
	"net/netip"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// bounce takes one of our packets that found no device at its destination.
//
// A kernel sends a DREQ or a REJ for a process that has died or never listened.
// A software device dies with its process, so the ICMP error stands in for
// them. It counts only if it quotes a connection's random QP number or ID, and
// then ends every connection to the same process.
func (a *agent) bounce(to netip.Addr, quote []byte) {
	op, qp, ok := wire.Quoted(quote)
	if !ok {
		return
	}
	if op != wire.Datagram {
		a.qpGone(to, qp, 0)
		return
	}
	var p wire.Packet
	var m wire.Message
	if p.Parse(quote) != nil || m.Parse(p.Payload) != nil {
		return
	}
	if id := a.ids[m.Sender]; id != nil && id.remote.Addr() == to && id.transaction == m.Transaction {
		if id.peerGone(); id.negotiated {
			a.processGone(id.process())
		}
	}
}

func (id *cmID) peerGone() {
	event, reason := verbs.Rejected, verbs.RejectTimeout
	switch {
	case id.state == idREQSent:
		reason = verbs.RejectNoListener
	case id.state == idEstablished, id.state == idDREQSent, id.establishedEarly():
		event, reason = verbs.Disconnected, verbs.StatusProcessGone
	case id.state < idREQSent || id.state > idEstablished:
		return
	}
	id.end(idEnded)
	id.report(event, reason, verbs.ConnParams{})
}
