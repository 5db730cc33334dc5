package softroce

import (
	"encoding/binary"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A message that needs an answer is repeated after 134 ms, then ever more
// slowly up to the time that the REQ announces, for 17 s in all.
const (
	firstResendTimeout = 15
	answerTimeout      = 18
	giveUpTimeout      = 22
	decisionTimeout    = 24 // asked for in an MRA, and the most that one is granted
)

// A connection is what the two ends agree on, and the exchange that does it.
type connection struct {
	peerNumber  uint32 // the remote communication ID
	peerGUID    uint64
	transaction uint64
	passive     bool
	negotiated  bool // the peer's terms have arrived

	qp, peerQP                         uint32
	recvPSN, sendPSN                   uint32
	responderResources, initiatorDepth uint8
	retryCount, rnrRetryCount          uint8

	lastSent []byte
	timer    timer
	interval time.Duration
	giveUp   time.Time
	extended bool // by an MRA
}

func (id *cmID) send(m *wire.Message) {
	m.Sender, m.Receiver, m.Transaction = id.number, id.peerNumber, id.transaction
	mad := m.Marshal()
	if m.Kind != wire.MRA {
		id.lastSent = mad
	}
	id.d.agent.transmit(id.remote.Addr(), mad)
}

// ask sends m until the ID leaves the given state.
func (id *cmID) ask(state idState, m *wire.Message) {
	id.send(m)
	id.state, id.extended = state, false
	id.interval, id.giveUp = timeout(firstResendTimeout), id.d.now().Add(timeout(giveUpTimeout))
	id.timer.set(id.interval)
}

func (id *cmID) sendAgain() {
	id.d.counts[resentMADs]++
	id.d.agent.transmit(id.remote.Addr(), id.lastSent)
}

func (id *cmID) resend() {
	if id.d.now().Before(id.giveUp) {
		id.sendAgain()
		id.interval = min(2*id.interval, timeout(answerTimeout))
		id.timer.set(id.interval)
		return
	}
	event := verbs.Disconnected
	if id.state != idDREQSent {
		if !id.establishedEarly() {
			event = verbs.Unreachable
		}
		id.withdraw()
	}
	id.end(idEnded)
	id.report(event, -int(syscall.ETIMEDOUT), verbs.ConnParams{})
}

// establishedEarly reports whether iWARP's Established has gone ahead of the RTU.
func (id *cmID) establishedEarly() bool { return id.state == idREPSent && id.d.profile.IWARP }

// withdraw backs out of a handshake.
func (id *cmID) withdraw() {
	if id.state != idREQSent {
		id.sendReject(nil)
		return
	}
	// With no ID of the peer's to name, the GUID says whose request it was.
	guid := binary.BigEndian.AppendUint64(nil, id.d.guid)
	id.send(&wire.Message{Kind: wire.REJ, Subject: wire.AboutOther, Reason: verbs.RejectTimeout, Info: guid})
}

func (id *cmID) sendReject(private []byte) {
	subject := wire.AboutOther
	switch id.state {
	case idREQReceived:
		subject = wire.AboutREQ
	case idREPReceived:
		subject = wire.AboutREP
	}
	id.send(&wire.Message{Kind: wire.REJ, Subject: subject, Reason: verbs.RejectApplication, Private: private})
}

// end stops resending and moves the ID to a final state.
func (id *cmID) end(state idState) {
	id.timer.stop()
	if id.passive && id.state < idEnded {
		id.d.agent.remember(id)
	}
	id.state = state
}

func (id *cmID) QPAttr(state verbs.QPState) (attr verbs.QPAttr, err error) {
	err = id.do("query QP attributes", func() error {
		if !id.onDevice() || state != verbs.StateInit && (!id.negotiated || state != verbs.StateRTR && state != verbs.StateRTS) {
			return refuse(syscall.EINVAL, "no attributes for QP state %d on an ID that is %v", state, id.state)
		}
		attr = id.qpAttr(state)
		return nil
	})
	return attr, err
}

func (id *cmID) qpAttr(state verbs.QPState) verbs.QPAttr {
	a := verbs.QPAttr{Mask: verbs.AttrState, State: state}
	switch state {
	case verbs.StateInit:
		a.Mask |= verbs.AttrAccess | verbs.AttrPKeyIndex | verbs.AttrPort
		a.Port = portNumber
		if id.negotiated {
			a.Access = verbs.RemoteWrite
			if id.responderResources > 0 {
				a.Access = remoteAccess
			}
		}
	case verbs.StateRTR:
		a.Mask |= verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrPeerQP | verbs.AttrRecvPSN | verbs.AttrResponderResources | verbs.AttrRNRTimer
		a.Path = verbs.Path{GID: id.remote.Addr().As16(), HopLimit: 64, TrafficClass: id.tos, Global: true, Port: portNumber}
		a.PathMTU, a.PeerQP, a.RecvPSN, a.ResponderResources = id.mtu, id.peerQP, id.recvPSN, id.responderResources
	case verbs.StateRTS:
		a.Mask |= verbs.AttrAckTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetryCount | verbs.AttrSendPSN | verbs.AttrInitiatorDepth
		a.AckTimeout, a.RetryCount, a.RNRRetryCount = id.ackTimeout, id.retryCount, id.rnrRetryCount
		a.SendPSN, a.InitiatorDepth = id.sendPSN, id.initiatorDepth
	}
	return a
}

// offer checks this side's terms and makes the REQ or REP that carries them.
func (id *cmID) offer(kind wire.Kind, p verbs.ConnParams, room int) (*wire.Message, error) {
	limits := &id.d.profile
	switch {
	case len(p.Private) > room:
		return nil, refuse(syscall.EINVAL, "%d bytes of private data: the limit is %d", len(p.Private), room)
	case int(p.ResponderResources) > limits.ResponderResources || int(p.InitiatorDepth) > limits.InitiatorDepth:
		return nil, refuse(syscall.EINVAL, "READ depths of %d in and %d out: the limits are %d and %d",
			p.ResponderResources, p.InitiatorDepth, limits.ResponderResources, limits.InitiatorDepth)
	}
	id.qp = p.QP
	return &wire.Message{
		Kind: kind, GUID: id.d.guid, QP: p.QP, PSN: id.recvPSN, Private: p.Private,
		ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth, RNRRetryCount: min(p.RNRRetryCount, 7),
	}, nil
}

// adopt takes the peer's terms from its REQ or REP.
func (id *cmID) adopt(m *wire.Message, private []byte) verbs.ConnParams {
	id.peerGUID = m.GUID
	id.negotiated, id.peerNumber, id.peerQP, id.sendPSN = true, m.Sender, m.QP, m.PSN
	id.responderResources, id.initiatorDepth, id.rnrRetryCount = m.InitiatorDepth, m.ResponderResources, m.RNRRetryCount
	return verbs.ConnParams{
		QP: m.QP, ResponderResources: m.InitiatorDepth, InitiatorDepth: m.ResponderResources,
		RetryCount: m.RetryCount, RNRRetryCount: m.RNRRetryCount, Private: append([]byte(nil), private...),
	}
}

func (id *cmID) Connect(params verbs.ConnParams) error {
	return id.do("connect", func() error {
		id.recvPSN, id.transaction = id.d.random.Uint32()&wire.Mask24, id.d.random.Uint64()
		m, err := id.offer(wire.REQ, params, verbs.MaxConnectData)
		if err != nil {
			return err
		}
		id.retryCount = min(params.RetryCount, 7)
		m.SetAddrs(id.local, id.remote, params.Private)
		m.SenderGID, m.ReceiverGID = id.local.Addr().As16(), id.remote.Addr().As16()
		m.MTU, m.TrafficClass, m.Timeout = id.mtu, id.tos, answerTimeout
		m.RetryCount, m.AckTimeout = id.retryCount, id.ackTimeout
		id.ask(idREQSent, m)
		return nil
	}, idRouteResolved)
}

func (id *cmID) Accept(params verbs.ConnParams) error {
	return id.do("accept", func() error {
		m, err := id.offer(wire.REP, params, verbs.MaxAcceptData)
		if err != nil {
			return err
		}
		id.responderResources, id.initiatorDepth = params.ResponderResources, params.InitiatorDepth
		id.ask(idREPSent, m)
		if id.establishedEarly() {
			if q := id.d.qps[id.qp]; q != nil {
				q.awaitsFirstMessage = true
			}
			id.report(verbs.Established, 0, verbs.ConnParams{})
		}
		return nil
	}, idREQReceived)
}

func (id *cmID) Establish() error {
	return id.do("establish", func() error {
		id.commit()
		return nil
	}, idREPReceived)
}

func (id *cmID) commit() {
	id.state = idEstablished
	id.d.agent.watchPresence()
	id.send(&wire.Message{Kind: wire.RTU})
}

func (id *cmID) Reject(private []byte) error {
	return id.do("reject", func() error {
		if len(private) > verbs.MaxRejectData {
			return refuse(syscall.EINVAL, "%d bytes of private data: the limit is %d", len(private), verbs.MaxRejectData)
		}
		id.sendReject(private)
		id.end(idEnded)
		return nil
	}, idREQReceived, idREPReceived, idREPSent)
}

func (id *cmID) Notify() error {
	return id.do("notify", func() error {
		id.confirm()
		return nil
	}, idREPSent, idEstablished)
}

// confirm records that the dialer has committed.
func (id *cmID) confirm() {
	if id.state != idREPSent {
		return
	}
	if !id.establishedEarly() {
		id.report(verbs.Established, 0, verbs.ConnParams{})
	}
	id.timer.stop()
	id.state = idEstablished
	id.d.agent.watchPresence()
}

func (id *cmID) Disconnect() error {
	return id.do("disconnect", func() error {
		switch {
		case id.state == idEstablished || id.establishedEarly():
			id.transaction = id.d.random.Uint64()
			id.ask(idDREQSent, &wire.Message{Kind: wire.DREQ, QP: id.peerQP})
		case id.state == idDREQReceived:
			id.send(&wire.Message{Kind: wire.DREP})
			id.end(idEnded)
		case id.state < idREQSent:
			return refuse(syscall.EINVAL, "disconnect an ID that is %v", id.state)
		}
		return nil
	})
}
