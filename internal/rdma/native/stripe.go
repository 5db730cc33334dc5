package native

import (
	"errors"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// stripeProtocol is the rdma.Protocol of one attempt to give c a stripe.
type stripeProtocol struct {
	Protocol
	c    *conn
	rail int // of a dialer, in resumption.rails
}

func (p stripeProtocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	ep.Succeed(p.c.Shared)
	own := &conn{Shared: ep.Shared, Endpoint: ep, dialer: ep.Dialed(), home: p.c.home}
	own.tx.size, own.rx.size = baseWindow, baseWindow
	own.resume.resumer, own.resume.awaiting = p.c.resume.resumer, true
	auxiliary := needs
	auxiliary.Auxiliary = true
	return &stripe{conn: own, owner: p.c, rail: p.rail}, auxiliary
}

// A stripe is the session of a further queue pair of a connection, on another
// rail. It carries only reads and writes. Its own conn, whose streams stay empty,
// supplies the credits, the keepalives and the exchange of keys. It shares its
// owner's lock.
type stripe struct {
	*conn
	owner  *conn
	rail   int
	number uint32

	ended     bool // its queue pair is destroyed
	told      bool // the Parted frame that says so has been sent
	peerEnded bool // the peer's has been received
}

// Reset and Free end only the endpoint. A listener calls them when it closes.
func (s *stripe) Reset() { s.Endpoint.Reset() }
func (s *stripe) Free()  {}

func (s *stripe) Prepare() (_ *rdma.Memory, err error) {
	s.frames, err = s.NewMemory(baseInOffset, IdlePinned, verbs.LocalWrite)
	return s.frames, err
}

func (s *stripe) Greeting() []byte {
	if s.dialer {
		s.owner.striping.number++
		s.number = s.owner.striping.number
	}
	return s.owner.greet(s.Endpoint, s.number, placeStripe)
}

func (s *stripe) Agree(private []byte) (mtu int, _ error) {
	c := s.owner
	peer, err := c.checkGreeting(s.Endpoint, private, s.number)
	switch {
	case err != nil:
		return 0, err
	case !c.mayStripe() || peer.place&placeStripe == 0 || len(c.striping.stripes) == maxRails:
		return 0, errors.New("the connection takes no stripe now")
	case s.dialer && s.number <= c.striping.gone: // no further Parted frame would come to free its operations
		return 0, errors.New("the listener has already ended the stripe")
	}
	s.number = peer.epoch
	s.startQueues(peer.receives, peer.beacon)
	s.operations.PeerMoved, s.operations.ConfirmWrites = peer.place&placeHome == 0, true
	c.striping.stripes, c.operations.ConfirmWrites = append(c.striping.stripes, s), true
	s.Accompany(c.Endpoint, s)
	return peer.mtu, nil
}

// proof returns the payload of the stripe's Join frame.
func (s *stripe) proof() []byte {
	return s.owner.resume.ticket.sign(macJoin, order.AppendUint32(nil, s.number))
}

func (s *stripe) Received(frame []byte, done *verbs.Completion) error {
	h, payload, err := parseFrame(frame)
	switch {
	case err != nil:
		return err
	case !s.resume.awaiting && (h.kind == frameAck || h.kind == frameLookup || h.kind == frameKey):
		return s.conn.Received(frame, done)
	case !s.resume.awaiting || h.kind != frameJoin || !s.owner.resume.ticket.signed(macJoin, payload) || order.Uint32(payload) != s.number:
		return errors.New("it sent a frame that does not belong on a stripe")
	}
	s.resume.awaiting = false
	return s.credits.receive(h.credits)
}

func (s *stripe) Progress() {
	if s.dialer && s.resume.awaiting && s.Endpoint.Ready() {
		s.resume.awaiting = false
		s.queueFrame(header{kind: frameJoin}, s.proof())
	}
	s.conn.Progress()
	s.owner.transmit()
}

// Stopping implements rdma.Resumable.
func (s *stripe) Stopping() {}

// Suspect implements rdma.Resumable. While the owner's rail is silent too, the
// owner decides: it keeps its stripes if the silence ends before it moves.
func (s *stripe) Suspect(portDown bool) {
	if portDown || !s.owner.PeerSilent() {
		s.Abandon()
	}
}

func (s *stripe) Finished() bool {
	c := s.owner
	s.ended = true
	s.DropWindow(s.frames, false)
	if s.queue.depth == 0 {
		return true // its set-up did not get as far as Agree
	}
	s.interrupt()
	if c.mayStripe() && !c.tx.closing {
		event := s.Event(report.EventFabric, s.Endpoint.Err())
		event.Detail = "a connection no longer stripes over this rail"
		c.resume.resumer.emit(event)
		c.striping.failed()
	}
	c.control.wake()
	c.settleStripes()
	c.transmit()
	return true
}

// settle gives the operations of an ended stripe back to its owner, once nothing
// that was sent on it can still take effect. It reports whether the stripe is done with.
func (s *stripe) settle() bool {
	if s.ended && s.peerEnded {
		s.operations.Doubt(link.ErrOutcomeUnknown)
		s.owner.operations.Inherit(&s.operations)
	}
	return s.told && s.operations.Empty()
}
