package native

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/report"
)

const (
	maxDials      = 32   // resumes that one Node dials at once
	maxRemembered = 4096 // peers and rails
	// failureLife is how long other connections pass over a rail that did not answer.
	failureLife = 500 * time.Millisecond
	// tunnelLinger is how long a dialer keeps a tunnel that no connection uses.
	tunnelLinger = time.Second
)

var errStaysDirect = errors.New("the connection's Channel requires direct mode, so it does not move to TCP")

// A Route is a pair of addresses between which RDMA may work.
type Route struct {
	Engine        *rdma.Engine // nil for the engine that the connection began on
	Local, Remote netip.Addr
}

func (r Route) engineOr(first *rdma.Engine) *rdma.Engine { return cmp.Or(r.Engine, first) }

// Rails are the other RDMA addresses that a Node's connections may move to.
type Rails interface {
	// Offer returns the other local addresses, as Route.Local, on which a
	// connection that was accepted on accepted may resume.
	Offer(accepted netip.Addr) []Route
	// Routes returns the routes that a dialer allows, best first. dialed is one of
	// them, and offered are the listener's other addresses. It must not block.
	Routes(dialed Route, offered []netip.Addr) []Route
}

// A rail is one way to reach a listener's port for resuming.
type rail struct {
	Route
	port uint16
	tcp  bool
}

// railsFor returns a dialer's rails, best first, and which of them is origin. A
// listener's address counts only if the dialer's own Rails name it, so a listener
// cannot aim the dialer elsewhere.
func (r *Resumer) railsFor(origin rail, t *ticket) (rails []rail, current int) {
	if r.config.Rails != nil {
		offered := make([]netip.Addr, len(t.rails))
		for i, at := range t.rails {
			offered[i] = at.Addr()
		}
		for _, route := range r.config.Rails.Routes(origin.Route, offered) {
			route.Engine = route.engineOr(origin.Engine)
			if i := slices.Index(offered, route.Remote.WithZone("")); i >= 0 {
				rails = append(rails, rail{Route: route, port: t.rails[i].Port()})
			} else if route.Remote == origin.Remote {
				rails = append(rails, rail{Route: route, port: origin.port})
			}
		}
	}
	if current = slices.Index(rails, origin); current < 0 {
		rails, current = slices.Insert(rails, 0, origin), 0
	}
	if t.tcpPort != 0 {
		rails = append(rails, rail{Route: Route{Remote: origin.Remote}, port: t.tcpPort, tcp: true})
	}
	return rails, current
}

// health is what a Node knows of one rail. Resumer.mu guards it.
type health struct {
	asking    chan struct{} // holds a token while the rail is probed
	failed    time.Time     // when a resume last went unanswered
	asked     time.Time
	wellSince time.Time // zero unless it answered the last probe
}

func (r *Resumer) healthOf(on rail) *health {
	if !on.tcp {
		on.port = 0 // the processes of a host share its fate
	}
	if r.health[on] == nil {
		if len(r.health) >= maxRemembered {
			clear(r.health)
		}
		r.health[on] = &health{asking: make(chan struct{}, 1)}
	}
	return r.health[on]
}

func (r *Resumer) failedLately(on rail) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Since(r.healthOf(on).failed) < failureLife
}

