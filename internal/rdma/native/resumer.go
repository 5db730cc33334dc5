package native

import (
	"context"
	"crypto/rand"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/report"
)

// portLinger is how long a port for resuming stays open after its last connection.
const portLinger = time.Second

// ResumeConfig is a Resumer's settings.
type ResumeConfig struct {
	// Engine has the settings of the Node's engine, which tunnels copy.
	Engine rdma.Config
	// Port is the port for resuming, over RDMA and over TCP. 0 picks free ones.
	Port uint16
	// Rails, if set, names other RDMA addresses than the dialed one.
	Rails Rails
	// Network carries tunnels. The zero value is tunnel.TCP.
	Network tunnel.Network
}

// A Resumer is what the connections of one Node share in order to resume: the
// ports that take resumes, the tunnels, and what is known of each rail.
type Resumer struct {
	config  ResumeConfig
	timeout time.Duration
	dials   chan struct{} // holds a token for each resume that is being dialed
	tasks   sync.WaitGroup
	spreads atomic.Uint32 // counts the dialed connections that have a choice of rails

	opening sync.Mutex // held while a port is opened or closed, and taken before mu
	ports   map[portKey]*port
	closed  bool

	mu       sync.Mutex // taken after a connection's lock
	accepted map[uint64]*conn
	requests map[netip.Addr]time.Time // the last good one from each dialer's first address
	health   map[rail]*health
	tunnels  map[netip.AddrPort]*sharedTunnel
}

// NewResumer returns a Resumer. It opens and starts nothing.
func NewResumer(config ResumeConfig) *Resumer {
	if config.Network.Dial == nil {
		config.Network = tunnel.TCP
	}
	return &Resumer{
		config: config, timeout: config.Engine.PeerTimeout, dials: make(chan struct{}, maxDials),
		ports: map[portKey]*port{}, accepted: map[uint64]*conn{}, requests: map[netip.Addr]time.Time{},
		health: map[rail]*health{}, tunnels: map[netip.AddrPort]*sharedTunnel{},
	}
}

// Close closes the ports and the tunnels. The connections have been reset, and
// the engines are closed next.
func (r *Resumer) Close() {
	r.opening.Lock()
	r.closed = true
	for key, p := range r.ports {
		delete(r.ports, key)
		p.close()
	}
	r.opening.Unlock()
	r.mu.Lock()
	for _, t := range r.tunnels {
		t.closeLocked()
	}
	r.mu.Unlock()
	r.tasks.Wait()
}

func (r *Resumer) emit(event report.Event) {
	if r.config.Engine.Report != nil {
		r.config.Engine.Report(event)
	}
}

// A portKey names a port for resuming. engine is nil for TCP.
type portKey struct {
	engine *rdma.Engine
	addr   netip.Addr
}

// A port takes resumes on one address, for as long as a connection may need it.
// It is apart from the user's listener, which connections outlive.
type port struct {
	number uint16
	close  func()
	users  int // guarded by Resumer.mu, like timer
	timer  *time.Timer
}

// issue makes the ticket of a connection that is being accepted on ep, and opens
// the ports that it names. The connection calls release when it has ended. issue
// returns no release if the connection cannot be resumed.
func (r *Resumer) issue(ep *rdma.Endpoint, tcp bool) (t ticket, release func()) {
	local := ep.Route().Local.Addr()
	var held []*port
	open := func(engine *rdma.Engine, addr netip.Addr) uint16 {
		p := r.openPort(portKey{engine, addr})
		if p == nil {
			return 0
		}
		held = append(held, p)
		return p.number
	}
	if t.port = open(ep.Engine(), local); t.port == 0 {
		return t, nil
	}
	if tcp {
		t.tcpPort = open(nil, local)
	}
	if r.config.Rails != nil {
		for _, route := range r.config.Rails.Offer(local) {
			if len(t.rails) == maxRails {
				break
			}
			if number := open(route.engineOr(ep.Engine()), route.Local); number != 0 {
				t.rails = append(t.rails, netip.AddrPortFrom(route.Local, number))
			}
		}
	}
	var random [8]byte
	rand.Read(random[:])
	rand.Read(t.secret[:])
	t.number = order.Uint64(random[:])
	return t, sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, p := range held {
			if p.users--; p.users == 0 {
				p.timer.Reset(portLinger)
			}
		}
	})
}

