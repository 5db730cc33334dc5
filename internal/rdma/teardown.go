package rdma

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// flushWait bounds the wait for flushes, which a dying device may never give.
	flushWait = time.Second
	// causeWait is how long the event that explains a stopped queue pair may lag.
	causeWait = 50 * time.Millisecond
)

// Reset implements link.Link. The caller does not hold the lock.
func (ep *Endpoint) Reset() {
	ep.fail(faultClosed)
	<-ep.done
}

// Violation ends the connection with EPROTO, as an error of Session.Received does.
func (ep *Endpoint) Violation(err error) {
	ep.failLocked(protocolFault(err))
	ep.conclude()
	ep.drained.Notify()
}

// NotAccepted fails a dialer's endpoint whose listener has said that its program
// will never accept it.
func (ep *Endpoint) NotAccepted() { ep.failLocked(faultNotAccepted) }

func (ep *Endpoint) fail(f *fault) {
	ep.Lock()
	defer ep.Unlock()
	ep.failLocked(f)
}

// failLocked stops the connection, and leaves all else to a goroutine. The
// first fault stands, unless it is vague and a later one says what happened.
func (ep *Endpoint) failLocked(f *fault) {
	switch {
	case ep.fault == nil:
		ep.fault = f
		close(ep.stopping)
		if ep.resumable != nil {
			ep.resumable.Stopping()
		}
		go ep.teardown()
	case ep.err != nil || f.final || f.event != nil && ep.disconnected:
	case f.specificity > ep.fault.specificity:
		ep.fault = f
	}
}

// conclude lets calls see the fault. The caller holds the lock.
func (ep *Endpoint) conclude() {
	if ep.err == nil {
		ep.err = ep.describe(ep.fault)
	}
	ep.Notify(link.Recv)
	ep.Notify(link.Send)
}

// teardown gives back all that the device holds, without waiting for the user.
// Only the mappings stay, with any unread data, until Free.
func (ep *Endpoint) teardown() {
	e := ep.engine
	defer e.tasks.Done()
	defer close(ep.done)
	defer e.use(-1)
	ep.tasks.Wait()

	if ep.connected {
		ep.awaitCause()
		e.throttled(func() {
			// Either call may fail on a device that is gone, and nothing depends on it.
			_ = ep.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError})
			_ = ep.id.Disconnect()
		})
		ep.drain()
	}
	fenced := ep.fence()
	switch {
	case fenced:
		e.throttled(ep.unpin)
	case ep.unanswered:
		e.closeID(ep.id) // ends the request, which holds the queue pair
		ep.destroy()
	default:
		e.throttled(ep.destroy)
	}
	if !fenced {
		e.closeID(ep.id) // may wait behind an unanswered one, and the driver bounds its threads
	}
	owned, orderly := ep.finish()
	if fenced {
		e.lateDestroy <- struct{}{}
		ep.destroy()
		<-e.lateDestroy
		e.closeID(ep.id)
	}

	if ep.device != nil {
		ep.device.leave(ep)
	}
	if !owned {
		if !ep.successor {
			ep.Free()
		}
		if ep.listener != nil {
			ep.listener.abandon(ep, orderly)
		}
	} else if !orderly {
		e.emit(ep.event(report.EventConnFailed, ep.err))
	}
}

// fence resets the queue pair of a connection that is about to move, after which it
// touches no memory. The move then need not wait for its destruction. On Soft-RoCE that
// takes until the kernel has dropped its last packet, which is 3 s behind a pulled cable.
func (ep *Endpoint) fence() (fenced bool) {
	ep.Lock()
	moving := ep.connected && ep.resumable != nil && ep.fault.outage && ep.fault.event == nil
	ep.Unlock()
	if moving {
		ep.engine.throttled(func() { fenced = ep.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateReset}) == nil })
	}
	return fenced
}

// finish tells the session that the queue pair can do nothing more.
func (ep *Endpoint) finish() (owned, orderly bool) {
	ep.Lock()
	defer ep.Unlock()
	ep.conclude()
	ep.StopPolled()
	ep.finished = true
	for _, m := range ep.dropped {
		ep.DropWindow(m, false)
	}
	if ep.principal != nil {
		defer ep.principal.tasks.Done()
	}
	return ep.owned, ep.session.Finished() || ep.fault == faultClosed
}

// awaitCause gives a vague fault time to be explained, before this side's own
// disconnection brings events that would pass for the peer's.
func (ep *Endpoint) awaitCause() {
	ep.Lock()
	if ep.fault.specificity < cause && ep.fault.event == nil {
		ep.Unlock()
		time.Sleep(causeWait)
		ep.Lock()
	}
	if ep.disconnected = true; ep.fault.event != nil {
		ep.Heard() // a peer that disconnects is not silent
	}
	ep.Unlock()
}

// drain waits until the messages that the device has acknowledged are dispatched:
// the news of a disconnection travels apart from them, and may be faster.
func (ep *Endpoint) drain() {
	ep.Lock()
	skip := ep.fault.final || ep.posted == 0
	replayed := ep.resumable != nil && ep.fault.outage && ep.fault.event == nil
	ep.Unlock()
	if replayed { // a resume brings what is missed, and a lost device flushes nothing
		ep.slot.Poll()
		return
	}
	if skip {
		return
	}
	limit, cancel := context.WithTimeout(context.Background(), flushWait)
	defer cancel()
	ep.slot.Park()
	defer ep.slot.Unpark()
	if ep.drained.Wait(limit) != nil {
		ep.slot.Poll()
	}
}

// destroy frees the connection's objects, each before those that it uses.
func (ep *Endpoint) destroy() {
	if ep.qp != nil {
		_ = ep.qp.Close() // it is beyond use either way
	}
	if ep.slot != nil {
		if ep.needs.Auxiliary {
			ep.slot.Unpark()
		}
		ep.slot.Release()
	}
	ep.unpin()
	for _, charge := range ep.charges {
		charge.Release()
	}
}

// unpin gives back the endpoint's pinned memory. It may be called again.
func (ep *Endpoint) unpin() {
	ep.Lock()
	mappings := slices.DeleteFunc(slices.Collect(maps.Keys(ep.mappings)), func(m *Memory) bool { return ep.mappings[m] != ep })
	ep.Unlock()
	for _, m := range mappings {
		m.unpin()
	}
	ep.leavePool()
}
