package immediate

import (
	"errors"

	"github.com/verbline/verbline/internal/link"
)

// CloseWrite implements link.Link.
func (s *Stream) CloseWrite() error {
	s.Lock()
	defer s.Unlock()
	switch {
	case !s.format.Closes:
		return errors.ErrUnsupported
	case s.Err() != nil && !s.peerClosed:
		return blameKey(s.Err())
	}
	s.ending = true
	s.transmit()
	return nil
}

// Close implements link.Link.
func (s *Stream) Close() {
	s.Lock()
	defer s.Unlock()
	s.ending, s.closing = true, true
	s.transmit()
}

// Ending reports whether the peer is now to be told that this side's stream has
// ended, and whether that is because this side is closing.
func (s *Stream) Ending() (ended, closing bool) {
	ended = s.ending && s.out.posted == s.out.committed
	return ended, ended && s.closing
}

// PeerEnded reports whether EndedByPeer has been called.
func (s *Stream) PeerEnded() bool { return s.peerEnded }

// EndedByPeer ends the incoming stream. closed says that the peer no longer reads either.
func (s *Stream) EndedByPeer(closed bool) {
	s.peerEnded, s.peerClosed = true, s.peerClosed || closed
	s.Notify(link.Recv)
	s.Notify(link.Send)
}

func (s *Stream) closedByPeer() bool { return s.peerClosed || !s.format.Closes && s.Disconnected() }

// Delivery implements link.Link.
func (s *Stream) Delivery() link.Delivery {
	s.Lock()
	defer s.Unlock()
	s.Seen(link.Send)
	if s.closedByPeer() {
		return link.Delivery{Done: true}
	}
	d := link.Delivery{Pending: int(s.out.committed - s.out.delivered), Done: s.Err() != nil || s.allDelivered()}
	if d.Pending > 0 {
		d.Err = blameKey(s.Err())
	}
	if !d.Done && s.Ready() {
		d.Silence = s.Silence() // since Close, a signaled request has been outstanding
	}
	return d
}

// allDelivered reports whether the peer's device has the whole stream and its end.
func (s *Stream) allDelivered() bool {
	if s.out.delivered < s.out.committed {
		return false
	}
	// A closing message that is due has been queued, unless the queue is full or stopped.
	return !s.format.Closes || s.Ready() && s.queue.Room() > 0 && s.queue.ends == 0
}

// Finished implements rdma.Session.
func (s *Stream) Finished() (orderly bool) {
	return s.closedByPeer() || s.ending && s.peerEnded
}
