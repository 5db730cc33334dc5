package softroce

import (
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A kernel disconnects the connections of a process that dies, but a software
// device dies with its process. So each device checks that its peers are still
// there, by repeating its last acknowledgement to each of them. A peer that
// lives ignores that, and one that is paused or cut off costs no retry. If the
// process has gone, its host answers with an ICMP error, or its successor on the
// same address with an unknown-QP notice.
//
// Only software devices are checked. Soft-RoCE restarts its ACK timer at every
// acknowledgement, so the checks would keep it from ever resending a lost packet.
const (
	presenceInterval = 400 * time.Millisecond
	maxNotices       = 1024 // in one presenceInterval
)

// A process is one start of a device, each of which has a new GUID.
type process struct {
	addr netip.Addr
	guid uint64
}

// A software device's GUID is random and marked as locally administered. So are some that
// drivers make from a MAC address, but those have the bytes FF FE in the middle.
const (
	localGUID   = 0x02 << 56
	fromMACGUID = 0xfffe << 24
)

func newGUID(random uint64) uint64 { return localGUID | random>>8&^(1<<39) }

func isSoftwareGUID(guid uint64) bool {
	return guid&(0xff<<56) == localGUID && guid&(0xffff<<24) != fromMACGUID
}

func (id *cmID) process() process { return process{id.remote.Addr(), id.peerGUID} }

// watchPresence starts the checks, which go on while an ID is established.
func (a *agent) watchPresence() {
	if !a.presence.isSet() {
		a.presence.set(presenceInterval)
	}
}

func (a *agent) checkPresence() {
	clear(a.checked)
	for _, id := range a.ids {
		if id.state != idEstablished || !isSoftwareGUID(id.peerGUID) || a.checked[id.process()] {
			continue
		}
		a.watchPresence()
		// An acknowledgement must not overtake a response that is still to be sent.
		if q := a.d.qps[id.qp]; q != nil && q.peer != nil && q.in.replies.len() == 0 && q.in.owed == 0 {
			a.checked[id.process()] = true
			q.sendAck(q.in.expected-1, wire.SyndromeAck)
		}
	}
}

// unknownQP answers a packet for a QP that does not exist. The notice is a DREQ
// between IDs 0, which other stacks take for a late one, with this device's GUID
// as its transaction.
func (a *agent) unknownQP(from netip.Addr, qp uint32) {
	if now := a.d.now(); now.Sub(a.noticesSince) > presenceInterval {
		a.notices, a.noticesSince = 0, now
	}
	if a.notices++; a.notices <= maxNotices {
		a.transmit(from, (&wire.Message{Kind: wire.DREQ, QP: qp, Transaction: a.d.guid}).Marshal())
	}
}

// qpGone takes the news that the peer's QP at addr has no process any more. guid
// is that of the device which is there now, or 0. Only a sender that has seen the
// connection's packets knows the random QP number.
func (a *agent) qpGone(addr netip.Addr, qp uint32, guid uint64) {
	for _, id := range a.ids {
		if id.negotiated && id.peerQP == qp && id.remote.Addr() == addr && (guid == 0 || guid != id.peerGUID) {
			a.processGone(id.process())
		}
	}
}

// processGone ends every connection to a process.
func (a *agent) processGone(p process) {
	for _, id := range a.ids {
		if id.negotiated && id.process() == p {
			id.peerGone()
		}
	}
}
