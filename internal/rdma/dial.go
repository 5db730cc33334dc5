package rdma

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const resolveTimeout = 5 * time.Second

// Dial connects to remote in a protocol, from local unless that is the zero value.
// tenant, or if it is nil the Node, pays for the connection. Errors are *report.Unavailable.
//
// A fallbackDelay above 0 says that the caller has another path. It bounds the wait
// for the peer, and a peer or cause that failed lately fails again at once.
func (e *Engine) Dial(ctx context.Context, protocol Protocol, local, remote netip.AddrPort, tenant *quota.Group, fallbackDelay time.Duration) (link.Link, link.Addrs, error) {
	local, remote = unmap(local), unmap(remote)
	devices := e.listDevices(false)
	if devices.err != nil && fallbackDelay <= 0 {
		devices = e.listDevices(true)
	}
	err := devices.admits(remote.Addr())
	if err == nil && fallbackDelay > 0 {
		err = e.recallFailure(local.Addr(), remote)
	}
	if err != nil {
		return nil, link.Addrs{}, err
	}
	if !e.begin() {
		return nil, link.Addrs{}, errEngineClosed
	}
	ep := e.newEndpoint(protocol, tenant, nil)
	ep.steps = make(chan verbs.CMEvent, 1)
	d := dialer{Endpoint: ep, protocol: protocol, ctx: ctx, local: local, remote: remote, fallbackDelay: fallbackDelay}
	began := time.Now()
	failure := d.run()
	if failure == nil {
		ep.tasks.Done()
		e.rememberAnswer(local.Addr(), remote)
		return ep.session, ep.addrs(), nil
	}
	e.throttled(func() { err = d.explain(failure) })
	ep.unanswered = d.connecting && ep.device.IWARP() && (ctx.Err() != nil || errors.Is(failure, errUnanswered))
	ep.fail(setupFault(err))
	ep.tasks.Done()
	if !ep.unanswered {
		<-ep.done
	}
	if ctx.Err() == nil {
		e.rememberFailure(local.Addr(), remote, err, began)
	}
	return nil, link.Addrs{}, err
}

// A dialer takes a connection through the dialing side's steps.
type dialer struct {
	*Endpoint
	protocol              Protocol
	ctx                   context.Context
	local, remote         netip.AddrPort
	fallbackDelay         time.Duration
	resolving, connecting bool // the steps that await an answer
}

// errStopped says that the connection's fault has the cause.
var errStopped = errors.New("the connection stopped")

func (d *dialer) run() error {
	if err := d.ctx.Err(); err != nil {
		return err
	}
	if _, err := d.step(d.resolveAddr); err != nil {
		return err
	}
	if _, err := d.step(func() error { return d.id.ResolveRoute(resolveTimeout) }); err != nil {
		return err
	}
	d.resolving = false

	var own verbs.ConnParams
	answer, err := d.step(func() error {
		if err := d.locate(); err != nil {
			return err
		}
		if err := d.build(); err != nil {
			return err
		}
		own = d.params()
		own.Private, d.connecting = d.greeting(), true
		return d.id.Connect(own)
	})
	if err != nil {
		return err
	}
	d.connecting = false
	d.engine.throttled(func() { err = d.establish(own, answer) })
	if err != nil {
		return err
	}
	return d.commit()
}

func (d *dialer) resolveAddr() (err error) {
	config := &d.engine.config
	if d.id, err = d.engine.createID(d.handleCMEvent); err != nil {
		return err
	}
	if err := d.id.SetTOS(config.TOS); err != nil {
		return err
	}
	if err := d.id.SetAckTimeout(ackTimeoutCode(config.AckTimeout)); err != nil {
		return err
	}
	d.resolving = true
	return d.id.ResolveAddr(d.local, d.remote, resolveTimeout)
}

// step makes a request and waits for the event that answers it. Only that wait
// uses up the fallback delay: a queue of dials here says nothing about the peer.
func (d *dialer) step(request func() error) (event verbs.CMEvent, err error) {
	d.engine.throttled(func() {
		if err = d.ctx.Err(); err == nil {
			err = request()
		}
	})
	if err != nil {
		return event, err
	}
	var expired <-chan time.Time
	if d.fallbackDelay > 0 {
		start, timer := time.Now(), time.NewTimer(d.fallbackDelay)
		defer func() {
			timer.Stop()
			d.fallbackDelay = max(d.fallbackDelay-time.Since(start), 1)
		}()
		expired = timer.C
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
		return d.engine.explainRoute(d.local.Addr(), d.remote.Addr(), syscall.ETIMEDOUT)
	case f == nil && d.resolving && !errors.Is(err, syscall.EADDRINUSE):
		return d.engine.explainRoute(d.local.Addr(), d.remote.Addr(), err)
	case f == nil:
		return classify(err)
	case f.event != nil && d.resolving:
		return d.engine.explainRoute(d.local.Addr(), d.remote.Addr(), syscall.Errno(-f.event.Status))
	case f.event != nil:
		return explainRejection(d.protocol, f.event)
	case errors.Is(f.match, syscall.ENETDOWN):
		return unavailable(report.NoDevice, "%s: %w", f.what, f.match)
	}
	return unavailable(report.Failed, "%s: %w", f.what, f.match)
}
