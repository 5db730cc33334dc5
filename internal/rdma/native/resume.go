package native

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/wait"
)

// resumption is what lets a connection outlive its endpoint. When that fails, the
// connection is suspended. The dialer dials a successor, each end destroys its old
// queue pair, and each then tells the other what it has received, in a Resume frame.
type resumption struct {
	resumer   *Resumer // nil unless both ends have agreed to resume
	ticket    ticket
	epoch     uint32 // of the latest request
	rails     []rail // the dialer's, best first
	rail      int    // the one in use
	preferred int    // the one that spread chose
	origin    rail   // the first endpoint's
	noTCP     bool
	release   func() // the listener's ports
	device    atomic.Pointer[string]
	moves     int

	detached   bool // the endpoint has finished, and none has taken its place
	awaiting   bool // the endpoint is new, and the peer's Resume frame has not come
	next       *successor
	candidates map[*successor]struct{} // successors that have neither taken over nor finished
	err        error                   // the connection has ended

	cause    error         // of the outage; nil while the connection works
	silent   time.Duration // how long the peer had been silent before it
	hungUp   bool          // the last news of the peer is a disconnection, so it may have died
	since    time.Time     // of the outage, or of the last resume
	deadline time.Time
	mark     uint64 // how far both streams were at the last outage

	wish     wish
	failback failback
	changed  wait.Signal
	stop     context.CancelFunc // of the goroutine in recover.go, while that runs
	stopped  chan struct{}
}

// Ready reports whether frames may be sent.
func (c *conn) Ready() bool { return c.Endpoint.Ready() && !c.resume.awaiting }

// Err returns why the connection has ended, once all that arrived has been seen.
func (c *conn) Err() error {
	if c.resume.resumer != nil {
		return c.resume.err
	}
	return c.Endpoint.Err()
}

// vouches reports whether the payload of a Resume frame is the peer's, for this epoch.
func (r *resumption) vouches(payload []byte, epoch uint32) bool {
	return r.ticket.signed(macFrame, payload) && parsePositions(payload).epoch == epoch
}

// beginResuming makes the connection resumable, in the first endpoint's set-up.
func (c *conn) beginResuming(resumer *Resumer) {
	r, route := &c.resume, c.Route()
	r.resumer, r.changed, r.candidates = resumer, wait.NewSignal(), map[*successor]struct{}{}
	r.origin = rail{Route: Route{Engine: c.Engine(), Local: route.Local.Addr(), Remote: route.Remote.Addr()}, port: r.ticket.port}
	if c.dialer {
		r.rails, r.rail = resumer.railsFor(r.origin, &r.ticket)
		if c.railsAgreed {
			r.preferred = resumer.spread(r.rails)
		}
	}
	c.Carry(c, len(r.rails) > 1)
}

// Stopping implements rdma.Resumable.
func (c *conn) Stopping() {
	c.salvage()
	c.endStripes()
}

// suspend handles the end of the present endpoint, and reports whether the
// connection goes on.
func (c *conn) suspend() bool {
	r := &c.resume
	r.detached, r.awaiting = true, false
	outage, ok := c.Outage()
	closed := c.tx.closeAcknowledged || c.acceptance.answer == frameDeclined || c.rx.closed && outage.Disconnected && len(r.candidates) == 0
	if !ok || closed || !c.committed || r.err != nil {
		return false
	}
	c.detach()
	// A path on which every resume is followed by the same failure does not work.
	now, mark := time.Now(), c.tx.delivered+c.rx.received
	stuck := mark == r.mark && c.tx.delivered < c.tx.posted && now.Sub(r.since) < r.resumer.timeout/2
	if r.cause == nil {
		if r.cause, r.since = c.Endpoint.Err(), now; !stuck {
			r.deadline = now.Add(r.resumer.timeout - outage.Silent)
		}
		if r.next == nil {
			r.resumer.emit(c.Event(report.EventConnSuspended, r.cause))
		}
	}
	r.silent, r.mark, r.hungUp = outage.Silent, mark, hungUp(c.Endpoint)
	if r.next != nil && now.Before(r.deadline) {
		c.attach(r.next)
	} else {
		c.startRecovery()
	}
	return true
}

// hungUp reports whether the peer ended a finished endpoint, or its tunnel.
func hungUp(ep *rdma.Endpoint) bool {
	outage, _ := ep.Outage()
	return outage.Disconnected || outage.DeviceLost && ep.Device().Name == tunnel.Device
}

