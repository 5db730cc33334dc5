package rdma

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// requested takes a request from the watcher, and leaves set-up to a goroutine.
func (l *Listener) requested(event verbs.CMEvent) {
	e := l.engine
	if isProbe(event.Params.Private) {
		e.reject(event.ID, nil)
		return
	}
	protocol, err := l.protocolFor(event.Params.Private)
	if err != nil {
		l.refuse(event.ID, protocol, &report.Unavailable{Reason: report.Incompatible, Err: err})
		return
	}
	l.mu.Lock()
	full := len(l.pending)+len(l.ready) >= e.backlog
	if full || l.closed || !e.begin() {
		l.mu.Unlock()
		if full {
			l.refuse(event.ID, protocol,
				unavailable(report.Refused, "%d connections wait for Accept, which is the most; call it sooner", e.backlog))
		} else {
			e.reject(event.ID, protocol.Refusal(report.Failed))
		}
		return
	}
	ep := e.newEndpoint(protocol, l.Tenant, l)
	ep.id, ep.retries = event.ID, event.Params.RetryCount
	if l.pending == nil {
		l.pending = map[*Endpoint]struct{}{}
	}
	l.pending[ep] = struct{}{}
	l.mu.Unlock()

	e.own(ep.id, ep.handleCMEvent)
	go e.throttled(func() {
		defer ep.tasks.Done()
		if err := ep.accept(event.Params); err != nil {
			why := classify(err)
			ep.fail(setupFault(why))
			_ = ep.id.Reject(protocol.Refusal(why.Reason)) // fails if the dialer has given up
		}
	})
}

var errUnserved = errors.New("the peer speaks no protocol that this listener serves; see ListenConfig.Protocols")

// protocolFor picks the protocol that a request's private data belongs to. If
// there is none, the first one words the refusal.
func (l *Listener) protocolFor(private []byte) (Protocol, error) {
	if l.Resume != nil {
		return l.Resume(private)
	}
	for _, protocol := range l.protocols {
		if err := protocol.CheckRequest(private); !errors.Is(err, ErrOtherProtocol) {
			return protocol, err
		}
	}
	return l.protocols[0], errUnserved
}

func (ep *Endpoint) accept(theirs verbs.ConnParams) error {
	if err := ep.locate(); err != nil {
		return err
	}
	select {
	case <-ep.stopping:
		return errStopped
	default:
	}
	if err := ep.setAckTimeout(ep.engine.transportOf(ep.route.Device)); err != nil {
		return err
	}
	if err := ep.build(theirs.ECE); err != nil {
		return err
	}
	own := ep.params()
	mtu, err := ep.agree(&own, theirs)
	if err != nil {
		return err
	}
	if err := ep.activate(own, mtu); err != nil {
		return err
	}
	own.Private = ep.greeting()
	if err := ep.id.Accept(own); err != nil {
		return err
	}
	// A dialer that never commits is now dropped after the peer timeout.
	ep.Lock()
	defer ep.Unlock()
	ep.connected = true
	return nil
}

func (l *Listener) refuse(id verbs.ID, protocol Protocol, err *report.Unavailable) {
	event := report.Event{Kind: report.EventRefused, Err: err}
	if route, err := id.Route(); err == nil {
		event.Device, event.Port, event.Addr = route.Device, route.Port, unmap(route.Remote).String()
	}
	l.engine.emit(event)
	l.engine.reject(id, protocol.Refusal(err.Reason))
}

// reject turns away a request that has no endpoint. Only in a flood, or while
// the engine closes, does the watcher do that itself: an ID without a queue
// pair or unacknowledged events closes without waiting.
func (e *Engine) reject(id verbs.ID, private []byte) {
	reject := func() {
		_ = id.Reject(private) // closing rejects too, only without the cause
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

// handOver queues a listener's endpoint for Accept, now that its dialer has
// committed. The caller holds the endpoint's lock.
func (ep *Endpoint) handOver() {
	l := ep.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	ep.established, ep.owned = true, !l.closed
	if l.closed {
		return // resetUntaken ends it, once its session has told the dialer
	}
	delete(l.pending, ep)
	if ep.successor {
		return
	}
	l.ready = append(l.ready, ep)
	if !l.feeding {
		l.feeding = true
		l.feeder.Go(l.feed)
	}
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
		case l.accepted <- link.Accepted{Link: next.session, Addrs: next.addrs()}:
			l.mu.Lock()
			l.ready[0] = nil
			l.ready = l.ready[1:]
		case <-l.closing:
			l.mu.Lock()
		}
	}
	l.feeding = false
}

// abandon forgets a connection that ended before it was queued for Accept.
func (l *Listener) abandon(ep *Endpoint, orderly bool) {
	l.mu.Lock()
	delete(l.pending, ep)
	l.mu.Unlock()
	if !orderly {
		l.engine.emit(ep.event(report.EventRefused, classify(ep.err)))
	}
}

// resetUntaken ends the connections of a closed listener that nobody has taken.
func (l *Listener) resetUntaken() {
	l.mu.Lock()
	endpoints := slices.AppendSeq(l.ready, maps.Keys(l.pending))
	l.ready = nil
	l.mu.Unlock()
	var resets sync.WaitGroup
	for _, ep := range endpoints {
		resets.Go(func() { link.Discard(ep.session) })
	}
	resets.Wait()
}
