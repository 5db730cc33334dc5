package softroce

import (
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// Reasons for a REJ that package verbs has no name for.
const (
	rejectUnknownID    = 6
	rejectBadTransport = 9
)

// maxEnded bounds the requests that are remembered after their end.
const maxEnded = 1024

// An agent speaks the connection manager's protocol on QP 1.
type agent struct {
	d        *Driver
	psn      uint32
	ids      map[uint32]*cmID
	ports    map[uint16][]*cmID
	requests map[requestKey]*cmID
	// A late copy of a REQ must not look like a new one. ended holds the REJ
	// that answered it, or nil if none did.
	ended      map[requestKey][]byte
	endedOrder fifo[requestKey]

	// See presence.go.
	presence     timer
	checked      map[process]bool
	notices      int
	noticesSince time.Time
}

// A requestKey names a REQ by its sender.
type requestKey struct {
	from   netip.Addr
	number uint32
}

func (a *agent) init(d *Driver) {
	*a = agent{
		d: d, ids: map[uint32]*cmID{}, ports: map[uint16][]*cmID{},
		requests: map[requestKey]*cmID{}, ended: map[requestKey][]byte{},
		presence: timer{d: d, expired: a.checkPresence}, checked: map[process]bool{},
	}
}

func (a *agent) holder(port uint16, in families) *cmID {
	for _, id := range a.ports[port] {
		if id.bound&in != 0 {
			return id
		}
	}
	return nil
}

// freePort returns 0 if there is none.
func (a *agent) freePort() uint16 {
	const count = lastEphemeral - firstEphemeral + 1
	start := a.d.random.IntN(count)
	for i := range count {
		if port := uint16(firstEphemeral + (start+i)%count); a.ports[port] == nil {
			return port
		}
	}
	return 0
}

func (a *agent) remember(id *cmID) {
	key := requestKey{id.remote.Addr(), id.peerNumber}
	delete(a.requests, key)
	if a.endedOrder.len() == maxEnded {
		delete(a.ended, a.endedOrder.pop())
	}
	a.endedOrder.push(key)
	a.ended[key] = nil
	if last := new(wire.Message); last.Parse(id.lastSent) == nil && last.Kind == wire.REJ {
		a.ended[key] = id.lastSent
	}
}

func (a *agent) deviceRemoved() {
	for _, id := range a.ids {
		if id.onDevice() && id.state != idRemoved {
			id.end(idRemoved)
			id.unbind()
			id.report(verbs.DeviceRemoval, 0, verbs.ConnParams{})
		}
	}
}

func (a *agent) transmit(to netip.Addr, mad []byte) {
	a.psn++
	a.d.transmit(to, 0, &wire.Packet{
		Opcode: wire.Datagram, QP: wire.ManagementQP, SourceQP: wire.ManagementQP, QKey: wire.ManagementQKey, PSN: a.psn, Payload: mad,
	})
}

// answer replies to a message for which there is no ID.
func (a *agent) answer(to netip.Addr, m *wire.Message, reply wire.Message) {
	reply.Transaction, reply.Sender, reply.Receiver = m.Transaction, m.Receiver, m.Sender
	a.transmit(to, reply.Marshal())
}

func (a *agent) receive(from netip.Addr, p *wire.Packet) {
	var m wire.Message
	if p.QP != wire.ManagementQP || p.QKey != wire.ManagementQKey || m.Parse(p.Payload) != nil {
		a.d.counts[malformedPackets]++
		return
	}
	if m.Kind == wire.REQ {
		a.handleREQ(from, &m)
		return
	}
	if m.Kind == wire.DREQ && m.Sender == 0 && m.Receiver == 0 { // see unknownQP
		a.qpGone(from, m.QP, m.Transaction)
		return
	}
	id := a.ids[m.Receiver]
	if m.Kind == wire.REJ && m.Receiver == 0 { // the dialer gave up before it heard from us
		id = a.requests[requestKey{from, m.Sender}]
	}
	// A REJ may come from a peer that has forgotten its own ID.
	if id != nil && id.remote.Addr() == from && id.state >= idREQSent && id.state < idEnded &&
		(!id.negotiated || m.Sender == id.peerNumber || m.Kind == wire.REJ && m.Sender == 0) {
		id.handle(&m)
		return
	}
	switch m.Kind {
	case wire.REP:
		a.answer(from, &m, wire.Message{Kind: wire.REJ, Subject: wire.AboutREP, Reason: rejectUnknownID})
	case wire.DREQ: // our DREP may have been lost
		a.answer(from, &m, wire.Message{Kind: wire.DREP})
	default:
		a.d.counts[strayPackets]++
	}
}

func (a *agent) handleREQ(from netip.Addr, m *wire.Message) {
	d, key := a.d, requestKey{from, m.Sender}
	if id := a.requests[key]; id != nil {
		switch id.state {
		case idREQReceived:
			id.send(&wire.Message{Kind: wire.MRA, Subject: wire.AboutREQ, Timeout: decisionTimeout})
		case idREPSent:
			id.sendAgain()
		}
		return
	}
	remote, local, private, err := m.Addrs()
	listener := a.holder(local.Port(), familyOf(d.addr))
	refusal := wire.Message{Kind: wire.REJ, Subject: wire.AboutREQ}
	switch rej, ended := a.ended[key]; {
	case rej != nil:
		a.transmit(from, rej)
		return
	case ended:
		refusal.Reason = verbs.RejectStale
	case m.Transport != 0:
		refusal.Reason = rejectBadTransport
	case gidAddr(m.SenderGID) != from || gidAddr(m.ReceiverGID) != d.addr:
		refusal.Reason = verbs.RejectBadGID
	case err != nil || local.Addr() != d.addr || listener == nil || listener.state != idListening:
		refusal.Reason = verbs.RejectNoListener
	case m.MTU == 0 || m.MTU > d.profile.MTU:
		refusal.Reason, refusal.Info = verbs.RejectBadMTU, []byte{wire.MTUCode(d.profile.MTU) << 4}
	}
	if refusal.Reason != 0 {
		a.answer(from, m, refusal)
		return
	}
	// With no room the request is dropped, so that the dialer repeats it.
	if listener.unclaimed >= listener.backlog {
		return
	}
	id, err := listener.cm.newID()
	if err != nil {
		return
	}
	// The peer is whoever sent the packet, whatever its header claims.
	id.local, id.remote = local, netip.AddrPortFrom(from, remote.Port())
	id.state, id.passive, id.listener, id.transaction = idREQReceived, true, listener, m.Transaction
	id.mtu, id.tos, id.ackTimeout, id.retryCount = m.MTU, m.TrafficClass, m.AckTimeout, m.RetryCount
	id.recvPSN = d.random.Uint32() & wire.Mask24
	a.requests[key] = id
	listener.unclaimed++
	id.cm.queue(verbs.CMEvent{Type: verbs.ConnectRequest, ID: id, Listener: listener, Params: id.adopt(m, private)})
}
