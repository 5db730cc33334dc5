package rdma

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// A Resumable is a session that can go on with another endpoint when its own
// fails. Its methods are called under the lock, and do not block.
type Resumable interface {
	// Stopping says that the endpoint has a fault. Its memory is still there.
	Stopping()
	// Probe asks for a keepalive at once.
	Probe()
	// Suspect says that the peer has been silent for most of a second, or with
	// portDown that the local port has lost its link.
	Suspect(portDown bool)
}

// Succeed makes a new endpoint a successor of the connection that has shared, in
// Protocol.NewSession. It is never queued for Accept.
func (ep *Endpoint) Succeed(shared *Shared) { ep.Shared, ep.successor = shared, true }

// Carry makes ep the endpoint that carries a connection which can resume. With
// monitor, the peer is probed four times a second while it is silent.
func (ep *Endpoint) Carry(session Resumable, monitor bool) {
	ep.resumable = session
	ep.active.Store(ep.slot)
	ep.Notify(link.Recv) // so that the waiters poll the new queue
	ep.Notify(link.Send)
	if monitor && ep.fault == nil {
		ep.engine.monitor(ep)
	}
}

// Accompany makes ep a further endpoint of the connection that principal carries,
// which is Ready. The teardown of principal waits for that of ep, so the session
// ends ep when principal is Stopping. A dialer monitors the peer, as after Carry.
func (ep *Endpoint) Accompany(principal *Endpoint, session Resumable) {
	principal.tasks.Add(1)
	if ep.principal, ep.resumable = principal, session; ep.Dialed() && ep.fault == nil {
		ep.engine.monitor(ep)
	}
}

// PeerSilent reports whether a monitored peer has left a probe unanswered.
func (ep *Endpoint) PeerSilent() bool {
	ep.engine.mu.Lock()
	defer ep.engine.mu.Unlock()
	return ep.peer.silent > 1
}

// Abandon ends an endpoint whose connection goes on, or may go on, without it.
func (ep *Endpoint) Abandon() { ep.failLocked(faultAbandoned) }

// PeerReset ends the connection because the peer has said that it resets it.
func (ep *Endpoint) PeerReset() { ep.failLocked(faultReset) }

// GiveUp ends the connection for a reason of this end's, and allows no resume.
func (ep *Endpoint) GiveUp(err error) { ep.failLocked(setupFault(err)) }

// TakeHeard reports whether the peer has given a sign of life since the last call.
func (ep *Endpoint) TakeHeard() bool {
	heard := ep.heard
	ep.heard = false
	return heard
}

// Route returns the endpoint's device and addresses.
func (ep *Endpoint) Route() verbs.Route { return ep.route }

// Engine returns the engine that made the endpoint.
func (ep *Endpoint) Engine() *Engine { return ep.engine }

// An Outage describes a fault of the path, which another endpoint may not have.
type Outage struct {
	Silent       time.Duration // for how long the peer had given no sign of life
	Disconnected bool          // by the peer, which may have died or only lost its device
	DeviceLost   bool          // at this end
}

// Outage classifies the fault of a finished endpoint. It reports false for one
// that ends the connection: a close, a dead peer, or a broken rule.
func (ep *Endpoint) Outage() (Outage, bool) {
	f := ep.fault
	return Outage{
		Silent:       time.Duration(ep.silent) * ep.engine.clock.tick,
		Disconnected: f.event != nil,
		DeviceLost:   errors.Is(f.match, syscall.ENETDOWN),
	}, f.outage && (ep.owned || ep.successor) && (f.event == nil || f.event.Status != verbs.StatusProcessGone)
}

// Describe returns err as an error of this endpoint, which names the peer and the device.
func (ep *Endpoint) Describe(err error) error { return ep.describe(setupFault(err)) }

// Event returns an event about the endpoint.
func (ep *Endpoint) Event(kind report.Kind, err error) report.Event { return ep.event(kind, err) }

// Answers reports whether a device at remote answers a connection request within
// wait. No program there takes part, except on the software device.
func (e *Engine) Answers(local, remote netip.Addr, wait time.Duration) bool {
	return e.listDevices(true).err == nil &&
		e.sendProbe(netip.AddrPortFrom(remote, 0), DialOptions{Local: netip.AddrPortFrom(local, 0), FallbackDelay: wait})
}

// LoseDevices ends the engine's endpoints as the removal of their devices would.
func (e *Engine) LoseDevices() {
	e.mu.Lock()
	devices := slices.Collect(maps.Values(e.devices))
	e.mu.Unlock()
	for _, d := range devices {
		d.lose(faultRemoved)
	}
}

// While a connection has another path to go to, one endpoint of each silent peer
// probes it every monitorInterval, and suspectAfter such intervals alarm them all.
const (
	monitorInterval = 250 * time.Millisecond
	suspectAfter    = 3
)

func (e *Engine) monitor(ep *Endpoint) {
	e.mu.Lock()
	defer e.mu.Unlock()
	p := ep.peer
	if p.monitored == nil {
		p.monitored = map[*Endpoint]struct{}{}
	}
	if p.monitored[ep] = struct{}{}; p.timer == nil {
		p.silent, p.timer = 0, time.AfterFunc(monitorInterval, func() { e.checkPeer(p) })
	}
}

func (e *Engine) checkPeer(p *peer) {
	e.mu.Lock()
	if len(p.monitored) == 0 {
		p.timer = nil
		e.mu.Unlock()
		return
	}
	if p.silent++; p.heard.Swap(false) {
		p.silent = 0
	}
	suspect := p.silent > 0 && p.silent%suspectAfter == 0
	var told []*Endpoint
	for ep := range p.monitored {
		if p.silent == 0 || len(told) > 0 && !suspect {
			break
		}
		told = append(told, ep)
	}
	p.timer.Reset(monitorInterval)
	e.mu.Unlock()
	for _, ep := range told {
		if ep.Lock(); ep.fault == nil && suspect {
			ep.resumable.Suspect(false)
		} else if ep.fault == nil {
			ep.resumable.Probe()
		}
		ep.Unlock()
	}
}

// suspectPort alarms the monitored endpoints of a port that has lost its link.
func (d *Device) suspectPort(port uint8) {
	var told []*Endpoint
	d.engine.mu.Lock()
	for _, p := range d.peers {
		for ep := range p.monitored {
			told = append(told, ep)
		}
	}
	d.engine.mu.Unlock()
	for _, ep := range told {
		if ep.Lock(); ep.fault == nil && ep.route.Port == port {
			ep.resumable.Suspect(true)
		}
		ep.Unlock()
	}
}
