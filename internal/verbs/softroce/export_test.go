package softroce

import (
	"net/netip"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// The tests are outside the package, because they import simnet, which imports it.

const (
	RemoteAccess       = remoteAccess
	MaxMessage         = maxMessage
	RejectBadTransport = rejectBadTransport
	MaxEnded           = maxEnded
	GatherTime         = gatherTime
	UnlimitedRNR       = unlimitedRNR
	MaxWindow          = maxWindow
	MaxPeerWindow      = maxPeerWindow
	StallLimit         = stallLimit
	ReplyBurst         = replyBurst
	PortNumber         = portNumber
)

var (
	Transition = transition
	Timeout    = timeout
	Word       = word
	RNRDelay   = rnrDelay
)

func (d *Driver) FilledProfile() Profile { return d.profile }

func (s State) Peers() int { return len(s.d.peers) }

// NeverWriteOff keeps a stall of the test's machine from passing for lost packets.
func (s State) NeverWriteOff(to netip.Addr) { s.d.peers[to].stall.expired = func() {} }

func (s State) SetGUID(guid uint64) { s.d.guid = guid }

func (s State) Transmit(to netip.Addr, p *wire.Packet) { s.d.transmit(to, 0, p) }

func (d *Driver) Receive(batch []Datagram) { d.receive(batch) }

// AgentTables are the sizes of the connection manager's tables.
type AgentTables struct{ Ended, Requests, IDs, Ports int }

func (d *Driver) AgentTables() AgentTables {
	return AgentTables{len(d.agent.ended), len(d.agent.requests), len(d.agent.ids), len(d.agent.ports)}
}

// MessageTo returns a message with the numbers that the peer of id would use.
func MessageTo(id verbs.ID, kind wire.Kind) wire.Message {
	c := id.(*cmID)
	return wire.Message{Kind: kind, Sender: c.peerNumber, Receiver: c.number, QP: c.qp}
}
