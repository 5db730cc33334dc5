package rdma

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	// backlog bounds a listener's connections that are being set up or wait
	// for Accept. The kernel's queue of requests is as long.
	backlog = 1024

	// A listener that is not live tries again at doubling intervals.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 2 * time.Second
	bareRetry  = 30 * time.Second // the longest on a host that has shown no RDMA
)

// A Listener takes RDMA connections on one address. It is a link.Listener.
type Listener struct {
	engine    *Engine
	protocols []Protocol
	tenant    *quota.Group
	v6only    bool

	binding   sync.Mutex // held while id is made or closed, and taken before mu
	delay     time.Duration
	sawDevice bool // the host has had a device

	mu       sync.Mutex
	addr     netip.AddrPort
	id       verbs.ID
	err      *report.Unavailable // nil while id listens
	retry    *time.Timer
	pending  map[*Endpoint]struct{} // the dialer has not committed yet
	accepted chan link.Accepted
	ready    []*Endpoint // the dialer has committed, and Accept has not taken them
	feeding  bool
	feeder   sync.WaitGroup
	closing  chan struct{}
	closed   bool
}

var _ link.Listener = (*Listener)(nil)

// Listen serves one or more protocols on addr, and offers each request to them in
// order. Port 0 picks a port. tenant, or if it is nil the Node,
// pays for the connections. It never fails outright: Live says why dialers
// cannot reach the listener, which tries again where that can help. No device
// is opened until a request arrives.
func (e *Engine) Listen(protocols []Protocol, addr netip.AddrPort, v6only bool, tenant *quota.Group) *Listener {
	l := &Listener{
		engine:    e,
		protocols: protocols,
		tenant:    tenant,
		v6only:    v6only,
		addr:      unmap(addr),
		accepted:  make(chan link.Accepted),
		closing:   make(chan struct{}),
	}
	e.use(1)
	l.bind(true)
	return l
}

// Addr returns the listener's address. A port 0 is filled in once it is live.
func (l *Listener) Addr() netip.AddrPort {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addr
}

// Accepted implements link.Listener.
func (l *Listener) Accepted() <-chan link.Accepted { return l.accepted }

// Live implements link.Listener.
func (l *Listener) Live() error {
	l.mu.Lock()
	err := l.err
	l.mu.Unlock()
	if err == nil {
		err = l.engine.listDevices(false).err // a wildcard outlives its devices
	}
	if err == nil {
		return nil
	}
	return err
}

// bind makes one attempt to listen, and sets the time of the next.
func (l *Listener) bind(first bool) {
	l.binding.Lock()
	defer l.binding.Unlock()
	e := l.engine
	l.mu.Lock()
	old, addr, closed := l.id, l.addr, l.closed
	l.id = nil
	l.mu.Unlock()
	e.closeID(old)
	if closed {
		return
	}

	devices := e.listDevices(false)
	if devices.err != nil && l.sawDevice {
		devices = e.listDevices(true)
	}
	l.sawDevice = l.sawDevice || devices.err == nil
	err := devices.admits(addr.Addr())
	if err == nil {
		err = l.listen(addr)
	}
	if err == nil {
		l.delay = 0
		if !first {
			e.emit(report.Event{Kind: report.EventListenerUp, Addr: l.Addr().String()})
		}
		return
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = err
	switch {
	case l.closed, err == errEngineClosed, err.Reason == report.Unsupported:
		return
	case addr.Addr().IsLoopback() && (err == errLoopback || !l.sawDevice):
		return
	case l.sawDevice:
		l.delay = min(max(2*l.delay, firstRetry), lastRetry)
	default:
		l.delay = min(max(2*l.delay, deviceCacheLife), bareRetry)
	}
	l.retryIn(l.delay)
}

// retryIn schedules bind. The caller holds mu.
func (l *Listener) retryIn(delay time.Duration) {
	if l.retry == nil {
		l.retry = time.AfterFunc(delay, func() { l.bind(false) })
	} else {
		l.retry.Reset(delay)
	}
}

func (l *Listener) listen(addr netip.AddrPort) *report.Unavailable {
	e := l.engine
	if !e.begin() {
		return errEngineClosed
	}
	defer e.tasks.Done()
	id, err := e.createID(l.handleCMEvent)
	if err != nil {
		return classify(err)
	}
	// From here on, an event for the ID finds it listed.
	l.mu.Lock()
	l.id, l.err = id, errBinding
	l.mu.Unlock()

	var route verbs.Route
	if err = id.Bind(addr, l.v6only); err == nil {
		if err = id.Listen(backlog); err == nil {
			route, err = id.Route()
		}
	}
	l.mu.Lock()
	lost := l.err != errBinding
	if err == nil && !lost {
		l.addr, l.err = netip.AddrPortFrom(addr.Addr(), route.Local.Port()), nil
		l.mu.Unlock()
		return nil
	}
	l.id = nil
	l.mu.Unlock()
	e.closeID(id)

	switch {
	case lost:
		return unavailable(report.NoDevice, "the device of %v has just gone", addr.Addr())
	case errors.Is(err, syscall.EADDRINUSE) && e.listDevices(false).hasIWARP():
		return unavailable(report.InUse, "RDMA port %d is taken, and on iWARP a TCP listener on that port takes it too; "+
			"run iwpmd if the adapter supports it, or set VERBLINE_PATHS=rdma: %w", addr.Port(), err)
	case errors.Is(err, syscall.EADDRINUSE):
		return unavailable(report.InUse, "RDMA port %d is taken; the listener takes it once it is free: %w", addr.Port(), err)
	case errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL):
		return e.explainRoute(addr.Addr(), addr.Addr(), err)
	}
	return classify(fmt.Errorf("listen on %v over RDMA: %w", addr, err))
}

var errBinding = unavailable(report.Failed, "the listener is binding its address")

// unbound answers the news that id no longer listens.
func (l *Listener) unbound(id verbs.ID, why *report.Unavailable) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || id != l.id {
		return
	}
	if l.err == nil {
		l.retryIn(0)
		l.engine.emit(report.Event{Kind: report.EventListenerDown, Addr: l.addr.String(), Err: why})
	}
	l.err = why
}

// Close implements link.Listener.
func (l *Listener) Close() {
	l.binding.Lock()
	l.mu.Lock()
	if !l.closed {
		l.closed = true
		close(l.closing)
		defer l.engine.use(-1)
	}
	if l.retry != nil {
		l.retry.Stop()
	}
	id := l.id
	l.id, l.err = nil, errListenerClosed
	l.mu.Unlock()
	l.engine.closeID(id)
	l.binding.Unlock()

	l.feeder.Wait()
	l.resetUntaken()
}

var errListenerClosed = &report.Unavailable{Reason: report.Failed, Err: net.ErrClosed}
