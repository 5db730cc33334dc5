package native

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/report"
)

const (
	// One attempt on one rail waits this long for an answer, doubling each round.
	firstAttempt = 250 * time.Millisecond
	lastAttempt  = time.Second
	roundPause   = 100 * time.Millisecond

	// secondChance is how long a silent endpoint is kept after its rail has
	// answered. It covers two retransmissions at the default ACK timeout.
	secondChance = 1200 * time.Millisecond
	holdWait     = 1500 * time.Millisecond // for operations to end before a return

	// A peer whose device answers is dead if, for this long, nothing listens at
	// its port for resuming, or for a listener no resume comes. A device that has
	// been away needs the longer time, in which its owner listens or dials again.
	goneAfter       = 500 * time.Millisecond
	noResumeAfter   = 1500 * time.Millisecond
	goneAfterOutage = 5 * time.Second
)

// A wish is why the dialer looks for another endpoint while its own has no fault.
type wish uint8

const (
	wishNone     wish = iota
	wishReturn        // a better rail may be well again
	wishSuspect       // the peer is silent
	wishPortDown      // the local port has no link
)

var errPeerGone = fmt.Errorf("the peer ended without closing; it exited, or its end failed and its log says why: %w", syscall.ECONNRESET)

// Probe implements rdma.Resumable.
func (c *conn) Probe() {
	c.probe()
	c.transmit()
}

// Suspect implements rdma.Resumable.
func (c *conn) Suspect(portDown bool) {
	if portDown {
		c.request(wishPortDown)
	} else {
		c.request(wishSuspect)
	}
}

// request has the dialer look for another endpoint.
func (c *conn) request(w wish) {
	if r := &c.resume; c.dialer && c.Endpoint.Ready() && c.committed && w > r.wish && !c.tx.closeAcknowledged {
		r.wish = w
		c.TakeHeard()
		c.startRecovery()
	}
}

// startRecovery starts the goroutine that finds or awaits a successor, unless it runs.
func (c *conn) startRecovery() {
	r := &c.resume
	if r.changed.Notify(); r.stop != nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	r.stop, r.stopped = stop, stopped
	go func() {
		defer close(stopped)
		defer stop()
		c.Lock()
		defer c.Unlock()
		if c.dialer {
			c.redial(ctx)
		} else {
			c.awaitDialer(ctx)
		}
		r.stop = nil
	}()
}

// pause waits without the lock until done reports true, for at most d.
func (c *conn) pause(ctx context.Context, d time.Duration, done func() bool) bool {
	for end := time.Now().Add(d); !done(); {
		left := time.Until(end)
		if left <= 0 || ctx.Err() != nil {
			return false
		}
		step, cancel := context.WithTimeout(ctx, min(left, 20*time.Millisecond))
		_ = c.await(step, c.resume.changed)
		cancel()
	}
	return true
}

// unlocked runs work without the lock.
func (c *conn) unlocked(work func()) {
	c.Unlock()
	defer c.Lock()
	work()
}

// searching reports whether the connection still needs a successor. It gives up
// when no link has worked for the peer timeout.
func (c *conn) searching() bool {
	r := &c.resume
	if r.detached && !time.Now().Before(r.deadline) {
		c.giveUp(r.cause)
	}
	if r.wish > wishReturn && c.TakeHeard() && c.Endpoint.Ready() && (r.wish == wishSuspect || c.PortActive()) {
		r.wish = wishNone
	}
	return r.err == nil && (r.detached || r.wish != wishNone)
}

// redial is the dialer's recovery. It tries the rails in order, round after round.
func (c *conn) redial(ctx context.Context) {
	r := &c.resume
	var seen evidence
	for attempt := firstAttempt; c.searching(); attempt = min(2*attempt, lastAttempt) {
		if !r.detached && r.wish == wishReturn {
			c.tryReturn(ctx)
			continue
		}
		c.Probe()
		moves := r.moves
		for i, rail := range r.rails {
			portDown := i == r.rail && !r.detached && !c.PortActive()
			if portDown || rail.tcp && r.noTCP || len(r.rails) > 1 && r.resumer.failedLately(rail) {
				continue
			}
			s, err := c.dialRail(ctx, i, attempt)
			if err == nil {
				c.adopt(ctx, s)
				break
			}
			if rail.Remote == r.origin.Remote && seen.provesDeath(rail, err) {
				c.peerGone()
			}
			if !c.searching() {
				break
			}
		}
		if c.pause(ctx, roundPause/2+rand.N(roundPause), func() bool { return !c.searching() }) || r.moves != moves {
			seen, attempt = evidence{}, firstAttempt/2
		}
	}
}

// peerGone ends a connection whose peer is known to have forgotten it.
func (c *conn) peerGone() {
	if c.resume.detached {
		c.giveUp(c.Describe(errPeerGone))
	} else {
		c.PeerReset()
	}
}

