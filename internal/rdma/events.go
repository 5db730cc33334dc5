package rdma

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// Everything here runs on the watcher, so it neither blocks nor destroys.
// docs/rdma.md has the same actions as a table.

// nextEvent handles one of the device's asynchronous events.
func (d *device) nextEvent() (more bool) {
	event, ok, err := d.handle.NextEvent()
	if err != nil {
		d.lose(deviceFault("the device is gone: " + err.Error()))
	} else if ok {
		d.news.Add(1)
		d.handleEvent(event)
	}
	return ok && err == nil
}

func (d *device) handleEvent(event verbs.AsyncEvent) {
	e := d.engine
	news := report.Event{Kind: report.EventFabric, Device: d.name, Port: event.Port, Detail: event.Type.String()}
	switch event.Type {
	case verbs.DeviceFatal:
		d.lose(deviceFault("the device failed (DEVICE_FATAL)"))
		return
	case verbs.CommEstablished:
		for _, c := range d.owners(event.QP) {
			_ = c.id.Notify() // refused if the RTU came meanwhile
		}
		return
	case verbs.CQError:
		d.cqs.Fail(event.CQ, errors.New("the completion queue failed (CQ_ERR)"))
	case verbs.QPFatal, verbs.QPRequestError, verbs.QPAccessError:
		for _, c := range d.owners(event.QP) {
			c.fail(asyncFault(event.Type))
		}
	case verbs.PortError:
		// Connections ride it out, on retransmission and the peer timeout.
		news.Kind = report.EventPortDown
	case verbs.PortActive:
		news.Kind = report.EventPortUp
		e.forgetFailures()
	case verbs.GIDChange, verbs.LIDChange, verbs.PKeyChange, verbs.SMChange, verbs.ClientReregister:
		e.forgetFailures() // the next dial resolves its route afresh
	}
	e.report(news)
}

// owners returns the connections with a queue pair number. There are two only
// if one is already being torn down.
func (d *device) owners(qp uint32) (conns []*conn) {
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	for c, number := range d.conns {
		if number == qp {
			conns = append(conns, c)
		}
	}
	return conns
}

// nextCMEvent passes one event to the owner of its ID.
func (e *Engine) nextCMEvent(cm verbs.CM) (more bool) {
	event, ok, err := cm.NextEvent()
	if err != nil {
		e.report(report.Event{Kind: report.EventFabric, Detail: "connection manager", Err: err})
	}
	if err != nil || !ok {
		return false
	}
	id := event.ID
	if event.Type == verbs.ConnectRequest {
		id = event.Listener
	}
	e.mu.Lock()
	owner := e.owners[id]
	e.mu.Unlock()
	if owner != nil {
		owner(event)
	} else if event.Type == verbs.ConnectRequest {
		e.turnAway(event.ID, refusedOther)
	}
	return true
}

func (c *conn) handleCMEvent(event verbs.CMEvent) {
	switch event.Type {
	case verbs.AddrResolved, verbs.RouteResolved, verbs.ConnectResponse, verbs.Established:
		select {
		case c.steps <- event:
		default: // a listener's connection waits for a frame instead
		}
	case verbs.AddrError, verbs.RouteError, verbs.ConnectError, verbs.Rejected, verbs.Disconnected:
		c.fail(cmFault(event))
	case verbs.Unreachable:
		// Linux says this of a working connection too, when the peer's neighbour
		// entry changes, as it does in a flap. Keepalives decide that case.
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.speaking {
			c.failLocked(cmFault(event))
		} else {
			c.reportCMEvent(event.Type)
		}
	case verbs.DeviceRemoval:
		c.mu.Lock()
		d := c.device
		c.failLocked(faultRemoved)
		c.mu.Unlock()
		if d != nil {
			d.lose(faultRemoved)
		}
	case verbs.TimewaitExit:
	default:
		c.mu.Lock()
		defer c.mu.Unlock()
		c.reportCMEvent(event.Type)
	}
}

func (c *conn) reportCMEvent(t verbs.CMType) {
	news := c.event(report.EventFabric, nil)
	news.Detail = cmEventName(t)
	c.engine.report(news)
}

func (l *Listener) handleCMEvent(event verbs.CMEvent) {
	switch event.Type {
	case verbs.ConnectRequest:
		l.requested(event)
	case verbs.DeviceRemoval:
		l.unbound(event.ID, unavailable(report.NoDevice, "the listener's device was removed; it listens again once that is back"))
	case verbs.AddrChange:
		l.unbound(event.ID, unavailable(report.NoRoute, "the listener's address moved to another device; it is following"))
	default:
		l.engine.report(report.Event{Kind: report.EventFabric, Addr: l.Addr().String(), Detail: cmEventName(event.Type)})
	}
}

func cmEventName(t verbs.CMType) string {
	switch t {
	case verbs.AddrChange:
		return "ADDR_CHANGE"
	case verbs.Unreachable:
		return "UNREACHABLE"
	}
	return fmt.Sprintf("connection manager event %d", t)
}
