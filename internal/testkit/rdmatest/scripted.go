package rdmatest

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// ScriptedSize is how much memory a Scripted peer lets the other end write to.
const ScriptedSize = 1 << 20

// Scripted is one end of a connection that follows no protocol: a test says what
// it sends, and looks at what it received. It is its own rdma.Protocol, for one
// connection. It takes any request, and posts receives again only in Repost.
type Scripted struct {
	// Private returns its private data, given the key of its Memory. It may be nil.
	Private func(link.Key) []byte
	// Receives is how many receives it posts, of 32 bytes each.
	Receives int

	// Memory is what the other end may write to.
	Memory *rdma.Memory
	// Greeted is the other end's private data.
	Greeted []byte

	session  scriptedSession
	local    *rdma.Memory
	queue    rdma.SendQueue[struct{}]
	messages []Message
	unposted int
}

// A Message is a SEND, or a WRITE WITH IMMEDIATE, that a Scripted peer received.
type Message struct {
	verbs.Completion
	Bytes []byte // of a SEND
}

// scriptedSession has only the methods of a link that opening and closing call.
type scriptedSession struct {
	*rdma.Endpoint
	unusedLink
	s *Scripted
}

// unusedLink nests its Link so deeply that the endpoint's methods take precedence.
type (
	unusedLink struct{ nestedLink }
	nestedLink struct{ link.Link }
)

// DialFrom connects the peer from a node of its own.
func (s *Scripted) DialFrom(t testing.TB, n *Node, to netip.AddrPort) error {
	n.Protocols = []rdma.Protocol{s}
	_, err := n.TryDial(t, to, nil, 0)
	return err
}

// ListenOn has the peer listen on a node of its own, and returns the address.
func (s *Scripted) ListenOn(t testing.TB, n *Node) netip.AddrPort {
	n.Protocols = []rdma.Protocol{s}
	return n.ListenAnywhere(t).Addr()
}

// Post sends one request with a payload, unless the connection has failed. At
// most 64 may be outstanding.
func (s *Scripted) Post(work verbs.SendRequest, payload []byte) {
	ep := s.session.Endpoint
	ep.Lock()
	defer ep.Unlock()
	if !ep.Ready() {
		return
	}
	offset := s.Receives*32 + int((s.queue.Newest()+1)%64)*64
	work.Local = s.local.Buffer(offset, copy(s.local.Bytes[offset:][:64], payload))
	work.Flags = verbs.Signaled
	s.queue.Push(struct{}{}, work)
	ep.PostSends()
}

// Take returns the messages that have arrived since the last call.
func (s *Scripted) Take() []Message {
	s.session.Lock()
	defer s.session.Unlock()
	taken := slices.Clone(s.messages)
	s.messages = nil
	return taken
}

// Repost posts again every receive that has been used.
func (s *Scripted) Repost() {
	s.session.Lock()
	defer s.session.Unlock()
	s.session.PostReceives(s.unposted)
	s.unposted = 0
}

// Disconnect ends the connection without a word.
func (s *Scripted) Disconnect() { s.session.Reset() }

// NewSession implements rdma.Protocol.
func (s *Scripted) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	s.session = scriptedSession{Endpoint: ep, s: s}
	return &s.session, rdma.Needs{Sends: 64, Receives: s.Receives, ReceiveSize: 32}
}

// CheckRequest implements rdma.Protocol.
func (*Scripted) CheckRequest([]byte) error { return nil }

// Refusal implements rdma.Protocol.
func (*Scripted) Refusal(report.Reason) []byte { return nil }

// ExplainRefusal implements rdma.Protocol.
func (*Scripted) ExplainRefusal([]byte) *report.Unavailable { return nil }

func (c *scriptedSession) Prepare() (_ *rdma.Memory, err error) {
	s := c.s
	s.queue.Init(c.Endpoint)
	if s.Memory, err = c.NewMemory(ScriptedSize, ScriptedSize, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return nil, err
	}
	size := s.Receives*32 + 64*64
	s.local, err = c.NewMemory(size, size, verbs.LocalWrite)
	return s.local, err
}

func (c *scriptedSession) Greeting() []byte {
	if c.s.Private == nil {
		return nil
	}
	return c.s.Private(c.s.Memory.Key())
}

func (c *scriptedSession) Agree(private []byte) (int, error) {
	c.s.Greeted = bytes.Clone(private)
	return 0, nil
}

func (c *scriptedSession) Received(buffer []byte, done *verbs.Completion) error {
	c.s.unposted++
	c.s.messages = append(c.s.messages, Message{*done, bytes.Clone(buffer)})
	return nil
}

func (c *scriptedSession) Sent(sequence uint32) {
	for ok := true; ok; {
		_, ok = c.s.queue.Pop(sequence)
	}
}

func (c *scriptedSession) Tick(_, _ bool)        { c.Heard() }
func (*scriptedSession) Progress()               {}
func (*scriptedSession) Finished() bool          { return true }
func (*scriptedSession) Bind(link.Owner)         {}
func (*scriptedSession) Info() link.Info         { return link.Info{} }
func (*scriptedSession) Accepted() bool          { return true }
func (*scriptedSession) Close()                  {}
func (*scriptedSession) Delivery() link.Delivery { return link.Delivery{Done: true} }