// adopt moves the connection to s, unless its own endpoint turns out to work.
func (c *conn) adopt(ctx context.Context, s *successor) {
	r := &c.resume
	if s.rail == r.rail && r.wish != wishNone {
		c.pause(ctx, secondChance, func() bool { return !c.searching() || !c.Endpoint.Ready() })
	}
	if !c.searching() || !s.ep.Ready() {
		s.ep.Abandon()
		return
	}
	c.replaceWith(s)
	c.pause(ctx, r.resumer.timeout, func() bool { return r.next != s })
}

// tryReturn moves the connection to a better rail that has been well for long enough.
func (c *conn) tryReturn(ctx context.Context) {
	r := &c.resume
	ranking := r.ranking()
	for _, i := range ranking[:slices.Index(ranking, r.rail)] {
		rail, holdDown := r.rails[i], r.failback.holdDown()
		well := c.operations.MayReturn // the rail was left for no fault
		if !well {
			c.unlocked(func() { well = r.resumer.wellFor(ctx, rail) >= holdDown })
		}
		if !well || r.wish != wishReturn {
			continue
		}
		if s, err := c.dialRail(ctx, i, lastAttempt); err == nil {
			c.hold()
			c.transmit()
			if c.pause(ctx, holdWait, func() bool { return c.moving.peerIdle && c.idle() || !c.Ready() }) {
				c.adopt(ctx, s)
			} else {
				s.ep.Abandon() // moving now would leave writes in doubt
			}
			break
		}
	}
	if r.wish == wishReturn {
		r.wish = wishNone
	}
}

// dialRail dials a successor, without the lock.
func (c *conn) dialRail(ctx context.Context, i int, wait time.Duration) (s *successor, err error) {
	c.unlocked(func() { s, err = c.resume.resumer.dial(ctx, c, i, wait) })
	return s, err
}

// evidence collects the dialer's failures at the address that it first dialed.
type evidence struct {
	refusedSince time.Time // nothing listens there over RDMA, in every attempt since
	wasAway      bool      // the device there has failed to answer
}

// provesDeath reports whether the peer no longer has the connection.
func (e *evidence) provesDeath(on rail, err error) bool {
	switch {
	case errors.Is(err, errUnknownConnection), errors.Is(err, tunnel.ErrRefused):
		return true
	case on.tcp: // a firewall may refuse too, so this only confirms what RDMA says
		return errors.Is(err, syscall.ECONNREFUSED) && !e.refusedSince.IsZero() && !e.wasAway
	case report.ReasonOf(err) != report.NoListener:
		e.refusedSince, e.wasAway = time.Time{}, true
		return false
	case e.refusedSince.IsZero():
		e.refusedSince = time.Now()
	}
	return time.Since(e.refusedSince) >= goneAfterOutage || !e.wasAway && time.Since(e.refusedSince) >= goneAfter
}

// awaitDialer is the listener's recovery. Only the dialer dials, so it waits. After
// a disconnection it asks whether the dialer's device is still there: a dialer
// that lives and has a device resumes at once.
func (c *conn) awaitDialer(ctx context.Context) {
	r := &c.resume
	over := func() bool { return !c.searching() }
	var answeredSince time.Time
	for grace, epoch := noResumeAfter, r.epoch; !over(); c.pause(ctx, firstAttempt, over) {
		answers := r.hungUp
		if !answers {
			answeredSince = time.Time{}
			continue
		}
		if route := c.Route(); !c.onTCP() {
			on := rail{Route: Route{Engine: c.Engine(), Local: route.Local.Addr(), Remote: route.Remote.Addr()}}
			c.unlocked(func() { answers = r.resumer.answers(ctx, on, firstAttempt) })
		}
		switch {
		case !answers:
			answeredSince, grace = time.Time{}, goneAfterOutage
		case answeredSince.IsZero() || epoch != r.epoch:
			answeredSince, epoch = time.Now(), r.epoch
		case min(time.Since(answeredSince), r.resumer.sinceRequestFrom(r.origin.Remote)) >= grace && r.hungUp:
			c.giveUp(c.Describe(errPeerGone))
		}
	}
}

// failback is the hold-down of a return to a better rail. It doubles each time
// that the connection has to leave a rail soon after returning to it.
type failback struct {
	relapses int
	returned time.Time
	seconds  int
}

const (
	returnCheck   = 5 // seconds between two looks at the better rails
	firstHoldDown = 10 * time.Second
	maxRelapses   = 2
	relapseWithin = 5 * time.Minute
)

func (f *failback) holdDown() time.Duration { return firstHoldDown << f.relapses }

func (f *failback) moved(from, to int) {
	switch {
	case to < from:
		f.returned = time.Now()
	case to > from && !f.returned.IsZero() && time.Since(f.returned) < relapseWithin:
		f.relapses = min(f.relapses+1, maxRelapses)
	case to > from:
		f.relapses = 0
	}
}

// tickResume runs once a second.
func (c *conn) tickResume() {
	r := &c.resume
	c.moving.holdLeft = max(c.moving.holdLeft-1, 0)
	c.operations.Forget()
	c.tickReturn()
	c.striping.rest = max(c.striping.rest-1, 0)
	c.openStripes()
	if r.failback.seconds++; r.failback.seconds%returnCheck == 0 && c.Ready() && r.rank(r.rail) > 0 {
		c.request(wishReturn)
	}
}
