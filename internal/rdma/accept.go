package rdma

import (
	"maps"
	"slices"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// requested takes a request from the watcher, and leaves set-up to a goroutine.
func (l *Listener) requested(event verbs.CMEvent) {
	e := l.engine
	peer, err := parseGreeting(event.Params.Private)
	if err != nil {
		l.refuse(event.ID, refusedGreeting, &report.Unavailable{Reason: report.Incompatible, Err: err})
		return
	}
	l.mu.Lock()
	full := len(l.pending)+len(l.ready) >= e.backlog
	if full || l.closed || !e.begin() {
		l.mu.Unlock()
		if full {
			l.refuse(event.ID, refusedBacklog,
				unavailable(report.Refused, "%d connections wait for Accept, which is the most; call it sooner", e.backlog))
		} else {
			e.turnAway(event.ID, refusedOther)
		}
		return
	}
	c := e.newConn(l.tenant)
	c.listener, c.id, c.retries = l, event.ID, event.Params.RetryCount
	if l.pending == nil {
		l.pending = map[*conn]struct{}{}
	}
	l.pending[c] = struct{}{}
	l.mu.Unlock()

	e.own(c.id, c.handleCMEvent)
	go e.control(func() {
		defer c.chores.Done()
		if err := c.accept(event.Params, peer); err != nil {
			why := classify(err)
			c.fail(setupFault(why))
			_ = c.id.Reject(refusalFor(why.Reason).encode()) // fails if the dialer has given up
		}
	})
}

func (c *conn) accept(theirs verbs.ConnParams, peer greeting) error {
	if err := c.locate(); err != nil {
		return err
	}
	select {
	case <-c.stopping:
		return errStopped
	default:
	}
	if err := c.id.SetAckTimeout(ackTimeoutCode(c.engine.config.AckTimeout)); err != nil {
		return err
	}
	own, err := c.build()
	if err != nil {
		return err
	}
	own.identity = peer.identity
	terms := c.terms(own)
	if err := c.agree(&terms, theirs, peer); err != nil {
		return err
	}
	if err := c.activate(terms, own.mtu); err != nil {
		return err
	}
	if err := c.id.Accept(terms); err != nil {
		return err
	}
	// A dialer that never commits now falls to the peer timeout.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.connected = true
	return nil
}

func refusalFor(reason report.Reason) refusal {
	switch reason {
	case report.Incompatible:
		return refusedGreeting
	case report.Quota:
		return refusedQuota
	case report.Memlock:
		return refusedMemlock
	case report.Resources:
		return refusedResources
	}
	return refusedOther
}

func (l *Listener) refuse(id verbs.ID, why refusal, err error) {
	event := report.Event{Kind: report.EventRefused, Err: err}
	if route, err := id.Route(); err == nil {
		event.Device, event.Port, event.Addr = route.Device, route.Port, unmap(route.Remote).String()
	}
	l.engine.report(event)
	l.engine.turnAway(id, why)
}

// turnAway rejects a request that has no connection. Only in a flood, or while
// the engine closes, does the watcher do that itself: an ID without a queue
// pair or unacknowledged events closes without waiting.
func (e *Engine) turnAway(id verbs.ID, why refusal) {
	reject := func() {
		_ = id.Reject(why.encode()) // closing rejects too, only without the cause
		e.closeID(id)
		e.rejecting.Add(-1)
	}
	if e.rejecting.Add(1) > backlog || !e.begin() {
		reject()
		return
	}
	go func() {
		defer e.tasks.Done()
		reject()
	}()
}

// surface queues a connection whose dialer has committed, and reports whether
// the listener took it.
func (l *Listener) surface(c *conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false
	}
	delete(l.pending, c)
	l.ready = append(l.ready, link.Accepted{Link: c, Addrs: c.addrs()})
	if !l.feeding {
		l.feeding = true
		l.feeder.Go(l.feed)
	}
	return true
}

// feed hands over what is ready. A buffered channel would do, but would cost
// every listener on a host without RDMA its whole backlog in memory.
func (l *Listener) feed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.ready) > 0 && !l.closed {
		next := l.ready[0]
		l.mu.Unlock()
		select {
		case l.accepted <- next:
			l.mu.Lock()
			l.ready[0] = link.Accepted{}
			l.ready = l.ready[1:]
		case <-l.closing:
			l.mu.Lock()
		}
	}
	l.feeding = false
}

// abandon forgets a connection that ended before it was surfaced.
func (l *Listener) abandon(c *conn, orderly bool) {
	l.mu.Lock()
	delete(l.pending, c)
	l.mu.Unlock()
	if !orderly {
		l.engine.report(c.event(report.EventRefused, classify(c.err)))
	}
}

// resetUntaken ends the connections of a closed listener that nobody has taken.
func (l *Listener) resetUntaken() {
	l.mu.Lock()
	conns := slices.Collect(maps.Keys(l.pending))
	for _, accepted := range l.ready {
		conns = append(conns, accepted.Link.(*conn))
	}
	l.ready = nil
	l.mu.Unlock()
	for _, c := range conns {
		c.fail(faultClosed)
	}
	for _, c := range conns {
		<-c.done
		c.Free()
	}
}
