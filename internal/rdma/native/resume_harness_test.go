package native

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// pipes is a TCP network in memory.
type pipes struct {
	mu        sync.Mutex
	listeners map[netip.AddrPort]*pipeListener
	sockets   []net.Conn
	down      bool
}

type pipeListener struct {
	network *pipes
	addr    netip.AddrPort
	conns   chan net.Conn
	closed  chan struct{}
}

func (p *pipes) network() tunnel.Network {
	p.listeners = map[netip.AddrPort]*pipeListener{}
	return tunnel.Network{Dial: p.dial, Listen: p.listen}
}

func (p *pipes) listen(at netip.AddrPort) (net.Listener, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := &pipeListener{p, netip.AddrPortFrom(at.Addr(), 7000), make(chan net.Conn), make(chan struct{})}
	p.listeners[l.addr] = l
	return l, nil
}

func (p *pipes) dial(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
	near, far := net.Pipe()
	p.mu.Lock()
	l, conns := p.listeners[to], chan net.Conn(nil)
	if l != nil && !p.down {
		conns, p.sockets = l.conns, append(p.sockets, near)
	}
	p.mu.Unlock()
	if l == nil {
		return nil, syscall.ECONNREFUSED
	}
	select {
	case conns <- far:
		return near, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// cut breaks every socket, and with down lets no new one through. It returns how many there were.
func (p *pipes) cut(down bool) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, socket := range p.sockets {
		_ = socket.Close()
	}
	n := len(p.sockets)
	p.sockets, p.down = nil, down
	return n
}

func (l *pipeListener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	delete(l.network.listeners, l.addr)
	close(l.closed)
	return nil
}

// A resuming is a World whose connections resume.
type resuming struct {
	*World
	tcp     pipes
	backups [2]Host // a second device of the client and of the server, with rails
}

type resumeOptions struct {
	Options
	tcp, rails bool
}

// backupRail is the Rails of a host with a second device.
type backupRail struct{ Host }

func (b backupRail) Offer(netip.Addr) []Route { return []Route{{Engine: b.Engine, Local: b.Addr}} }

func (b backupRail) Routes(dialed Route, offered []netip.Addr) []Route {
	return []Route{dialed, {Engine: b.Engine, Local: b.Addr, Remote: offered[0]}}
}

func simulateResuming(t *testing.T, o resumeOptions, test func(*testing.T, *resuming)) {
	t.Helper()
	Simulate(t, o.Options, func(t *testing.T, w *World) {
		r := &resuming{World: w}
		network := r.tcp.network()
		for i, h := range []Host{w.Client, w.Server} {
			config := ResumeConfig{Engine: h.Config, Network: network}
			if o.rails {
				r.backups[i] = w.AddHost(simnet.Profile{Name: "soft1"})
				config.Rails = backupRail{r.backups[i]}
			}
			resumer := NewResumer(config)
			t.Cleanup(resumer.Close)
			h.Protocols = []rdma.Protocol{Protocol{Resumer: resumer, TCP: o.tcp}}
		}
		w.Listener = w.Server.ListenAnywhere(t)
		test(t, r)
	})
}

// pair returns a connection whose ends have both seen the other's first frame.
func (r *resuming) pair() (a, b End) {
	a, b = r.Pair()
	Pass(0)
	return a, b
}

// failQueuePairs has a host's device stop all its queue pairs.
func failQueuePairs(h Host) {
	for _, qp := range h.Driver.QPs() {
		h.Driver.Inject(verbs.AsyncEvent{Type: verbs.QPFatal, QP: qp})
	}
}

func moves(e End) int { return e.Link.Info().Stats().Moves }

func wantDevice(t *testing.T, want string, ends ...End) {
	t.Helper()
	for _, e := range ends {
		if got := e.Link.Info().Device; got != want {
			t.Fatalf("the connection is on %s, want %s", got, want)
		}
	}
}

// A channelEnd has a region of its own, and has attached the other end's.
type channelEnd struct {
	*channel.Channel
	end     End
	regions region.Registry
	own     *region.Region
	bytes   []byte
	remote  remote.Part
}

// A channelPair is the dialer's end of a Channel, and then the listener's.
type channelPair [2]channelEnd

func (r *resuming) channels(t *testing.T, regionSize int) *channelPair {
	p := new(channelPair)
	p[0].end, p[1].end = r.pair()
	var made [2]func() error
	for i := range p {
		e := &p[i]
		made[i] = Start(func() (err error) {
			config := channel.Config{MaxMessageSize: 1 << 20, EagerLimit: 4096, MaxFragSize: 64 << 10, Linger: Linger, Bare: e.end.Conn, Regions: &e.regions}
			e.Channel, err = channel.New(t.Context(), e.end.Conn, config)
			return err
		})
	}
	Check(t, errors.Join(made[0](), made[1]()))
	for i := range p {
		e, holder := &p[i], &p[1-i]
		payer := quota.NewRoot()
		Check(t, payer.Register("shm", quota.SharedBytes))
		var err error
		e.own, err = e.regions.New(regionSize, region.ReadWrite, payer)
		Check(t, err)
		t.Cleanup(func() { Check(t, e.own.Close()) })
		handle, err := e.own.Handle(region.ReadWrite)
		Check(t, err)
		e.bytes = e.own.Bytes()
		holder.remote, err = holder.Attach(t.Context(), handle)
		Check(t, err)
	}
	return p
}

// move reads or writes the first bytes of the other end's region, in place in this end's.
func (e *channelEnd) move(ctx context.Context, verb link.Verb, size int) error {
	return remote.Transfer(ctx, e.remote, verb, []remote.Range{{Bytes: e.bytes[:size]}})
}

func (e *channelEnd) add(ctx context.Context, offset int64) error {
	_, err := e.remote.Atomic(ctx, region.Access{Verb: link.FetchAdd, Offset: offset, Operand: 1})
	return err
}
