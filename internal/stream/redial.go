package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/link"
)

// maxRedials bounds how many listeners in a row may close on one connection.
const maxRedials = 16

// A DialFunc makes a new link to the same address, and returns its local address.
type DialFunc func(context.Context) (link.Link, net.Addr, error)

// A redialer sends a connection's bytes again when its listener has closed
// without accepting it. A kernel socket would have waited in the backlog for the
// listener's successor, but a link belongs to the process that answered the dial.
type redialer struct {
	mu      sync.Mutex
	sent    []byte // all that has been written, until the link is accepted
	count   int
	running chan struct{} // closed when the redial in progress ends
	stop    context.CancelFunc
	stopped bool
	err     error // why the last redial failed
}

// finished returns a channel that is closed when the redial in progress has
// ended, or nil if there is none.
func (r *redialer) finished() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.running
}

// cancel ends the redial in progress, and allows no other.
func (r *redialer) cancel() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped = true; r.stop != nil {
		r.stop()
	}
}

func (r *redialer) failure() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}

func (r *redialer) holdsBytes() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.sent) > 0 && !r.stopped
}

// Accepted reports whether the connection will keep its link, because the peer's
// program has accepted it. It waits for a write in progress.
func (c *Conn) Accepted() bool {
	c.send.mu.Lock() // against a Reset of the link
	defer c.send.mu.Unlock()
	return c.send.isClosed() || c.send.held.Load().Accepted()
}

// An unacceptedLink stands in for a link until the peer's program has accepted
// it. It keeps a copy of what is written, and turns a refusal into a wait for the redial.
type unacceptedLink struct {
	*heldLink
	conn *Conn
	room []byte // what Reserve lent
}

// attach makes l the link of both halves. The caller holds both locks.
func (c *Conn) attach(l *heldLink) {
	c.recv.use(l)
	c.send.use(l)
	if c.config.Redial != nil && !l.Accepted() {
		watched := &unacceptedLink{heldLink: l, conn: c}
		c.recv.link, c.send.link = watched, watched
	}
}

// stepAside gives a half the link itself once that has been accepted.
func (l *unacceptedLink) stepAside(h *half) bool {
	if !l.Accepted() {
		return false
	}
	r := &l.conn.redial
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sent = nil; h.link == link.Link(l) {
		h.link = l.Link
	}
	return true
}

// filter hides a refusal that a redial will mend.
func (l *unacceptedLink) filter(err error) error {
	if err != nil && errors.Is(err, link.ErrNotAccepted) && l.conn.startRedial(l.heldLink, false) {
		return nil
	}
	return err
}

func (l *unacceptedLink) Put(link.Framing, []byte) bool        { return false }
func (l *unacceptedLink) Get(link.Framing, []byte) (int, bool) { return 0, false }
func (l *unacceptedLink) CloseWrite() error                    { return l.filter(l.Link.CloseWrite()) }

func (l *unacceptedLink) Reserve(want int) (_ []byte, err error) {
	l.room, err = l.Link.Reserve(want)
	return l.room, l.filter(err)
}

func (l *unacceptedLink) Commit(n int, more bool) error {
	if r := &l.conn.redial; !l.stepAside(&l.conn.send.half) {
		r.mu.Lock()
		r.sent = append(r.sent, l.room[:n]...)
		r.mu.Unlock()
	}
	return l.filter(l.Link.Commit(n, more))
}

func (l *unacceptedLink) Peek() ([]byte, error) {
	data, err := l.Link.Peek()
	l.stepAside(&l.conn.recv.half)
	return data, l.filter(err)
}

// startRedial suspends the connection and dials again, unless that has begun.
// It reports false if the refusal of l is final. Once Close has been called,
// only the closer starts a redial.
func (c *Conn) startRedial(l *heldLink, byCloser bool) bool {
	r := &c.redial
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case c.config.Redial == nil || r.stopped:
		return false
	case r.running != nil:
		if l == c.recv.held.Load() && !byCloser {
			c.recv.state.Or(stateSuspended) // a replay has been refused while the reader was waiting
			c.recv.wakeLink()
		}
		return true
	case l != c.send.held.Load(), !byCloser && c.send.isClosed():
		return true
	}
	for _, h := range c.halves() {
		h.interrupt(stateSuspended)
	}
	r.running = make(chan struct{})
	ctx, stop := context.WithCancel(context.Background())
	r.stop = stop
	c.config.Background.run(func(background context.Context) {
		defer stop()
		defer context.AfterFunc(background, stop)()
		for again := true; again; {
			again = c.redialOnce(ctx)
		}
	})
	return true
}

// redialOnce replaces the refused link and replays the written bytes. It reports
// whether the new link has been refused as well.
func (c *Conn) redialOnce(ctx context.Context) (again bool) {
	r := &c.redial
	next, local, err := c.config.Redial(ctx)
	if err == nil {
		c.local.Store(&local)
		err = c.replay(ctx, c.swapRefused(next))
	}

	c.send.mu.Lock()
	defer c.send.mu.Unlock()
	held := c.send.held.Load()
	if err == nil && c.send.state.Load()&stateShut != 0 {
		err = held.CloseWrite()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count++
	again = next != nil && (errors.Is(err, link.ErrNotAccepted) || held.refused.Pending())
	if again && r.count < maxRedials && ctx.Err() == nil {
		return true
	}
	if err != nil || again {
		r.stopped, r.sent, r.err = true, nil, cmp.Or(err, link.ErrNotAccepted) // calls now get the link's own error
	}
	close(r.running)
	r.running, r.stop = nil, nil
	c.recv.resume()
	c.send.resume()
	return false
}

// swapRefused puts the suspended connection on next, and returns the bytes to
// replay. Reading resumes at once, since the peer may answer before it has read them all.
func (c *Conn) swapRefused(next link.Link) (sent []byte) {
	held := c.hold(next)
	c.recv.interrupt(stateSuspended) // it has resumed if an earlier replay was refused
	c.recv.mu.Lock()
	c.send.mu.Lock()
	old := c.send.held.Load()
	c.redial.mu.Lock()
	sent = c.redial.sent
	c.redial.mu.Unlock()
	c.attach(held)
	c.moves.Add(1)
	c.send.more = false
	c.recv.resume()
	c.send.mu.Unlock()
	c.recv.mu.Unlock()
	c.discard(old)
	return sent
}

// replay sends the copy of the written bytes. The sender is suspended, so nobody
// else uses the sending half of the link.
func (c *Conn) replay(ctx context.Context, rest []byte) error {
	s, l := &c.send, c.send.held.Load()
	defer context.AfterFunc(ctx, s.wakeLink)()
	for len(rest) > 0 {
		s.mu.Lock()
		room, err := l.Reserve(len(rest))
		if room != nil {
			n := l.Fill(room, rest)
			rest, err = rest[n:], l.Commit(n, false)
		}
		s.mu.Unlock()
		if err != nil {
			return err
		}
		if room == nil {
			if l.Wait(link.Send); ctx.Err() != nil {
				return ctx.Err()
			}
		}
	}
	return nil
}
