package immediate

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// maxWrite cuts a large write into pieces, so that the device sends one while
// the next is being copied.
const maxWrite = BufferSize / 2

// A request is the record of one work request.
type request struct {
	through uint64 // the stream position that had been posted
	probe   bool
	end     bool // it tells the peer that the stream has ended
}

type sendQueue struct {
	rdma.SendQueue[request]
	signaled         uint64 // the stream position of the last signaled request
	ends             int    // how many outstanding requests have end set
	probeDue, probed bool
}

// Progress implements rdma.Session.
func (s *Stream) Progress() {
	// Receives go back in batches, which saves a call of the driver for most messages.
	if _, receives, _ := s.Depths(); s.Ready() && s.in.unposted > receives/32 {
		s.repost()
	}
	s.transmit()
	if s.out.posted == s.out.committed || s.peerClosed {
		s.StopPolled()
	}
}

func (s *Stream) repost() {
	s.PostReceives(s.in.unposted)
	s.in.unposted = 0
}

// Tick implements rdma.Session.
func (s *Stream) Tick(probe, _ bool) {
	s.queue.probeDue = probe && !s.queue.probed
}

// transmit posts all that is due and allowed, in one call of the driver.
func (s *Stream) transmit() {
	if !s.Ready() || s.peerClosed {
		return
	}
	for more := true; more && s.queue.Room() > 0; {
		more = s.rules.QueueControl() || s.queueData() || s.queueProbe()
	}
	s.PostSends()
}

func (s *Stream) queueData() bool {
	if s.out.posted == s.out.committed || s.rules.Credits() <= 0 {
		return false
	}
	s.rules.SpendCredit()
	offset, to := s.out.post(s.Device().MaxMessage())
	s.push(request{}, verbs.SendRequest{
		Opcode:     verbs.WriteImmediate,
		Local:      s.local.Buffer(s.ringOffset()+offset, int(to.Length)),
		RemoteAddr: to.Addr,
		RKey:       to.Key,
		Immediate:  to.Length,
	})
	return true
}

// queueProbe queues a WRITE of no bytes, which the peer's device acknowledges
// without using a receive or waking the program. It serves as the keepalive, and
// tells a closing stream that the unsignaled WRITEs before it have arrived.
func (s *Stream) queueProbe() bool {
	q := &s.queue
	if !q.probeDue && (!s.closing || q.signaled == s.out.posted) {
		return false
	}
	q.probeDue, q.probed = false, true
	to := s.out.targets[0]
	s.push(request{probe: true}, verbs.SendRequest{Opcode: verbs.Write, RemoteAddr: to.Addr, RKey: to.Key, Unhurried: !s.closing})
	return true
}

// Queue adds a control message, in Rules.QueueControl. It copies the payload into
// work. With end, Close waits until the message has been delivered.
//
// Every receive is posted first, so a control message may promise them all.
func (s *Stream) Queue(work verbs.SendRequest, payload []byte, end bool) {
	s.repost()
	if len(payload) > 0 {
		offset := s.controlOffset() + int((s.queue.Newest()+1)%sends)*MaxControl
		work.Local = s.local.Buffer(offset, copy(s.local.Bytes[offset:][:MaxControl], payload))
	}
	if end {
		s.queue.ends++
	}
	s.push(request{end: end}, work)
}

// push queues a request. It signals often enough that a full queue or a full
// ring always has a completion coming.
func (s *Stream) push(r request, work verbs.SendRequest) {
	q := &s.queue
	r.through = s.out.posted
	if depth, _, _ := s.Depths(); r.probe || r.end || q.Unsignaled() >= depth/4 || r.through-q.signaled >= BufferSize/4 {
		work.Flags |= verbs.Signaled
		q.signaled = r.through
	}
	if n := int(work.Local.Length); n > 0 && n <= s.Inline() {
		work.Flags |= verbs.Inline
	}
	q.Push(r, work)
}

// Sent implements rdma.Session.
func (s *Stream) Sent(sequence uint32) {
	for r, ok := s.queue.Pop(sequence); ok; r, ok = s.queue.Pop(sequence) {
		s.out.delivered = r.through
		if r.probe {
			s.queue.probed = false
		}
		if r.end {
			s.queue.ends--
		}
	}
	s.Heard()
	s.Notify(link.Send)
}
