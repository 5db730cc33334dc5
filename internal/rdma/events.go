package rdma

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// Everything here runs on the watcher, so it neither blocks nor destroys.
// docs/internals/rdma.md has the same actions as a table.

// nextEvent handles one of the device's asynchronous events.
func (d *Device) nextEvent() (more bool) {
	event, ok, err := d.handle.NextEvent()
	if err != nil {
		d.lose(deviceFault("the device is gone: " + err.Error()))
	} else if ok {
		d.events.Add(1)
		d.handleEvent(event)
	}
	return ok && err == nil
}

func (d *Device) handleEvent(event verbs.AsyncEvent) {
	e := d.engine
	notice := report.Event{Kind: report.EventFabric, Device: d.Name, Port: event.Port, Detail: event.Type.String()}
	switch event.Type {
	case verbs.DeviceFatal:
		d.lose(deviceFault("the device failed (DEVICE_FATAL)"))
		return
	case verbs.CommEstablished:
		for _, ep := range d.owners(event.QP) {
			_ = ep.id.Notify() // refused if the RTU came meanwhile
		}
		return
	case verbs.CQError:
		d.cqs.Fail(event.CQ, errors.New("the completion queue failed (CQ_ERR)"))
	case verbs.QPFatal, verbs.QPRequestError, verbs.QPAccessError:
		for _, ep := range d.owners(event.QP) {
			ep.fail(asyncFault(event.Type))
		}
	case verbs.PortError:
		// Connections move if they can, and otherwise ride it out.
		d.portsDown[event.Port].Store(true)
		d.suspectPort(event.Port)
		notice.Kind = report.EventPortDown
	case verbs.PortActive:
		d.portsDown[event.Port].Store(false)
		notice.Kind = report.EventPortUp
		e.forgetFailures()
	case verbs.GIDChange, verbs.LIDChange, verbs.PKeyChange, verbs.SMChange, verbs.ClientReregister:
		e.forgetFailures() // the next dial resolves its route afresh
	}
	e.emit(notice)
}

// owners returns the connections with a queue pair number. There are two only
// if one is already being torn down.
func (d *Device) owners(qp uint32) (found []*Endpoint) {
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	for ep, number := range d.endpoints {
		if number == qp {
			found = append(found, ep)
		}
	}
	return found
}

// nextCMEvent passes one event to the owner of its ID.
func (e *Engine) nextCMEvent(cm verbs.CM) (more bool) {
	event, ok, err := cm.NextEvent()
	if err != nil {
		e.emit(report.Event{Kind: report.EventFabric, Detail: "connection manager", Err: err})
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
		e.reject(event.ID, nil)
	}
	return true
}

func (ep *Endpoint) handleCMEvent(event verbs.CMEvent) {
	switch event.Type {
	case verbs.AddrResolved, verbs.RouteResolved, verbs.ConnectResponse, verbs.Established:
		select {
		case ep.steps <- event:
		default: // only a dialer follows the steps
		}
		ep.Lock()
		defer ep.Unlock()
		if ep.listener != nil && !ep.needs.DialerSendsFirst && !ep.established && ep.fault == nil {
			ep.handOver()
			ep.session.Progress()
		}
	case verbs.AddrError, verbs.RouteError, verbs.ConnectError, verbs.Rejected, verbs.Disconnected:
		ep.fail(cmFault(event))
	case verbs.Unreachable:
		// Linux says this of a working connection too, when the peer's neighbour
		// entry changes, as it does in a flap. Keepalives decide that case.
		ep.Lock()
		defer ep.Unlock()
		if !ep.established {
			ep.failLocked(cmFault(event))
		} else {
			ep.reportCMEvent(event.Type)
		}
	case verbs.DeviceRemoval:
		ep.Lock()
		d := ep.device
		ep.failLocked(faultRemoved)
		ep.Unlock()
		if d != nil {
			d.lose(faultRemoved)
		}
	case verbs.TimewaitExit:
	default:
		ep.Lock()
		defer ep.Unlock()
		ep.reportCMEvent(event.Type)
	}
}

func (ep *Endpoint) reportCMEvent(t verbs.CMType) {
	notice := ep.event(report.EventFabric, nil)
	notice.Detail = cmEventName(t)
	ep.engine.emit(notice)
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
		l.engine.emit(report.Event{Kind: report.EventFabric, Addr: l.Addr().String(), Detail: cmEventName(event.Type)})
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
