package stream

import (
	"net"
	"slices"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// A heldLink is a link with a count of the holds on its memory: one until the
// link has been closed, and one for each loan.
type heldLink struct {
	link.Link
	holds   atomic.Int32
	kept    atomic.Bool // it stays open when it is replaced
	refused wait.Signal // its listener has closed without accepting it
}

func (l *heldLink) retain() { l.holds.Add(1) }

// tryRetain is retain for a caller that does not know whether the link has been freed.
func (l *heldLink) tryRetain() bool {
	for holds := l.holds.Load(); holds > 0; holds = l.holds.Load() {
		if l.holds.CompareAndSwap(holds, holds+1) {
			return true
		}
	}
	return false
}

func (l *heldLink) release() {
	if l.holds.Add(-1) == 0 {
		l.Free()
	}
}

// hold makes the connection the owner of l.
func (c *Conn) hold(l link.Link) *heldLink {
	held := &heldLink{Link: l, refused: wait.NewSignal()}
	held.retain()
	c.openLinks.Add(1)
	l.Bind(link.Owner{SendLock: &c.send.mu, RecvLock: &c.recv.mu, NotAccepted: func() {
		held.refused.Notify()
		c.startRedial(held, false)
	}})
	c.mu.Lock()
	defer c.mu.Unlock()
	for d, bytes := range c.buffers {
		if bytes != 0 {
			l.SetBuffer(link.Direction(d), bytes)
		}
	}
	return held
}

// KeepLink is Info for a caller that goes on using the link's Fabric. That link
// then stays open until Close, even if the stream moves to another.
func (c *Conn) KeepLink() link.Info {
	held := c.send.held.Load()
	held.kept.Store(true)
	return held.Info()
}

// Suspend is the first step of replacing the link, and both ends take it. Calls
// wait from now until Replace, though deadlines and Close still end them. Suspend
// returns how many bytes this end has sent, which the peer needs for its Replace.
func (c *Conn) Suspend() (sent uint64) {
	for _, h := range c.halves() {
		h.interrupt(stateSuspended)
		h.mu.Lock()   // waits for the call in progress to leave the link
		h.mu.Unlock() //nolint:staticcheck // the empty section is that wait
	}
	return c.send.Position()
}

// Replace continues a suspended connection on next, which it takes over. The
// old link still delivers the first peerSent bytes of the incoming stream, and is
// closed once they have been read.
func (c *Conn) Replace(next link.Link, peerSent uint64) error {
	held := c.hold(next)
	if !c.moveTo(held, peerSent) {
		c.discard(held)
		return net.ErrClosed
	}
	return nil
}

// moveTo reports false if the connection has been closed.
func (c *Conn) moveTo(held *heldLink, peerSent uint64) bool {
	r, s := &c.recv, &c.send
	for _, h := range c.halves() {
		h.mu.Lock()
		defer h.mu.Unlock()
	}
	if r.isClosed() || s.isClosed() {
		return false
	}
	// The peer needs the bytes that the old link may be holding back. If that
	// link has failed, the peer's reader learns so from its own end.
	_ = s.link.CloseWrite()
	c.mu.Lock()
	c.older = append(c.older, s.held.Load())
	c.mu.Unlock()
	s.use(held)
	c.moves.Add(1)
	if s.more = false; s.state.Load()&stateShut != 0 {
		_ = held.CloseWrite()
	}
	r.later = append(r.later, successor{held, peerSent})
	r.state.Or(stateBehind)
	r.catchUp()
	r.resume()
	s.resume()
	return true
}

// retire closes a link that neither half uses any more.
func (c *Conn) retire(old *heldLink) {
	if old.kept.Load() {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.older = slices.DeleteFunc(c.older, func(l *heldLink) bool { return l == old })
	retired := &closer{conn: c, rule: closeRule{linger: c.config.Linger}, link: old}
	c.retiring.Go(func() { _ = retired.close() }) // the peer's reader reports any loss
}

func (c *Conn) halves() [2]*half { return [2]*half{&c.recv.half, &c.send.half} }
