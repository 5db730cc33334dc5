package mesh

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// ErrInterrupted is Recv's answer to Interrupt.
var ErrInterrupted = errors.New("interrupted")

// pollWidth is how many queues one poll looks at, so that a spin takes as long
// in a large mesh as in a small one.
const pollWidth = 4

// receiver is the state of Recv, under its sleeper's lock.
type receiver struct {
	sleeper
	next        int   // the peer to look at first
	filling     *peer // the peer whose unfinished message lies in the caller's buffer
	fillingSpin wait.Waiter
	spills      sync.Pool // of *[]byte
	interrupted atomic.Bool
}

// inbound is the receiving end of a queue, under the receiver's lock.
type inbound struct {
	queue
	taken    uint64 // the head, which is never read back
	arrived  uint64 // the last tail that passed its check
	offset   int    // taken, within the ring
	answered uint64
	ended    bool // Recv has reported the peer's end

	partial []byte  // the message so far
	total   uint32  // its full size
	spill   *[]byte // holds partial while that is not in a caller's buffer
}

// Recv returns the next whole message from any peer, in buf if it has the
// capacity. Any call may write to all of that capacity, until it returns. Each
// peer's end is reported once, as a *PeerError, after its last whole message.
//
// Peers are served in rotation. A message whose sender pauses is set aside, so at most one
// unfinished message for each peer is held outside the segment.
func (m *Mesh) Recv(ctx context.Context, buf []byte) (msg []byte, from int, err error) {
	r := &m.receiver
	if err := m.enter(ctx, &r.lock); err != nil {
		return nil, 0, err
	}
	defer r.lock.Unlock()
	defer r.evict()
	for {
		p := m.choose()
		switch {
		case p != nil:
			if msg, whole, err := m.take(p, buf); whole || err != nil {
				m.advance()
				return msg, p.index, err
			}
		case r.interrupted.Swap(false):
			return nil, 0, ErrInterrupted
		case !r.spin.Spin(m.poll):
			m.park(ctx, &r.sleeper, func() bool { return r.interrupted.Load() || m.scan(len(m.peers)) })
		}
		if err := m.ended(ctx); err != nil {
			return nil, 0, err
		}
	}
}

// Interrupt makes Recv return ErrInterrupted when it would next wait.
func (m *Mesh) Interrupt() {
	m.receiver.interrupted.Store(true)
	m.receiver.wake()
}

// choose returns a peer that has news. It stays with a message that is flowing,
// since leaving one costs a copy.
func (m *Mesh) choose() *peer {
	r := &m.receiver
	if p := r.filling; p != nil && (p.hasNews() || r.fillingSpin.Spin(p.hasNews)) {
		r.next = p.index
		return p
	}
	if m.scan(len(m.peers)) {
		return &m.peers[r.next]
	}
	return nil
}

func (m *Mesh) poll() bool {
	return m.scan(min(pollWidth, len(m.peers))) || m.receiver.interrupted.Load()
}

// scan advances next, at most n times, until it names a peer that has news.
func (m *Mesh) scan(n int) bool {
	for range n {
		if m.peers[m.receiver.next].hasNews() {
			return true
		}
		m.advance()
	}
	return false
}

func (m *Mesh) advance() {
	if m.receiver.next++; m.receiver.next == len(m.peers) {
		m.receiver.next = 0
	}
}

func (p *peer) hasNews() bool {
	in := &p.in
	return !in.ended && (in.arrived != in.taken || in.tail.Load() != in.taken || p.hungUp.Load())
}

// take consumes one of p's records, if there is one.
func (m *Mesh) take(p *peer, buf []byte) (msg []byte, whole bool, err error) {
	r, in := &m.receiver, &p.in
	if in.arrived == in.taken {
		hungUp := p.hungUp.Load() // before the tail, which is then final
		tail := in.tail.Load()
		switch {
		case tail-in.taken > uint64(len(in.ring)) || tail%headerBytes != 0:
			return nil, false, m.end(p, p.corrupt("a queue's tail is out of range"))
		case tail == in.taken && hungUp:
			return nil, false, m.end(p, p.departure())
		case tail == in.taken:
			return nil, false, nil
		}
		in.arrived = tail
	}
	sys.RaceAcquire()
	h := readHeader(in.ring[in.offset:])
	if flaw := p.check(h); flaw != "" {
		return nil, false, m.end(p, p.corrupt(flaw))
	}
	if h.offset == 0 {
		r.forget(p)
		r.evict()
		r.filling, in.partial, in.total = p, buf[:0], h.total
	}
	in.makeRoom(int(h.length))
	if h.buffer != 0 {
		in.partial = append(in.partial, p.buffers[h.buffer-1][:h.length]...)
	} else {
		first, second := in.inline(in.offset, int(h.length))
		in.partial = append(append(in.partial, first...), second...)
	}
	in.offset = in.wrap(in.offset + h.span())
	in.taken += uint64(h.span())
	in.head.Store(in.taken)
	m.wakePeer(p, in.sendArm, &in.answered)
	if len(in.partial) < int(in.total) {
		return nil, false, nil
	}
	return r.finish(p, buf), true, nil
}

// check names what is wrong with the header of p's next record, if anything.
func (p *peer) check(h header) string {
	in := &p.in
	switch {
	case h.total > MaxMessage || h.offset > h.total || h.length > h.total-h.offset || (h.length == 0 && h.total != 0):
		return "a piece lies outside its message"
	case h.offset != 0 && (h.total != in.total || int(h.offset) != len(in.partial)):
		return "a piece is out of order"
	case h.buffer > uint32(len(p.buffers)) || (h.buffer != 0 && int(h.length) > len(p.buffers[h.buffer-1])):
		return "a piece lies outside its buffer"
	case uint64(h.span()) > in.arrived-in.taken:
		return "a record runs past the tail"
	}
	return ""
}

// makeRoom lets partial take n more bytes. It allocates in proportion to the
// bytes that have arrived, whatever size a header announces.
func (in *inbound) makeRoom(n int) {
	if need := len(in.partial) + n; need > cap(in.partial) {
		size := min(int64(in.total), max(4*int64(need), 1<<20))
		in.partial = append(make([]byte, 0, size), in.partial...)
	}
}

// finish hands over p's whole message.
func (r *receiver) finish(p *peer, buf []byte) []byte {
	in := &p.in
	msg := in.partial
	switch {
	case in.spill == nil:
	case len(msg) <= cap(buf):
		r.evict()
		msg = append(buf[:0], msg...)
	default:
		in.spill = nil // the caller keeps it
	}
	r.forget(p)
	return msg
}

// evict moves an unfinished message out of the caller's buffer.
func (r *receiver) evict() {
	if r.filling == nil {
		return
	}
	in := &r.filling.in
	if in.spill, _ = r.spills.Get().(*[]byte); in.spill == nil {
		in.spill = new([]byte)
	}
	in.partial, r.filling = append((*in.spill)[:0], in.partial...), nil
}

// forget drops what p has sent of a message.
func (r *receiver) forget(p *peer) {
	in := &p.in
	if in.spill != nil {
		*in.spill = in.partial
		r.spills.Put(in.spill)
	}
	in.partial, in.total, in.spill = nil, 0, nil
	if r.filling == p {
		r.filling = nil
	}
}

// end gives p's queue up, and tells a sender that may still be alive.
func (m *Mesh) end(p *peer, err *PeerError) error {
	sys.RaceAcquire()
	m.receiver.forget(p)
	p.in.ended = true
	p.in.head.Store(poisoned)
	m.wakePeer(p, p.in.sendArm, &p.in.answered)
	return err
}
