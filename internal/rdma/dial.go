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

const resolveTimeout = 5 * time.Second

// Dial connects to remote, from local unless that is the zero value. tenant, or
// if it is nil the Node, pays for the connection. Errors are *report.Unavailable.
//
// A patience above 0 says that the caller has another path. It bounds the wait
// for the peer, and a peer or cause that failed lately fails again at once.
func (e *Engine) Dial(ctx context.Context, local, remote netip.AddrPort, tenant *quota.Group, patience time.Duration) (link.Link, link.Addrs, error) {
	local, remote = unmap(local), unmap(remote)
	census := e.takeCensus(false)
	if census.err != nil && patience <= 0 {
		census = e.takeCensus(true)
	}
	err := census.admits(remote.Addr())
	if err == nil && patience > 0 {
		err = e.recallFailure(local.Addr(), remote)
	}
	if err != nil {
		return nil, link.Addrs{}, err
	}
	if !e.begin() {
		return nil, link.Addrs{}, errEngineClosed
	}
	c := e.newConn(tenant)
	c.steps = make(chan verbs.CMEvent, 1)
	d := dialer{conn: c, ctx: ctx, local: local, remote: remote, patience: patience}
	began := time.Now()
	failure := d.run()
	if failure == nil {
		c.chores.Done()
		e.rememberAnswer(local.Addr(), remote)
		return c, c.addrs(), nil
	}
	e.control(func() { err = d.explain(failure) })
	c.unanswered = d.connecting && c.device.iwarp() && (ctx.Err() != nil || errors.Is(failure, errUnanswered))
	c.fail(setupFault(err))
	c.chores.Done()
	if !c.unanswered {
		<-c.done
	}
	if ctx.Err() == nil {
		e.rememberFailure(local.Addr(), remote, err, began)
	}
	return nil, link.Addrs{}, err
}

// A dialer takes a connection through the dialing side's steps.
type dialer struct {
	*conn
	ctx                   context.Context
	local, remote         netip.AddrPort
	patience              time.Duration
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

	var own greeting
	var terms verbs.ConnParams
	answer, err := d.step(func() (err error) {
		if err := d.locate(); err != nil {
			return err
		}
		if own, err = d.build(); err != nil {
			return err
		}
		own.identity = rand.Uint64()
		terms = d.terms(own)
		d.connecting = true
		return d.id.Connect(terms)
	})
	if err != nil {
		return err
	}
	d.connecting = false
	d.engine.control(func() { err = d.establish(own, terms, answer) })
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
// uses up patience: a queue of dials here says nothing about the peer.
func (d *dialer) step(request func() error) (event verbs.CMEvent, err error) {
	d.engine.control(func() {
		if err = d.ctx.Err(); err == nil {
			err = request()
		}
	})
	if err != nil {
		return event, err
	}
	var expired <-chan time.Time
	if d.patience > 0 {
		start, timer := time.Now(), time.NewTimer(d.patience)
		defer func() {
			timer.Stop()
			d.patience = max(d.patience-time.Since(start), 1)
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

func (d *dialer) establish(own greeting, terms verbs.ConnParams, answer verbs.CMEvent) error {
	peer, err := parseGreeting(answer.Params.Private)
	if err != nil {
		return &report.Unavailable{Reason: report.Incompatible, Err: err}
	}
	if peer.version > own.version || peer.features&^own.features != 0 || peer.identity != own.identity {
		return unavailable(report.Incompatible, "the listener answered with terms that were not offered (version %d, features %#x)",
			peer.version, peer.features)
	}
	if err := d.agree(&terms, answer.Params, peer); err != nil {
		return err
	}
	if answer.Type == verbs.Established {
		return nil // iWARP has done the rest
	}
	if err := d.modify(verbs.StateInit, nil); err != nil {
		return err
	}
	if err := d.activate(terms, own.mtu); err != nil {
		return err
	}
	return d.id.Establish()
}

// commit sends the first frame, on which the listener hands over its end.
func (d *dialer) commit() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.connected, d.speaking, d.tx.greet = true, true, true
	d.transmit()
	if d.fault != nil {
		return errStopped
	}
	d.owned = true
	return nil
}

func (d *dialer) explain(err error) *report.Unavailable {
	d.mu.Lock()
	f := d.fault
	d.mu.Unlock()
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
		return explainRejection(f.event)
	case errors.Is(f.match, syscall.ENETDOWN):
		return unavailable(report.NoDevice, "%s: %w", f.what, f.match)
	}
	return unavailable(report.Failed, "%s: %w", f.what, f.match)
}
