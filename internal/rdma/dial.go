package rdma

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	resolveTimeout = 5 * time.Second
	// maxAttempts bounds the attempts of a dial whose failures may pass.
	maxAttempts = 5
	// routePause is about the wait before the subnet administrator is asked
	// again. It doubles with each attempt.
	routePause = 10 * time.Millisecond
)

// DialOptions are the choices for one dial. The zero value works.
type DialOptions struct {
	// Local is the address to dial from, if it is set.
	Local netip.AddrPort
	// Tenant pays for the connection. If it is nil, the Node does.
	Tenant *quota.Group
	// A FallbackDelay above 0 says that the caller has another path. It bounds
	// the wait for the peer, and a dial that is known to fail then fails at once.
	FallbackDelay time.Duration
	// IWARP allows iWARP devices, on which a request is a TCP connection to the port.
	IWARP bool
	// Resume marks the dial of a successor, which neither heeds nor adds to what is
	// remembered of failed dials.
	Resume bool
}

// Dial connects to remote in a protocol. Errors are *report.Unavailable.
func (e *Engine) Dial(ctx context.Context, protocol Protocol, remote netip.AddrPort, o DialOptions) (link.Link, link.Addrs, error) {
	o.Local, remote = unmap(o.Local), unmap(remote)
	devices := e.listDevices(false)
	if devices.err != nil && (o.FallbackDelay <= 0 || o.Resume) {
		devices = e.listDevices(true)
	}
	err := devices.admits(remote.Addr(), o.IWARP)
	if err == nil && o.FallbackDelay > 0 && !o.Resume {
		err = e.history.recall(target{o.Local.Addr(), remote, protocol})
	}
	if err != nil {
		return nil, link.Addrs{}, err
	}
	d := &dialer{DialOptions: o, ctx: ctx, protocol: protocol, remote: remote, began: time.Now(), waitLeft: o.FallbackDelay}
	err = d.connect(e)
	for attempt := 1; err != nil && attempt < maxAttempts && d.mayRetry(attempt); attempt++ {
		err = d.connect(e)
	}
	if err == nil {
		if !o.Resume {
			e.history.connected(d.target())
		}
		return d.session, d.addrs(), nil
	}
	if ctx.Err() == nil && d.Endpoint != nil && !o.Resume {
		e.history.failed(d, err)
	}
	return nil, link.Addrs{}, err
}

// A dialer takes a connection through the dialing side's steps.
type dialer struct {
	DialOptions
	ctx      context.Context
	protocol Protocol
	remote   netip.AddrPort
	began    time.Time
	waitLeft time.Duration // of FallbackDelay
	probing  bool          // the dialer only wants to hear an answer

	*Endpoint                  // of the latest attempt
	resolving, connecting bool // which step awaits an answer
}

func (d *dialer) target() target { return target{d.Local.Addr(), d.remote, d.protocol} }

// connect makes one attempt, on a new endpoint.
func (d *dialer) connect(e *Engine) (err *report.Unavailable) {
	if !e.begin() {
		return errEngineClosed
	}
	ep := e.newEndpoint(d.protocol, d.Tenant, nil)
	ep.steps, ep.probe = make(chan verbs.CMEvent, 1), d.probing
	d.Endpoint, d.resolving, d.connecting = ep, false, false
	failure := d.run()
	if failure == nil {
		ep.tasks.Done()
		return nil
	}
	e.throttled(func() { err = d.explain(failure) })
	ep.unanswered = d.connecting && ep.device.IWARP() && (d.ctx.Err() != nil || errors.Is(failure, errUnanswered))
	ep.fail(setupFault(err))
	ep.tasks.Done()
	if !ep.unanswered {
		<-ep.done
	}
	return err
}

// endingEvent returns the event that ended the latest attempt, or nil.
func (d *dialer) endingEvent() *verbs.CMEvent {
	if d.Endpoint == nil {
		return nil
	}
	d.Lock()
	defer d.Unlock()
	return d.fault.event
}

// mayRetry reports whether another attempt may succeed, after any pause that is due.
func (d *dialer) mayRetry(attempt int) bool {
	event := d.endingEvent()
	switch {
	case event == nil || d.ctx.Err() != nil:
		return false
	case event.Type == verbs.Rejected && event.Status == verbs.RejectStale:
		// The peer still had a connection to a queue pair with this number, as
		// after a reboot here. It has dropped that connection now.
		return true
	case event.Type != verbs.RouteError || !d.engine.listDevices(false).has(verbs.InfiniBand):
		return false
	}
	// Every dial asks the subnet administrator, which a large job's start can overload.
	pause := routePause<<attempt/2 + rand.N(routePause<<attempt/2)
	if d.waitLeft -= pause; d.FallbackDelay > 0 && d.waitLeft <= 0 {
		return false
	}
	select {
	case <-time.After(pause):
		return true
	case <-d.ctx.Done():
		return false
	}
}

// errStopped says that the connection's fault has the cause.
var errStopped = errors.New("the connection stopped")

