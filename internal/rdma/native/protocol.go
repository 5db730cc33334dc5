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
}

// NewSession implements rdma.Protocol.
func (p Protocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	c := &conn{Endpoint: ep, extended: !p.Version1}
	c.tx.limit, c.rx.limit, c.acceptance.told = defaultBuffer, defaultBuffer, wait.NewSignal()
	c.control.room, c.control.arrival = wait.NewSignal(), wait.NewSignal()
	if ep.Dialed() {
		c.identity, c.ackDue = rand.Uint64(), true // the first frame commits the dialer
	}
	return c, rdma.Needs{Sends: sendDepth, Receives: receiveDepth, ReceiveSize: frameSize, Reads: true, DialerSendsFirst: true, ListenerKnowsProbes: true}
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
	if c.frames, err = c.NewMemory(framesSize, IdlePinned, verbs.LocalWrite); err != nil {
		return nil, err
	}
	c.rx.ring, c.rx.size = c.frames.Bytes[baseInOffset:][:baseWindow], baseWindow
	c.tx.ring, c.tx.size = c.frames.Bytes[baseOutOffset:][:baseWindow], baseWindow
	c.queue.depth, c.credits.depth, _ = c.Depths()
	c.queue.Init(c.Endpoint)
	c.iwarp = c.Device().IWARP()
	return c.frames, nil
}

// Greeting implements rdma.Session.
func (c *conn) Greeting() []byte {
	beacon, _ := c.Device().Beacon()
	g := greeting{
		version:   wireVersion,
		receives:  uint8(c.credits.depth),
		mtu:       1 << (bits.Len(uint(min(max(c.MTU(), minMTU), maxMTU))) - 1),
		beacon:    beacon.Addr,
		beaconKey: beacon.RKey,
		identity:  c.identity,
	}
	if c.extended {
		g.features, g.port = featureSocket, c.AssignedPort()
	}
	return g.encode()
}

// Agree implements rdma.Session.
func (c *conn) Agree(private []byte) (mtu int, _ error) {
	peer, err := parseGreeting(private)
	if err != nil {
		return 0, err
	}
	var offered uint32
	if c.extended {
		offered = featureSocket
	}
	if c.Dialed() && (peer.version > wireVersion || peer.features&^offered != 0 || peer.identity != c.identity) {
		return 0, fmt.Errorf("the listener answered with terms that were not offered (version %d, features %#x)", peer.version, peer.features)
	}
	c.identity, c.extended, c.agreed = peer.identity, peer.features&offered != 0, true
	if !c.extended {
		c.acceptance.told.Notify() // such a dialer cannot be told, should Reset be waiting
	} else if c.Dialed() && peer.port != 0 {
		c.AssignPort(peer.port)
	}
	c.credits.have, c.credits.most = int(peer.receives), int(peer.receives)
	sends, _, reads := c.Depths()
	c.operations = onesided.Queue{
		Device:     c.Device(),
		Beacon:     link.Key{Addr: peer.beacon, RKey: peer.beaconKey},
		Inline:     c.Inline(),
		MaxPieces:  max(1, sends/2-1), // the stream keeps half of the queue
		MaxFetches: reads,
	}
	return peer.mtu, nil
}