// openPort returns the port for key with one more user, or nil if it cannot be opened.
func (r *Resumer) openPort(key portKey) *port {
	r.opening.Lock()
	defer r.opening.Unlock()
	p := r.ports[key]
	if p == nil && !r.closed {
		var err error
		if p, err = r.listen(key); err != nil {
			r.emit(report.Event{Kind: report.EventFabric, Addr: key.addr.String(), Detail: "a port for resuming cannot be opened", Err: err})
			return nil
		}
		r.ports[key] = p
		p.timer = time.AfterFunc(portLinger, func() { r.closeIfUnused(key, p) })
	}
	if p != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		p.users++
	}
	return p
}

func (r *Resumer) closeIfUnused(key portKey, p *port) {
	r.opening.Lock()
	defer r.opening.Unlock()
	r.mu.Lock()
	unused := p.users == 0
	r.mu.Unlock()
	if unused && r.ports[key] == p {
		delete(r.ports, key)
		p.close()
	}
}

func (r *Resumer) listen(key portKey) (*port, error) {
	at := netip.AddrPortFrom(key.addr, r.config.Port)
	if key.engine != nil {
		l := r.listenOn(key.engine, at, false)
		if err := l.Live(); err != nil {
			l.Close()
			return nil, err
		}
		// Closing may wait for endpoints in set-up, which may be waiting for opening.
		return &port{number: l.Addr().Port(), close: func() { r.tasks.Go(l.Close) }}, nil
	}
	l, err := r.config.Network.Listen(at)
	if err != nil {
		return nil, err
	}
	bound, _ := netip.ParseAddrPort(l.Addr().String()) // a TCP address always parses
	ctx, cancel := context.WithCancel(context.Background())
	r.tasks.Go(func() {
		tunnel.Serve(ctx, l, r.config.Engine,
			func(hello []byte) bool {
				c, stripe := r.admit(hello)
				return c != nil && !stripe
			},
			func(e *rdma.Engine) *rdma.Listener { return r.listenOn(e, tunnel.Remote, true) })
	})
	return &port{number: bound.Port(), close: cancel}, nil
}

func (r *Resumer) listenOn(e *rdma.Engine, at netip.AddrPort, tcp bool) *rdma.Listener {
	return e.Listen(nil, at, rdma.ListenOptions{Resume: func(private []byte) (rdma.Protocol, error) {
		c, stripe := r.admit(private)
		if c == nil || stripe && tcp {
			return resumeProtocol{}, errUnknownConnection
		}
		if stripe {
			return stripeProtocol{c: c}, nil
		}
		c.Lock()
		defer c.Unlock()
		if tcp && c.resume.noTCP {
			return resumeProtocol{c: c}, errStaysDirect
		}
		return resumeProtocol{c: c}, nil
	}})
}

// admit returns the connection that a request proves the right to resume, or with
// stripe to add a stripe to. Otherwise it returns nil. No request is good twice.
func (r *Resumer) admit(request []byte) (_ *conn, stripe bool) {
	g, err := parseResumeGreeting(request)
	if err != nil {
		return nil, false
	}
	r.mu.Lock()
	c := r.accepted[g.number]
	r.mu.Unlock()
	if c == nil {
		return nil, false
	}
	c.Lock()
	defer c.Unlock()
	state, latest := &c.resume, &c.resume.epoch
	if stripe = g.place&placeStripe != 0; stripe {
		latest = &c.striping.number
	}
	if !state.ticket.signed(macRequest, request[:requestSize]) || g.epoch <= *latest || state.err != nil || !c.committed || stripe && !c.railsAgreed {
		return nil, false
	}
	if *latest = g.epoch; stripe {
		return c, true
	}
	state.hungUp = false
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.requests) >= maxRemembered {
		clear(r.requests)
	}
	r.requests[state.origin.Remote] = time.Now()
	return c, false
}

// sinceRequestFrom returns how long ago a dialer at addr last resumed any
// connection. One that has thousands needs a while to reach them all.
func (r *Resumer) sinceRequestFrom(addr netip.Addr) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Since(r.requests[addr])
}

func (r *Resumer) remember(c *conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.accepted[c.resume.ticket.number] = c
}

// forget takes a connection that has ended out of the Resumer.
func (r *Resumer) forget(c *conn) {
	if !c.dialer {
		r.mu.Lock()
		delete(r.accepted, c.resume.ticket.number)
		r.mu.Unlock()
	}
}