// replaceWith has s take the connection over, once the present endpoint is destroyed.
func (c *conn) replaceWith(s *successor) {
	r := &c.resume
	if r.next != nil {
		r.next.ep.Abandon()
	}
	switch r.next = s; {
	case r.err != nil:
		s.ep.Abandon()
	case r.detached:
		c.attach(s)
	default:
		c.Abandon()
	}
}

// attach makes s the connection's endpoint, and sends this end's Resume frame.
func (c *conn) attach(s *successor) {
	r := &c.resume
	delete(r.candidates, s)
	r.next, r.detached, r.awaiting, r.wish = nil, false, true, wishNone
	c.Endpoint, c.frames, c.epoch = s.ep, s.frames, s.epoch
	c.startQueues(s.peer.receives, s.peer.beacon)
	c.operations.PeerMoved, c.operations.NoAtomics = s.peer.place&placeHome == 0, s.peer.place&placeAdapter == 0
	c.operations.MayReturn = s.chosen && c.railsAgreed
	if c.dialer {
		r.failback.moved(r.rank(r.rail), r.rank(s.rail))
		r.rail = s.rail
	}
	r.device.Store(&s.ep.Device().Name)
	r.changed.Notify()
	c.Carry(c, len(r.rails) > 1 && !r.rails[r.rail].tcp)
	if !c.Endpoint.Ready() {
		return // it has failed already, and Finished follows
	}
	c.queueFrame(header{kind: frameResume}, c.positions().encode(&r.ticket))
	c.PostSends()
	if s.first != nil {
		if err := c.Received(s.first, nil); err != nil {
			c.Violation(err)
		}
		c.Progress()
	}
}

// resumed handles the peer's Resume frame. The peer has destroyed its old queue pair too.
func (c *conn) resumed(h header, payload []byte) error {
	r := &c.resume
	if !r.awaiting || h.kind != frameResume || !r.vouches(payload, c.epoch) {
		return errors.New("it sent a Resume frame out of turn, or none when one was due")
	}
	if err := c.rewind(h.consumed, parsePositions(payload)); err != nil {
		return err
	}
	c.operations.Doubt(link.ErrOutcomeUnknown)
	event := c.Event(report.EventConnMoved, r.cause)
	event.Addr = r.origin.Remote.String()
	event.Detail = "after " + time.Since(r.since).Round(time.Millisecond).String()
	r.resumer.emit(event)
	r.awaiting, r.cause, r.since = false, nil, time.Now()
	r.moves++
	c.Notify(link.Send)
	return nil
}

// onTCP reports whether the connection's endpoint is in a tunnel.
func (c *conn) onTCP() bool { return c.Device().Name == tunnel.Device }

// giveUp ends a suspended connection.
func (c *conn) giveUp(err error) {
	if r := &c.resume; r.err == nil && r.detached {
		c.end(err)
	}
}

// end ends a resumable connection that has no endpoint.
func (c *conn) end(err error) {
	r := &c.resume
	if r.err == nil {
		r.err = err
	}
	for s := range r.candidates {
		s.ep.Abandon()
	}
	if r.stop != nil {
		r.stop()
	}
	r.resumer.forget(c)
	c.Notify(link.Recv)
	c.Notify(link.Send)
	if orderly := c.finish(); !orderly && c.committed && !errors.Is(r.err, net.ErrClosed) {
		event := c.Event(report.EventConnFailed, r.err)
		event.Addr = r.origin.Remote.String()
		r.resumer.emit(event)
	}
}

// resetResumable is Reset. It tells the peer, which could not otherwise know that
// no resume will come, and waits for every endpoint of the connection.
func (c *conn) resetResumable() {
	c.Lock()
	r, ep := &c.resume, c.Endpoint
	if r.err == nil {
		if r.err = ep.Describe(net.ErrClosed); r.detached {
			c.end(nil)
		} else if c.Ready() && !c.tx.closeAcknowledged && c.maySendOther() {
			c.queueFrame(header{kind: frameReset})
			c.PostSends()
		}
	}
	stopped := r.stopped
	c.Unlock()
	ep.Reset()
	if stopped != nil {
		<-stopped
	}
	c.Lock()
	defer c.Unlock()
	for len(r.candidates) > 0 {
		_ = c.await(context.Background(), r.changed) // end has abandoned them
	}
}
