package rdma

import (
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// backlog bounds a listener's connections that are being set up or wait for
// Accept. The kernel's queue of requests is as long.
const backlog = 1024

// ListenOptions are the choices for one listener. The zero value works.
type ListenOptions struct {
	// V6Only keeps the IPv6 wildcard from taking IPv4.
	V6Only bool
	// Tenant pays for the connections. If it is nil, the Node does.
	Tenant *quota.Group
	// IWARP allows iWARP devices, on which listening takes the TCP port.
	IWARP bool
	// Resume makes this a listener for successors, in place of the protocols. It
	// checks a request, and returns the protocol that takes it or words its refusal.
	// Such a listener queues nothing for Accept, and does not report going down.
	Resume func(private []byte) (Protocol, error)
}

// A Listener takes RDMA connections on one address. It is a link.Listener.
type Listener struct {
	engine    *Engine
	protocols []Protocol
	ListenOptions

	binding   sync.Mutex // held while IDs are made or closed, and taken before mu
	delay     time.Duration
	sawDevice bool // the host has had a device that the listener may use

	mu       sync.Mutex
	addr     netip.AddrPort
	ids      map[netip.Addr]verbs.ID // by the address that each is bound to
	lost     []verbs.ID              // have stopped listening, and are yet to be closed
	err      *report.Unavailable     // nil while an ID listens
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
// order. Port 0 picks a port. It never fails outright: Live says why dialers
// cannot reach the listener, which tries again where that can help. No device
// is opened until a request arrives.
func (e *Engine) Listen(protocols []Protocol, addr netip.AddrPort, o ListenOptions) *Listener {
	l := &Listener{
		engine:        e,
		protocols:     protocols,
		ListenOptions: o,
		ids:           map[netip.Addr]verbs.ID{},
		err:           errBinding,
		addr:          unmap(addr),
		accepted:      make(chan link.Accepted),
		closing:       make(chan struct{}),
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
	ids := slices.Collect(maps.Values(l.ids))
	l.mu.Unlock()
	for _, id := range ids {
		// No event says that the process has become a user who may not use RDMA.
		if _, err := id.Route(); errors.Is(err, verbs.ErrNoPermission) {
			l.unbound(id, classify(err))
		}
	}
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
	l.err = errListenerClosed
	l.mu.Unlock()
	l.closeIDs(func(netip.Addr) bool { return false })
	l.binding.Unlock()

	l.feeder.Wait()
	l.resetUntaken()
}

var (
	errBinding        = unavailable(report.Failed, "the listener is binding its address")
	errListenerClosed = &report.Unavailable{Reason: report.Failed, Err: net.ErrClosed}
)