func (d *dialer) run() error {
	if _, err := d.step(d.resolveAddr); err != nil {
		return err
	}
	d.resolving = false
	if _, err := d.step(d.resolveRoute); err != nil {
		return err
	}
	d.resolving = false

	var own verbs.ConnParams
	answer, err := d.step(func() error {
		if err := d.build(verbs.ECE{}); err != nil {
			d.engine.history.deviceFailed(d.route.Device, d.device, err)
			return err
		}
		own = d.params()
		own.Private, d.connecting = d.greeting(), true
		return d.id.Connect(own)
	})
	if err != nil {
		return err
	}
	if d.connecting = false; d.probing {
		return errProbeAccepted
	}
	d.engine.throttled(func() { err = d.establish(own, answer) })
	if err != nil {
		return err
	}
	return d.commit()
}

func (d *dialer) resolveAddr() (err error) {
	if d.id, err = d.engine.createID(d.handleCMEvent); err != nil {
		return err
	}
	if err := d.engine.setTOS(d.id); err != nil {
		return err
	}
	d.resolving = true
	return d.id.ResolveAddr(d.Local, d.remote, resolveTimeout)
}

// resolveRoute goes on if the device that the address has led to may be used.
func (d *dialer) resolveRoute() error {
	if err := d.locate(); err != nil {
		return err
	}
	transport := d.engine.transportOf(d.route.Device)
	if transport == verbs.IWARP && !d.IWARP {
		return errIWARPNotAsked
	}
	if d.FallbackDelay > 0 && !d.Resume {
		if err := d.engine.history.recallDevice(d.route.Device); err != nil {
			return err
		}
	}
	if err := d.setAckTimeout(transport); err != nil {
		return err
	}
	d.resolving = true
	return d.id.ResolveRoute(resolveTimeout)
}

// step makes a request and waits for the event that answers it. Only that wait
// uses up the fallback delay. Opening the local device does not, nor does
// queueing behind other dials here.
func (d *dialer) step(request func() error) (event verbs.CMEvent, err error) {
	d.engine.throttled(func() {
		if err = d.ctx.Err(); err == nil {
			err = request()
		}
	})
	for err == nil {
		since := time.Now()
		event, err = d.await()
		if !errors.Is(err, errUnanswered) || !d.listenerIsBusy(since) {
			break
		}
		d.waitLeft, err = d.FallbackDelay, nil
	}
	return event, err
}

// maxBusyDelays is how many fallback delays a dial gives a listener that is busy.
const maxBusyDelays = 10

// listenerIsBusy reports whether one more fallback delay is worth its while: the
// listener has taken other dials of this Node meanwhile, and there is time left.
func (d *dialer) listenerIsBusy(since time.Time) bool {
	if deadline, ok := d.ctx.Deadline(); ok && time.Until(deadline) < 2*d.FallbackDelay {
		return false
	}
	return time.Since(d.began) < maxBusyDelays*d.FallbackDelay && d.engine.history.connectedSince(d.target(), since)
}

func (d *dialer) await() (event verbs.CMEvent, err error) {
	var expired <-chan time.Time
	if d.FallbackDelay > 0 {
		start := time.Now()
		defer func() { d.waitLeft -= time.Since(start) }()
		expired = time.After(max(d.waitLeft, 1))
	}
	select {
	case event = <-d.steps:
		return event, nil
	case <-d.stopping:
		return event, errStopped
	case <-expired:
		return event, errUnanswered
	case <-d.ctx.Done():
		return event, d.ctx.Err()
	case <-d.engine.closing:
		return event, errEngineClosed
	}
}

func (d *dialer) establish(own verbs.ConnParams, answer verbs.CMEvent) error {
	mtu, err := d.agree(&own, answer.Params)
	if err != nil {
		return err
	}
	if answer.Type == verbs.Established {
		return nil // iWARP has done the rest
	}
	if err := d.qp.SetECE(answer.Params.ECE); err != nil {
		return err
	}
	if err := d.modify(verbs.StateInit, nil); err != nil {
		return err
	}
	if err := d.activate(own, mtu); err != nil {
		return err
	}
	return d.id.Establish()
}

// commit lets the session send its first message, on which the listener hands over its end.
func (d *dialer) commit() error {
	d.Lock()
	defer d.Unlock()
	d.connected, d.established = true, true
	d.session.Progress()
	if d.fault != nil {
		return errStopped
	}
	d.owned = true
	return nil
}

func (d *dialer) explain(err error) *report.Unavailable {
	d.Lock()
	f := d.fault
	d.Unlock()
	switch {
	case d.ctx.Err() != nil:
		return &report.Unavailable{Reason: report.Timeout, Err: d.ctx.Err()}
	case errors.Is(err, errEngineClosed):
		return errEngineClosed
	case f == nil && d.resolving && errors.Is(err, errUnanswered):
		return d.engine.explainRoute(d.Local.Addr(), d.remote.Addr(), syscall.ETIMEDOUT)
	case f == nil && d.resolving && !errors.Is(err, syscall.EADDRINUSE):
		return d.engine.explainRoute(d.Local.Addr(), d.remote.Addr(), err)
	case f == nil:
		return classify(err)
	case f.event != nil && d.resolving:
		return d.engine.explainRoute(d.Local.Addr(), d.remote.Addr(), syscall.Errno(-f.event.Status))
	case f.event != nil:
		return explainRejection(d.protocol, f.event)
	case errors.Is(f.match, syscall.ENETDOWN):
		return unavailable(report.NoDevice, "%s: %w", f.what, f.match)
	}
	return unavailable(report.Failed, "%s: %w", f.what, f.match)
}
