package mesh

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/sys"
)

// outbound is the sending end of a queue, under its sleeper's lock.
type outbound struct {
	queue
	sleeper
	sent     uint64 // the tail, which is never read back
	offset   int    // sent, within the ring
	freed    uint64 // the last head that passed its check
	answered uint64
	failed   *PeerError

	filled atomic.Uint64 // where the last record with a full buffer ends; lenders load it
}

// Send queues a copy of msg, of at most MaxMessage bytes, and waits for room as
// needed. After an error the peer never receives it.
func (m *Mesh) Send(ctx context.Context, to int, msg []byte) error {
	p := &m.peers[to]
	out := &p.out
	if err := m.enter(ctx, &out.lock); err != nil {
		return err
	}
	defer out.lock.Unlock()
	moved := func() bool { return out.head.Load() != out.freed || p.hungUp.Load() }
	for at := 0; ; {
		if len(msg)-at > m.inlineLimit {
			m.refresh(p) // checks the head, since the lender would mistake a bad one for progress
		}
		if out.failed == nil && p.gone() {
			out.failed = p.departure()
		}
		if out.failed != nil {
			return out.failed
		}
		if h, ok := m.place(p, at, len(msg)); ok {
			m.publish(p, h, msg[at:][:h.length])
			if at += int(h.length); at == len(msg) {
				return nil
			}
		} else if !m.refresh(p) && !out.spin.Spin(moved) {
			m.park(ctx, &out.sleeper, moved)
		}
		if err := m.ended(ctx); err != nil {
			return err
		}
	}
}

// place finds room for the piece of a message that starts at the given offset.
// If there is none, p has yet to take something, so its head will move.
func (m *Mesh) place(p *peer, at, total int) (header, bool) {
	room := len(p.out.ring) - int(p.out.sent-p.out.freed)
	n := min(total-at, m.plan.MaxFragSize)
	h := header{total: uint32(total), offset: uint32(at), length: uint32(n)}
	if n > m.inlineLimit && room >= headerBytes {
		from := &m.fragments
		if n <= m.plan.EagerLimit {
			from = &m.eager
		}
		index, held := from.lend(p, p.out.sent+headerBytes)
		switch {
		case index >= 0:
			h.buffer = uint32(index + 1)
		case held > 0:
			return h, false
		default: // others have them all, and may never give them back
			h.length = uint32(m.inlineLimit)
		}
	}
	return h, h.span() <= room
}

func (m *Mesh) publish(p *peer, h header, piece []byte) {
	out := &p.out
	if h.buffer != 0 {
		copy(m.self.buffers[h.buffer-1], piece)
		out.filled.Store(out.sent + headerBytes)
	} else {
		first, second := out.inline(out.offset, len(piece))
		copy(second, piece[copy(first, piece):])
	}
	h.put(out.ring[out.offset:])
	out.offset = out.wrap(out.offset + h.span())
	out.sent += uint64(h.span())
	sys.RaceRelease()
	out.tail.Store(out.sent)
	m.wakePeer(p, p.recvArm, &out.answered)
}

// refresh reads the head, and reports whether that changed anything.
func (m *Mesh) refresh(p *peer) bool {
	out := &p.out
	head := out.head.Load()
	if head < out.freed || head > out.sent {
		out.failed = p.corrupt("a queue's head is out of range")
		out.tail.Store(poisoned)
		m.wakePeer(p, p.recvArm, &out.answered)
		return true
	}
	changed := head != out.freed
	out.freed = head
	return changed
}

// A lender tracks this process's buffers of one size. Receivers do not hand
// them back: a buffer is free once a head has passed the record that names it.
type lender struct {
	first int // index of the first among the process's buffers

	mu    sync.Mutex
	loans []loan
}

type loan struct {
	to    *peer
	until uint64
}

// lend returns the index of a buffer for the record to p that ends at until, or
// -1. It also says how many p holds. No peer gets more than half, so that one
// slow receiver leaves the others their speed.
func (l *lender) lend(p *peer, until uint64) (index, held int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	free := -1
	for i := range l.loans {
		loan := &l.loans[i]
		if loan.to != nil && loan.over() {
			loan.to = nil
		}
		if loan.to == p {
			held++
		} else if loan.to == nil && free < 0 {
			free = i
		}
	}
	if free < 0 || held >= len(l.loans)/2 {
		return -1, held
	}
	l.loans[free] = loan{p, until}
	return l.first + free, held
}

// over reports whether the buffer is free. It is never free while a Send is
// filling it, even if the peer has died or has stored a false head.
func (l *loan) over() bool {
	out := &l.to.out
	return out.filled.Load() >= l.until && (out.head.Load() >= l.until || l.to.hungUp.Load())
}
