// Package immediate is what the Valkey and rsocket protocols have in common: a
// byte stream that travels by RDMA WRITE WITH IMMEDIATE.
//
// Each side publishes receive buffers, and the other fills each of them from its
// first byte to its last. The immediate value of a WRITE is its length. A
// protocol adds the greeting, and the messages that publish a buffer, give
// credit and end the stream.
package immediate

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// BufferSize is the size of each of the two receive buffers, and of the ring
	// from which data is sent. No size depends on what the peer says.
	BufferSize = 128 << 10
	// Receives is how many receives a stream posts, if the device allows as many.
	Receives = 384
	// MaxControl is the size of the largest control message.
	MaxControl = 32

	sends = 64
)

// Rules is the part of a Stream that its protocol supplies. The endpoint is
// locked during each call.
type Rules interface {
	// Credits returns how many more data messages the peer can take now.
	Credits() int
	// SpendCredit counts a data message that has been queued.
	SpendCredit()
	// QueueControl calls Stream.Queue once and reports true, if a control message is due.
	QueueControl() bool
}

// Format is what is fixed about a protocol.
type Format struct {
	// Name is the protocol's name in errors.
	Name string
	// ReceiveSize is the size of the SENDs that the peer may make, which may be 0.
	ReceiveSize int
	// TableSize is how many bytes the peer may write to besides the receive buffers.
	TableSize int
	// Closes says that the protocol has messages that end a stream. Without them
	// there is no half-close, and a disconnection is the orderly end.
	Closes bool
}

// A Stream is all of an rdma.Session but Greeting, Agree and Received. A
// protocol's connection embeds it. The endpoint's lock guards it.
type Stream struct {
	*rdma.Endpoint
	link.NoShortcuts

	format Format
	rules  Rules
	local  *rdma.Memory // the receives' buffers, one control message for each send, and the send ring
	shared *rdma.Memory // what the peer may write to: the two receive buffers and the table
	in     inflow
	out    outflow
	queue  sendQueue

	peerEnded, peerClosed bool
	ending, closing       bool // CloseWrite or Close was called; Close was called
}

// Init prepares the stream in Protocol.NewSession, and returns what it needs.
func (s *Stream) Init(ep *rdma.Endpoint, format Format, rules Rules) rdma.Needs {
	s.Endpoint, s.format, s.rules = ep, format, rules
	return rdma.Needs{Sends: sends, Receives: Receives, ReceiveSize: format.ReceiveSize, EndlessRNRRetry: true}
}

// Prepare implements rdma.Session.
func (s *Stream) Prepare() (_ *rdma.Memory, err error) {
	if d := s.Device(); d.IWARP() {
		return nil, &report.Unavailable{Reason: report.Unsupported, Err: fmt.Errorf(
			"the %s protocol needs WRITE WITH IMMEDIATE, which the iWARP device %s lacks: %w", s.format.Name, d.Name, errors.ErrUnsupported)}
	}
	s.queue.Init(s.Endpoint)
	size := s.ringOffset() + BufferSize
	if s.local, err = s.NewMemory(size, size, verbs.LocalWrite); err != nil {
		return nil, err
	}
	size = 2*BufferSize + s.format.TableSize
	s.shared, err = s.NewMemory(size, size, verbs.LocalWrite|verbs.RemoteWrite)
	return s.local, err
}

func (s *Stream) controlOffset() int { return Receives * s.format.ReceiveSize }
func (s *Stream) ringOffset() int    { return s.controlOffset() + sends*MaxControl }

// Table returns the memory of Format.TableSize, and how the peer addresses it.
func (s *Stream) Table() ([]byte, link.Key) {
	key := s.shared.Key()
	key.Addr += 2 * BufferSize
	return s.shared.Bytes[2*BufferSize:][:s.format.TableSize], key
}

// Bind implements link.Link.
func (s *Stream) Bind(link.Owner) {}

// Accepted implements link.Link. Neither protocol's listener can say.
func (s *Stream) Accepted() bool { return true }

// SetBuffer implements link.Link. The buffers have one size.
func (s *Stream) SetBuffer(link.Direction, int) {}

// Info implements link.Link.
func (s *Stream) Info() link.Info {
	return link.Info{Device: s.Device().Name, NoHalfClose: !s.format.Closes, Stats: s.stats}
}

// stats counts only the bytes that have not left, since the peer never says how much it has read.
func (s *Stream) stats() link.Stats {
	s.Lock()
	defer s.Unlock()
	return link.Stats{SendQueue: int(s.out.committed - s.out.posted), RecvQueue: int(s.in.received - s.in.consumed)}
}

// Peek implements link.Link.
func (s *Stream) Peek() ([]byte, error) {
	s.Lock()
	defer s.Unlock()
	if offset, n := s.in.unread(); n > 0 {
		return s.shared.Bytes[offset : offset+n : offset+n], nil
	}
	if s.peerEnded || s.closedByPeer() {
		return nil, io.EOF
	}
	s.Seen(link.Recv)
	return nil, blameKey(s.Err())
}

// Release implements link.Link.
func (s *Stream) Release(n int) {
	s.Lock()
	defer s.Unlock()
	if s.in.consumed += uint64(n); s.in.hasFreeBuffer() {
		s.transmit()
	}
}

// Reserve implements link.Link. It lends only room that the peer has published
// and has credit for, so that Close never has to wait for the peer's program.
func (s *Stream) Reserve(want int) ([]byte, error) {
	s.Lock()
	defer s.Unlock()
	if err := s.sendError(); err != nil {
		return nil, err
	}
	offset, n := s.out.room()
	if n = min(n, want, maxWrite); n == 0 || !s.Ready() || s.rules.Credits() <= s.out.creditsNeeded() {
		s.Seen(link.Send)
		return nil, nil
	}
	offset += s.ringOffset()
	return s.local.Bytes[offset : offset+n : offset+n], nil
}

// Commit implements link.Link. While the send queue is full, the bytes of many
// Commits gather for one WRITE.
func (s *Stream) Commit(n int, _ bool) error {
	s.Lock()
	defer s.Unlock()
	if err := s.sendError(); err != nil {
		return err
	}
	s.out.committed += uint64(n)
	if s.transmit(); s.out.posted < s.out.committed {
		s.KeepPolled()
	}
	return nil
}

func (s *Stream) sendError() error { return blameKey(s.SendError(s.closedByPeer(), s.ending)) }

// blameKey adds EPROTO to the error of a WRITE that the peer's device refused.
// These protocols never revoke a buffer, so the peer has published a false one,
// unless its process is just ending.
func blameKey(err error) error {
	if err != nil && errors.Is(err, syscall.EACCES) {
		return fmt.Errorf("%w: %w", err, syscall.EPROTO)
	}
	return err
}
