package verbline

import (
	"context"
	"errors"
	"net"
	"net/http/httptrace"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/shm"
)

var (
	errConnected       = errors.New("connected on a fast path")
	errNoFabricAddress = &report.Unavailable{Reason: report.NoRoute, Err: errors.New("Dialer.FabricAddr gives no fabric address")}
)

// An attempt tries the fast paths from inside a net.Dialer's Control function,
// just before that would connect. So names, address order, Happy Eyeballs and
// the division of the deadline are package net's, on every path.
type attempt struct {
	scope
	dialer  *Dialer
	fast    []Path
	orPlain bool
	network string
	stop    context.CancelFunc // ends package net's dial

	running sync.WaitGroup // Add is under mu
	mu      sync.Mutex
	over    bool
	won     *dialed
	passed  []passage
}

// A passage is the paths that were passed over for one address.
type passage struct {
	address string
	why     pathErrors
}

func (d *Dialer) attempt(ctx context.Context, s scope, fast []Path, orPlain bool, network, address string) (*dialed, error) {
	var nd net.Dialer
	if d.Net != nil {
		nd = *d.Net
	}
	if len(fast) == 0 {
		return s.plainDial(nd.DialContext(ctx, network, address))
	}
	a := &attempt{scope: s, dialer: d, fast: fast, orPlain: orPlain, network: network}
	ctx, a.stop = context.WithCancel(ctx)
	conn, err := s.plainDial(a.run(ctx, nd, address))

	a.mu.Lock()
	a.over = true
	a.mu.Unlock()
	a.stop()
	a.running.Wait() // for the other address family
	if a.won != nil {
		if conn != nil {
			_ = conn.socket.Close()
		}
		conn, err = a.won, nil
	}
	if len(a.passed) > 0 {
		// The last address is the one that connected, or that was given up last.
		last := a.passed[len(a.passed)-1]
		if conn != nil && a.won == nil {
			for _, p := range a.passed {
				if p.address == conn.remote.String() {
					last = p
				}
			}
		}
		s.node.passOver(last.address, last.why)
	}
	return conn, err
}

// run makes package net's dial, with the fast paths ahead of each connect. Package net
// opens a socket before it calls a Control function, which is a good part of a shared-memory
// dial's cost. So where it has nothing to resolve or to report, the fast paths go first.
func (a *attempt) run(ctx context.Context, nd net.Dialer, address string) (net.Conn, error) {
	to, literal := literalAddress(a.network, address)
	if !literal || nd.Control != nil || nd.ControlContext != nil || nd.LocalAddr != nil || nd.Cancel != nil || //nolint:staticcheck // users may still set Cancel
		!nd.Deadline.IsZero() || nd.Timeout < 0 || httptrace.ContextClientTrace(ctx) != nil || ctx.Err() != nil {
		nd.ControlContext = a.control
		return nd.DialContext(traceFastPaths(ctx), a.network, address)
	}
	if nd.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, nd.Timeout)
		defer cancel()
	}
	if err := a.control(ctx, a.network, to.String(), nil); err != nil {
		return nil, &net.OpError{Op: "dial", Net: a.network, Addr: net.TCPAddrFromAddrPort(to), Err: err}
	}
	return nd.DialContext(ctx, a.network, address)
}

// literalAddress reports whether package net would dial address as it stands.
func literalAddress(network, address string) (netip.AddrPort, bool) {
	to, err := netip.ParseAddrPort(address)
	ip := to.Addr()
	fits := network == "tcp" || network == "tcp4" && ip.Is4() || network == "tcp6" && ip.Is6()
	return to, err == nil && fits && !ip.IsUnspecified() && !ip.Is4In6() && ip.Zone() == ""
}

// control returns nil to let package net connect.
func (a *attempt) control(ctx context.Context, network, address string, socket syscall.RawConn) error {
	a.mu.Lock()
	if a.over {
		a.mu.Unlock()
		return context.Canceled
	}
	a.running.Add(1)
	defer a.running.Done()
	a.mu.Unlock()

	var barred error
	if nd := a.dialer.Net; nd != nil && (nd.ControlContext != nil || nd.Control != nil) {
		if err := userControl(ctx, nd, network, address, socket); err != nil {
			return err
		}
		if boundToDevice(socket) {
			barred = errBoundToDevice
		}
	}
	var conn *dialed
	var why pathErrors
	for i, path := range a.fast {
		err := barred
		if err == nil {
			conn, err = a.dial(ctx, path, network, address, a.orPlain || i+1 < len(a.fast))
		}
		if err == nil {
			break
		}
		if why = append(why, newPathError(path, err)); ctx.Err() != nil {
			break
		}
	}
	return a.settle(passage{address, why}, conn)
}

