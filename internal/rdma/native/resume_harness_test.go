package native

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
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

// failQPs has a host's device stop all its queue pairs.
func failQPs(h Host) {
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
