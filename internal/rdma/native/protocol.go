// Package native is Verbline's own stream protocol over an RDMA endpoint.
//
// Every frame is a SEND into one of a few small receive buffers, which are
// posted again at once. Small data travels in frames. Bulk is written to a
// window in the receiver's memory, which grows under load and shrinks when
// idle. docs/wire/rdma.md specifies the protocol.
package native

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"syscall"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/onesided"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
)

// Protocol is the protocol, as an rdma.Protocol.
type Protocol struct {
	// Version1 offers and accepts no extension, as the first release did. It is for tests.
	Version1 bool
	// Resumer, if set, lets connections outlive their queue pairs, and TCP lets
	// them continue over TCP.
	Resumer *Resumer
	TCP     bool
}

var needs = rdma.Needs{Sends: sendDepth, Receives: receiveDepth, ReceiveSize: frameSize, Reads: true, DialerSendsFirst: true, ListenerKnowsProbes: true}

// NewSession implements rdma.Protocol.
func (p Protocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	c := &conn{Shared: ep.Shared, Endpoint: ep, dialer: ep.Dialed(), protocol: p, extended: !p.Version1}
	c.info = link.Info{Fabric: c, Stats: c.stats, Probe: c.Delivery, StayDirect: c.stayDirect}
	c.tx.limit, c.rx.limit, c.acceptance.told = defaultBuffer, defaultBuffer, wait.NewSignal()
	c.control.room, c.control.arrival = wait.NewSignal(), wait.NewSignal()
	if ep.Dialed() {
		c.identity, c.ackDue = rand.Uint64(), true // the first frame commits the dialer
	}
	return c, needs
}

// CheckRequest implements rdma.Protocol.
func (Protocol) CheckRequest(private []byte) error {
	_, err := parseGreeting(private)
	return err
}

var refusals = map[report.Reason]refusal{
	report.Incompatible: refusedGreeting,
	report.Refused:      refusedBacklog,
	report.Quota:        refusedQuota,
	report.Memlock:      refusedMemlock,
	report.Resources:    refusedResources,
}

// Refusal implements rdma.Protocol.
func (Protocol) Refusal(reason report.Reason) []byte { return refusals[reason].encode() }

// ExplainRefusal implements rdma.Protocol.
func (Protocol) ExplainRefusal(private []byte) *report.Unavailable {
	why, err := parseRefusal(private)
	if err != nil {
		return nil
	}
	reason := report.Refused
	if why == refusedGreeting {
		reason = report.Incompatible
	}
	return &report.Unavailable{Reason: reason, Err: fmt.Errorf("the listener refused: %v: %w", why, syscall.ECONNREFUSED)}
}

// Prepare implements rdma.Session.
func (c *conn) Prepare() (_ *rdma.Memory, err error) {
	if c.base, err = c.NewMemory(framesSize, IdlePinned, verbs.LocalWrite); err != nil {
		return nil, err
	}
	c.rx.ring, c.rx.size = c.base.Bytes[baseInOffset:][:baseWindow], baseWindow
	c.tx.ring, c.tx.size = c.base.Bytes[baseOutOffset:][:baseWindow], baseWindow
	c.frames, c.home, c.iwarp = c.base, c.Device(), c.Device().IWARP()
	c.resume.device.Store(&c.home.Name)
	return c.frames, nil
}

// features returns what this end offers, or once agreed what both have.
func (c *conn) features() (bits uint32) {
	if !c.extended {
		return 0
	}
	// On iWARP, TCP rides out an outage, and a port for resuming would be a TCP port.
	if p := c.protocol; p.Resumer != nil && !c.iwarp {
		if bits = featureResume; p.TCP {
			bits |= featureTCP
		}
		if c.railsAgreed || !c.agreed && p.Resumer.config.Rails != nil {
			bits |= featureRails
		}
	}
	return bits | featureSocket
}

func greetingMTU(ep *rdma.Endpoint) int {
	return 1 << (bits.Len(uint(min(max(ep.MTU(), minMTU), maxMTU))) - 1)
}

// Greeting implements rdma.Session.
func (c *conn) Greeting() []byte {
	beacon, _ := c.Device().Beacon()
	_, receives, _ := c.Depths()
	g := greeting{
		version:   wireVersion,
		receives:  uint8(receives),
		mtu:       greetingMTU(c.Endpoint),
		features:  c.features(),
		beacon:    beacon.Addr,
		beaconKey: beacon.RKey,
		identity:  c.identity,
	}
	if c.extended {
		g.port = c.AssignedPort()
	}
	if c.resume.resumer != nil {
		g.ticket = string(c.resume.ticket.append(nil))
	}
	return g.encode()
}

// Agree implements rdma.Session.
func (c *conn) Agree(private []byte) (mtu int, _ error) {
	peer, err := parseGreeting(private)
	if err != nil {
		return 0, err
	}
	offered := c.features()
	if c.dialer && (peer.version > wireVersion || peer.features&^offered != 0 || peer.identity != c.identity) {
		return 0, fmt.Errorf("the listener answered with terms that were not offered (version %d, features %#x)", peer.version, peer.features)
	}
	both := peer.features & offered
	if err := c.agreeToResume(both, peer); err != nil {
		return 0, err
	}
	c.identity, c.extended, c.agreed = peer.identity, both&featureSocket != 0, true
	if !c.extended {
		c.acceptance.told.Notify() // such a dialer cannot be told, should Reset be waiting
	} else if c.dialer && peer.port != 0 {
		c.AssignPort(peer.port)
	}
	c.startQueues(peer.receives, link.Key{Addr: peer.beacon, RKey: peer.beaconKey})
	return peer.mtu, nil
}

// agreeToResume issues or takes the connection's ticket, if both ends can resume.
func (c *conn) agreeToResume(both uint32, peer greeting) (err error) {
	r, p := &c.resume, &c.protocol
	resumer := p.Resumer
	switch p.TCP = both&featureTCP != 0; {
	case both&(featureSocket|featureResume) != featureSocket|featureResume, !c.dialer && peer.receives > sendBuffers:
		p.Resumer = nil
	case peer.receives > sendBuffers: // see directFrame
		err = fmt.Errorf("the listener posts %d receives, and one that resumes posts at most %d", peer.receives, sendBuffers)
	case c.dialer:
		if r.ticket, err = parseTicket([]byte(peer.ticket)); !p.TCP {
			r.ticket.tcpPort = 0
		}
	default:
		c.unlocked(func() { r.ticket, r.release = resumer.issue(c.Endpoint, both&featureTCP != 0) })
		if r.noTCP = r.ticket.tcpPort == 0; r.release == nil {
			p.Resumer = nil
		}
	}
	if err == nil && p.Resumer != nil {
		c.railsAgreed = both&featureRails != 0 && len(r.ticket.rails) > 0
		if c.beginResuming(resumer); !c.dialer {
			resumer.remember(c)
		}
	}
	return err
}

// startQueues sets up the accounts of the present queue pair.
func (c *conn) startQueues(peerReceives uint8, beacon link.Key) {
	sends, receives, reads := c.Depths()
	c.queue = sendQueue{depth: sends}
	c.queue.Init(c.Endpoint)
	c.credits = credits{depth: receives, have: int(peerReceives), most: int(peerReceives)}
	o := &c.operations
	o.Home, o.Device, o.Beacon, o.Inline = onesided.Domain{Device: c.home}, c.Device(), beacon, c.Inline()
	o.MaxPieces, o.MaxFetches = max(1, sends/2-1), reads // the stream keeps half of the queue
	o.Resumable, o.Background = c.resume.resumer != nil, c.Background
}