func userControl(ctx context.Context, nd *net.Dialer, network, address string, socket syscall.RawConn) error {
	if nd.ControlContext != nil {
		return nd.ControlContext(ctx, network, address, socket)
	}
	return nd.Control(network, address, socket)
}

// settle records the outcome for one address. The first connection wins.
func (a *attempt) settle(p passage, conn *dialed) error {
	a.mu.Lock()
	late := a.over
	if !late {
		a.passed = append(a.passed, p)
		a.won, a.over = conn, conn != nil
	}
	a.mu.Unlock()
	switch {
	case late && conn != nil:
		link.Discard(conn.link)
		return context.Canceled
	case late:
		return context.Canceled
	case conn != nil:
		a.stop()
		return errConnected
	case a.orPlain:
		return nil
	}
	return p.why
}

func (a *attempt) dial(ctx context.Context, path Path, network, address string, more bool) (*dialed, error) {
	var wait time.Duration
	if more {
		wait = a.node.config.FallbackDelay
		if deadline, ok := ctx.Deadline(); ok {
			wait = max(1, min(wait, time.Until(deadline)/2))
		}
	}
	var local net.Addr
	if a.dialer.Net != nil {
		local = a.dialer.Net.LocalAddr
	}
	if a.plain == PathUnix {
		return a.dialUnix(ctx, path, local, address, wait)
	}
	to, err := destination(network, address)
	if err != nil {
		return nil, err
	}
	var from netip.AddrPort
	if local, ok := local.(*net.TCPAddr); ok {
		from = addrPort(local)
	}
	var l link.Link
	var addrs link.Addrs
	if path == PathSHM {
		l, addrs, err = a.node.shm.Dial(ctx, from, shm.Address{TCP: to}, a.tenant, wait)
	} else {
		l, addrs, err = a.dialFabric(ctx, from, to, wait)
	}
	if err != nil {
		return nil, err
	}
	return &dialed{link: l, path: path, local: net.TCPAddrFromAddrPort(addrs.Local), remote: net.TCPAddrFromAddrPort(to)}, nil
}

func (a *attempt) dialFabric(ctx context.Context, from, to netip.AddrPort, wait time.Duration) (link.Link, link.Addrs, error) {
	if hook := a.dialer.FabricAddr; hook != nil {
		mapped := hook(to)
		if !mapped.IsValid() {
			return nil, link.Addrs{}, errNoFabricAddress
		}
		if mapped = netip.AddrPortFrom(mapped.Addr().Unmap(), mapped.Port()); mapped != to {
			from, to = netip.AddrPort{}, mapped // the local address is on the other network
		}
	}
	return a.node.fabric.engine.Dial(ctx, a.withResume(protocols[a.dialer.Protocol].wire), to, rdma.DialOptions{Local: from, Tenant: a.tenant, FallbackDelay: wait, IWARP: a.allowsIWARP()})
}

func (a *attempt) dialUnix(ctx context.Context, path Path, local net.Addr, address string, wait time.Duration) (*dialed, error) {
	if path != PathSHM {
		return nil, errNoUnixFabric
	}
	if local != nil {
		return nil, unsupported("the listener would not see the dialer's local socket name")
	}
	l, _, err := a.node.shm.Dial(ctx, netip.AddrPort{}, shm.Address{Unix: address}, a.tenant, wait)
	if err != nil {
		return nil, err
	}
	return &dialed{link: l, path: path, local: unnamedSocket(), remote: &net.UnixAddr{Net: "unix", Name: address}}, nil
}

// unnamedSocket is how package net shows a Unix dialer on Linux.
func unnamedSocket() net.Addr { return &net.UnixAddr{Net: "unix", Name: "@"} }

// destination reads the address that package net is about to connect to. No
// host, or an unspecified one, means this host.
func destination(network, address string) (netip.AddrPort, error) {
	if strings.HasPrefix(address, ":") {
		address = "0.0.0.0" + address
	}
	to, err := netip.ParseAddrPort(address)
	ip := to.Addr().Unmap()
	switch {
	case !ip.IsUnspecified():
	case network == "tcp6":
		ip = netip.IPv6Loopback()
	default:
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrPortFrom(ip, to.Port()), err
}

func addrPort(addr *net.TCPAddr) netip.AddrPort {
	at := addr.AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}