// answers reports whether the device at the far end of an RDMA rail answers. All
// connections share an answer that is younger than maxAge.
func (r *Resumer) answers(ctx context.Context, on rail, maxAge time.Duration) bool {
	r.mu.Lock()
	h := r.healthOf(on)
	r.mu.Unlock()
	select {
	case h.asking <- struct{}{}:
		defer func() { <-h.asking }()
	case <-ctx.Done():
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if age := time.Since(h.asked); age >= maxAge {
		r.mu.Unlock()
		well := on.Engine.Answers(on.Local, on.Remote, firstAttempt)
		r.mu.Lock()
		if h.asked = time.Now(); !well {
			h.wellSince = time.Time{}
		} else if h.wellSince.IsZero() || age > 3*returnCheck*time.Second {
			h.wellSince = h.asked
		}
	}
	return !h.wellSince.IsZero()
}

// wellFor returns for how long an RDMA rail has answered every probe.
func (r *Resumer) wellFor(ctx context.Context, on rail) time.Duration {
	if !r.answers(ctx, on, returnCheck*time.Second/2) {
		return 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if since := r.healthOf(on).wellSince; !since.IsZero() {
		return time.Since(since)
	}
	return 0
}

// dial makes a successor of c on its rail i. The caller does not hold c's lock.
func (r *Resumer) dial(ctx context.Context, c *conn, i int, wait time.Duration) (_ *successor, err error) {
	on, queued := c.resume.rails[i], time.Now()
	select {
	case r.dials <- struct{}{}:
		defer func() { <-r.dials }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	r.mu.Lock()
	h := r.healthOf(on)
	failed := h.failed.After(queued)
	r.mu.Unlock()
	if failed {
		return nil, context.DeadlineExceeded // another connection has just found that out
	}
	s, err := r.connect(ctx, c, i, wait)
	if reason := report.ReasonOf(err); ctx.Err() == nil && (reason == report.Timeout || errors.Is(err, context.DeadlineExceeded)) {
		r.mu.Lock()
		defer r.mu.Unlock()
		h.failed, h.wellSince = time.Now(), time.Time{}
	}
	return s, err
}

func (r *Resumer) connect(ctx context.Context, c *conn, i int, wait time.Duration) (*successor, error) {
	on := c.resume.rails[i]
	engine, to := on.Engine, netip.AddrPortFrom(on.Remote, on.port)
	// The wait bounds only the peer's answers, and not the work of the local device.
	o := rdma.DialOptions{Local: netip.AddrPortFrom(on.Local, 0), FallbackDelay: wait, Resume: true}
	var through *sharedTunnel
	if on.tcp {
		var err error
		if through, err = r.tunnelTo(ctx, c, to); err != nil {
			return nil, err
		}
		engine, to, o.FallbackDelay = through.Engine, tunnel.Remote, lastAttempt
	}
	l, _, err := engine.Dial(ctx, resumeProtocol{c: c, rail: i}, to, o)
	if err != nil {
		through.release()
		return nil, err
	}
	s := l.(*successor)
	c.Lock()
	defer c.Unlock()
	if s.tunnel = through; s.ended {
		through.release()
	}
	return s, nil
}

// A sharedTunnel is a dialer's tunnel to one listener. Resumer.mu guards it.
type sharedTunnel struct {
	*tunnel.Tunnel // nil until it is open
	resumer        *Resumer
	to             netip.AddrPort
	opened         chan struct{} // closed when the attempt to open it has ended
	users          int
	timer          *time.Timer
	closed         bool
}

// tunnelTo returns a working tunnel with one more user. c's ticket opens a new one.
func (r *Resumer) tunnelTo(ctx context.Context, c *conn, to netip.AddrPort) (*sharedTunnel, error) {
	r.mu.Lock()
	t := r.tunnels[to]
	if t != nil && t.Tunnel != nil {
		select {
		case <-t.Broken():
			t.closeLocked()
			t = nil
		default:
		}
	}
	opens := t == nil
	if opens {
		t = &sharedTunnel{resumer: r, to: to, opened: make(chan struct{})}
		r.tunnels[to] = t
	}
	t.users++
	r.mu.Unlock()

	if opens {
		if err := t.open(ctx, c); err != nil {
			return nil, err
		}
	}
	select {
	case <-t.opened:
	case <-ctx.Done():
		t.release()
		return nil, ctx.Err()
	}
	if t.Tunnel == nil {
		return nil, errors.New("the tunnel that another connection dialed did not open")
	}
	return t, nil
}

func (t *sharedTunnel) open(ctx context.Context, c *conn) error {
	defer close(t.opened)
	c.Lock()
	state, r := &c.resume, t.resumer
	state.epoch++
	hello := resumeGreeting{receives: minDepth, mtu: minMTU, number: state.ticket.number, epoch: state.epoch}.encode(&state.ticket, macRequest)
	c.Unlock()
	ctx, cancel := context.WithTimeout(ctx, 2*lastAttempt) // lets TCP repeat a lost SYN
	defer cancel()
	opened, err := r.config.Network.Open(ctx, t.to, hello, r.config.Engine)
	r.mu.Lock()
	defer r.mu.Unlock()
	if t.Tunnel = opened; err != nil {
		t.closeLocked()
	}
	return err
}

// release takes a user away. t may be nil.
func (t *sharedTunnel) release() {
	if t == nil {
		return
	}
	r := t.resumer
	r.mu.Lock()
	defer r.mu.Unlock()
	if t.users--; t.users > 0 || t.closed {
		return
	}
	if t.timer != nil {
		t.timer.Stop()
	}
	t.timer = time.AfterFunc(tunnelLinger, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if t.users == 0 {
			t.closeLocked()
		}
	})
}

func (t *sharedTunnel) closeLocked() {
	if t.closed {
		return
	}
	t.closed = true
	delete(t.resumer.tunnels, t.to)
	if t.Tunnel != nil {
		t.resumer.tasks.Go(t.Close)
	}
}
