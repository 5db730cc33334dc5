package softroce

import (
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// handle takes a message from the ID's peer. One that does not suit the state
// is a late copy, and is ignored.
func (id *cmID) handle(m *wire.Message) {
	switch m.Kind {
	case wire.MRA:
		if !id.extended && (id.state == idREQSent || id.state == idREPSent) {
			id.extended, id.giveUp = true, id.giveUp.Add(timeout(min(m.Timeout, decisionTimeout)))
		}
	case wire.REP:
		id.handleREP(m)
	case wire.RTU:
		id.confirm()
	case wire.REJ:
		id.handleREJ(m)
	case wire.DREQ:
		id.handleDREQ(m)
	case wire.DREP:
		if id.state == idDREQSent {
			id.end(idEnded)
			id.report(verbs.Disconnected, 0, verbs.ConnParams{})
		}
	}
}

func (id *cmID) handleREP(m *wire.Message) {
	switch {
	case id.state == idREQSent:
		id.timer.stop()
		id.state = idREPReceived
		params := id.adopt(m, m.Private)
		if id.d.profile.IWARP {
			id.establishIWARP(params)
		} else {
			id.report(verbs.ConnectResponse, 0, params)
		}
	case id.state == idREPReceived:
		id.send(&wire.Message{Kind: wire.MRA, Subject: wire.AboutREP, Timeout: decisionTimeout})
	case id.state == idEstablished && !id.passive:
		id.sendAgain() // the RTU was lost
	}
}

// establishIWARP does what an iWARP device does for its dialer.
func (id *cmID) establishIWARP(params verbs.ConnParams) {
	q := id.d.qps[id.qp]
	for _, state := range [...]verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		if attr := id.qpAttr(state); q == nil || q.modify(&attr) != nil {
			id.withdraw()
			id.end(idEnded)
			id.report(verbs.ConnectError, -int(syscall.EINVAL), verbs.ConnParams{})
			return
		}
	}
	id.commit()
	id.report(verbs.Established, 0, params)
}

func (id *cmID) handleREJ(m *wire.Message) {
	switch {
	case id.state == idDREQReceived, id.state >= idEstablished && m.Subject == wire.AboutREQ:
		// Either the end has been reported, or this answers a late copy of the REQ.
	case id.state == idDREQSent, id.establishedEarly():
		id.end(idEnded)
		id.report(verbs.Disconnected, 0, verbs.ConnParams{})
	default:
		id.end(idEnded)
		id.report(verbs.Rejected, int(m.Reason), verbs.ConnParams{Private: slices.Clone(m.Private)})
	}
}

func (id *cmID) handleDREQ(m *wire.Message) {
	if m.QP != id.qp || id.state != idREPSent && id.state != idEstablished && id.state != idDREQSent {
		return
	}
	id.transaction = m.Transaction
	if id.state == idDREQSent { // the two crossed
		id.send(&wire.Message{Kind: wire.DREP})
		id.end(idEnded)
	} else {
		id.timer.stop()
		id.state = idDREQReceived
	}
	id.report(verbs.Disconnected, 0, verbs.ConnParams{})
}
