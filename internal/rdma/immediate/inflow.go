package immediate

import (
	"fmt"

	"github.com/verbline/verbline/internal/link"
)

// inflow is the state of the incoming stream, in positions of that stream. The
// two receive buffers are the halves of one ring.
//
// Invariant: consumed <= received <= published <= consumed + 2*BufferSize.
type inflow struct {
	consumed, received, published uint64
	unposted                      int // receives that have completed, and are not posted again yet
}

func (in *inflow) unread() (offset, n int) {
	offset = int(in.consumed % (2 * BufferSize))
	return offset, min(int(in.received-in.consumed), 2*BufferSize-offset)
}

func (in *inflow) hasFreeBuffer() bool { return in.published-in.consumed <= BufferSize }

// room returns what is left of the buffer that the peer is filling.
func (in *inflow) room() uint64 {
	return min(in.published-in.received, BufferSize-in.received%BufferSize)
}

// CountReceive notes that a message has used up a receive. A protocol's Received begins with it.
func (s *Stream) CountReceive() { s.in.unposted++ }

// Arrived takes the peer's word that it has written n more bytes, if they fit.
func (s *Stream) Arrived(n uint32) error {
	if s.peerEnded {
		return fmt.Errorf("it wrote %d bytes after the end of its stream", n)
	}
	if room := s.in.room(); uint64(n) > room {
		return fmt.Errorf("it claims to have written %d bytes to a buffer with room for %d", n, room)
	}
	s.in.received += uint64(n)
	s.Notify(link.Recv)
	return nil
}

// MayPublish reports whether a receive buffer is free, and could still be of use.
func (s *Stream) MayPublish() bool { return s.in.hasFreeBuffer() && !s.peerEnded && !s.closing }

// Filled reports whether the peer has filled every buffer that was published.
func (s *Stream) Filled() bool { return s.in.received == s.in.published }

// Publish hands out the free receive buffer, which the caller tells the peer about.
func (s *Stream) Publish() Buffer {
	key := s.shared.Key()
	b := Buffer{Addr: key.Addr + s.in.published%(2*BufferSize), Key: key.RKey, Length: BufferSize}
	s.in.published += BufferSize
	return b
}
