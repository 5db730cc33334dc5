//go:build linux

package shm

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
)

// Making, mapping and freeing a socket and a segment costs more than a whole TCP
// connection. So while a process keeps dialling, both ends keep those of a link that
// has closed in order, and the next dial opens a new link on them. Until then that link
// is a spare. Either end refuses a spare by closing it, and the dialer then dials afresh.

// maxSpares bounds the spares of a Transport as a dialer, and those of each listener.
const maxSpares = 32

// spareTime is how long a spare is kept. Tests change it.
var spareTime = 50 * time.Millisecond

// A keeper is the dialer's or the listener's side of reuse.
type keeper interface {
	// keep takes a spare over, or reports false.
	keep(spare *conn) bool
}

// reuseWords are the part of the segment that passes from one link to the next.
type reuseWords struct {
	state         *atomic.Uint32
	watched       *atomic.Uint64 // begins with state, for the shared poller
	listenerFlags *atomic.Uint32
	dialerFlags   *atomic.Uint32
	identity      *atomic.Uint64 // of the next link
}

func reuseWordsOf(segment *pool.Segment) reuseWords {
	words := segment.Bytes()[stateOffset:]
	return reuseWords{pool.Word32(words, 0), pool.Word64(words, 0), pool.Word32(words, 8), pool.Word32(words, 12), pool.Word64(words, 16)}
}

// reusable reports whether the link leaves nothing behind but bytes in the small
// rings. The caller holds mu, and is about to reset the link.
func (c *conn) reusable() bool {
	return c.keeper != nil && c.send.closed && len(c.send.growth.rings) == 1 && !c.socketShared && !c.down.Load() && c.loadAccepted()
}

// leaveSpare passes the socket to a spare, which shares the segment until this link is freed.
func (c *conn) leaveSpare() {
	c.doorbell.notify(c.recv.writer) // in place of the hang-up, for a peer that waits for room
	spare := &conn{transport: c.transport, dialer: c.dialer, extended: true, peer: c.peer, segment: c.segment, keeper: c.keeper}
	spare.accepted.Store(!c.dialer)
	spare.doorbell.inherit(&c.doorbell)
	spare.admission = c.admission
	c.segmentUsers.Add(1)
	spare.segmentUsers = c.segmentUsers
	if c.leftSpare = true; !c.transport.replace(c, spare) || !c.keeper.keep(spare) {
		link.Discard(spare)
	}
}

// releaseSegment ends this link's use of the segment.
func (c *conn) releaseSegment() {
	if c.leftSpare && c.dialer {
		stateWord(c.segment).Or(stateDialerDone)
	} else if c.leftSpare {
		stateWord(c.segment).Or(stateListenerDone)
	}
	if c.segment != nil && c.segmentUsers.Add(-1) == 0 {
		_ = c.segment.Close()
	}
}

// showHangUp ends the socket if the peer has closed the link but kept its own for a
// spare, so that a program which probes the socket sees the close.
func (c *conn) showHangUp() {
	peerDone := stateDialerDone
	if c.dialer {
		peerDone = stateListenerDone
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.extended && !c.reset && stateWord(c.segment).Load()&peerDone != 0 {
		_ = unix.Shutdown(int(c.doorbell.fd), unix.SHUT_RDWR)
	}
}

// awaitAdmitted waits until a spare's stateAdmitted is set, or until it is clear. It reports
// false if the peer hangs up, the time passes or ctx ends first.
func (c *conn) awaitAdmitted(ctx context.Context, limit time.Duration, set bool) bool {
	b, words := &c.doorbell, reuseWordsOf(c.segment)
	var over atomic.Bool
	reached := func() bool { return words.state.Load()&stateAdmitted != 0 == set }
	ready := func() bool { return reached() || c.down.Load() || over.Load() }
	end := func() {
		over.Store(true)
		b.wake(link.Recv)
	}
	flags := words.listenerFlags
	if c.dialer {
		flags = words.dialerFlags
	}
	b.serve(link.Recv, flags, ready)
	defer time.AfterFunc(limit, end).Stop()
	defer context.AfterFunc(ctx, end)()
	alone := func() bool { return c.admission.Spin(ready) }
	shared := func() bool { return c.poller.Wait(&b.waitSlots[link.Recv], words.watched, words.watched.Load(), ready) }
	for !ready() {
		if !poll(alone, shared) {
			b.park(link.Recv)
		}
	}
	return reached()
}
