package native

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// refusedUnknown is the private data with which a listener rejects a resume for good.
var refusedUnknown = []byte(resumeMagic + "\x01unknown")

// resumeProtocol is the rdma.Protocol of one attempt to resume c.
type resumeProtocol struct {
	Protocol
	c    *conn // nil if the request is refused
	rail int   // of a dialer, in resumption.rails
}

func (p resumeProtocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	ep.Succeed(p.c.Shared)
	return &successor{conn: p.c, ep: ep, rail: p.rail}, needs
}

func (p resumeProtocol) Refusal(reason report.Reason) []byte {
	if p.c == nil {
		return refusedUnknown
	}
	return p.Protocol.Refusal(reason)
}

func (p resumeProtocol) ExplainRefusal(private []byte) *report.Unavailable {
	if len(private) >= len(refusedUnknown) && string(private[:len(refusedUnknown)]) == string(refusedUnknown) {
		return &report.Unavailable{Reason: report.Refused, Err: fmt.Errorf("%w: %w", errUnknownConnection, syscall.ECONNREFUSED)}
	}
	return p.Protocol.ExplainRefusal(private)
}

// A successor is the session of an endpoint that is to take a connection over.
// It leaves the connection alone until the present endpoint has been destroyed,
// and from then on passes every call to it.
type successor struct {
	*conn
	ep     *rdma.Endpoint
	rail   int
	frames *rdma.Memory
	epoch  uint32
	peer   resumeGreeting
	first  []byte // on the listener, the dialer's Resume frame
	chosen bool   // see placeChosen
	ended  bool
	tunnel *sharedTunnel // is released when the endpoint has finished
}

func (s *successor) carries() bool { return s.Endpoint == s.ep }

// Reset and Free end only the endpoint. A listener calls them when it closes.
func (s *successor) Reset() { s.ep.Reset() }
func (s *successor) Free()  {}

func (s *successor) Prepare() (_ *rdma.Memory, err error) {
	s.frames, err = s.ep.NewMemory(baseInOffset, IdlePinned, verbs.LocalWrite)
	return s.frames, err
}

func (s *successor) Greeting() []byte {
	var place uint8
	if r := &s.resume; s.ep.Dialed() {
		r.epoch++
		s.epoch, s.chosen = r.epoch, r.wish == wishReturn && r.rail == 0 && !r.detached
	}
	if s.chosen {
		place = placeChosen
	}
	return s.greet(s.ep, s.epoch, place)
}

// greet returns the private data of a further endpoint of the connection.
func (c *conn) greet(ep *rdma.Endpoint, epoch uint32, place uint8) []byte {
	device, purpose := ep.Device(), byte(macReply)
	if ep.Dialed() {
		purpose = macRequest
	}
	_, receives, _ := ep.Depths()
	g := resumeGreeting{receives: uint8(receives), mtu: greetingMTU(ep), place: place, number: c.resume.ticket.number, epoch: epoch}
	g.beacon, _ = device.Beacon()
	if device == c.home {
		g.place |= placeHome
	}
	if device.Name == c.home.Name {
		g.place |= placeAdapter
	}
	return g.encode(&c.resume.ticket, purpose)
}

// checkGreeting reads the peer's answer to greet, or on a listener a request that has been admitted.
func (c *conn) checkGreeting(ep *rdma.Endpoint, private []byte, epoch uint32) (resumeGreeting, error) {
	peer, err := parseResumeGreeting(private)
	switch {
	case err != nil:
	case ep.Device().IWARP():
		err = errors.New("a connection does not resume on iWARP")
	case c.resume.err != nil:
		err = errUnknownConnection
	case ep.Dialed() && (peer.epoch != epoch || !c.resume.ticket.signed(macReply, private[:requestSize])):
		err = errors.New("the answer to a resume is not from the connection's listener")
	}
	return peer, err
}

func (s *successor) Agree(private []byte) (mtu int, err error) {
	if s.peer, err = s.checkGreeting(s.ep, private, s.epoch); err != nil {
		return 0, err
	}
	r := &s.resume
	s.chosen = s.peer.place&placeChosen != 0 // the reply repeats it
	s.epoch = s.peer.epoch
	r.candidates[s] = struct{}{}
	for other := range r.candidates {
		if other.epoch < s.epoch && other != r.next { // its dialer has given it up
			other.ep.Abandon()
		}
	}
	return s.peer.mtu, nil
}

func (s *successor) Received(frame []byte, done *verbs.Completion) error {
	if s.carries() {
		return s.conn.Received(frame, done)
	}
	// Whoever saw a request on the wire could have sent it first, so only this
	// frame shows that the dialer is behind the endpoint.
	h, payload, err := parseFrame(frame)
	if err != nil || s.ep.Dialed() || s.first != nil || h.kind != frameResume || !s.resume.vouches(payload, s.epoch) {
		return errors.New("its first frame does not resume the connection")
	}
	s.first = append(s.first, frame...)
	return nil
}

func (s *successor) Progress() {
	if s.carries() {
		s.conn.Progress()
	} else if r := &s.resume; s.first != nil && s.ep.Ready() && r.next != s && r.epoch == s.epoch {
		s.replaceWith(s)
	}
}

func (s *successor) Sent(sequence uint32) {
	if s.carries() {
		s.conn.Sent(sequence)
	}
}

func (s *successor) Tick(probe, second bool) {
	if s.carries() {
		s.conn.Tick(probe, second)
	}
}

func (s *successor) Finished() bool {
	r := &s.resume
	s.ended = true
	s.ep.DropWindow(s.frames, false)
	s.tunnel.release()
	if delete(r.candidates, s); r.next == s {
		r.next = nil
	}
	r.changed.Notify()
	if s.carries() {
		s.conn.Finished()
	} else if s.epoch == r.epoch && s.ep.Device() != nil {
		r.hungUp = hungUp(s.ep)
	}
	return true // the connection reports its own failure
}
