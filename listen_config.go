package verbline

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/shm"
	"github.com/verbline/verbline/quota"
)

// Listen listens like [net.Listen], on every allowed path at once. The network is
// "tcp", "tcp4", "tcp6" or "unix". The result is a *[Listener].
//
// If the allowed paths include PathTCP, as they do by default, Listen succeeds
// whenever net.Listen would. A fast path that cannot listen yet keeps trying in the
// background; see [Listener.Paths]. Without PathTCP, Listen fails unless at least one
// fast path works.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// A ListenConfig holds options for listening. The zero value works.
type ListenConfig struct {
	// Node owns the listener and its connections. If it is nil, the [Default] Node
	// does.
	Node *Node
	// Paths replaces the Node's allowed paths, if set.
	Paths []Path
	// Protocols are the protocols to serve over RDMA, all on the same port. The
	// default is ProtocolVerbline alone. The other paths ignore them.
	Protocols []Protocol
	// Quota is the group that is charged for accepted connections. It must be in the
	// same tree as the Node's group, which is the default. Only the fast paths are
	// charged.
	Quota *quota.Group
	// Net holds package net's options, for the TCP or Unix socket.
	Net *net.ListenConfig
}

// Listen is like the function [Listen]. Once it has returned, ctx has no effect on the
// listener.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	attempts := 1
	if _, port, err := net.SplitHostPort(address); network != "unix" && (address == "" || err == nil && (port == "" || port == "0")) {
		attempts = freePortAttempts
	}
	return lc.start(network, attempts, func(l *listener) error {
		config := lc.Net
		if config == nil {
			config = new(net.ListenConfig)
		}
		if !slices.ContainsFunc(l.paths, Path.plain) && l.plain == PathTCP {
			return l.listenWithoutTCP(address)
		}
		plain, err := config.Listen(ctx, network, address)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(l.paths, Path.plain) {
			l.listenBeside(plain.(socket))
			return nil
		}
		return l.listenBesideClosed(plain.(*net.UnixListener))
	})
}

// Adopt adds the fast paths to an existing *net.TCPListener or *net.UnixListener, such
// as one from socket activation. If Adopt succeeds, the result owns plain, so use and
// close only the result. It accepts plain's connections even if Paths does not include
// PathTCP.
//
// Adopt refuses any other type of listener, because the fast paths would bypass
// whatever a wrapper does. Put TLS, filters and limits around the result instead.
func (lc *ListenConfig) Adopt(plain net.Listener) (net.Listener, error) {
	return lc.start(plain.Addr().Network(), 1, func(l *listener) error {
		switch plain.(type) {
		case *net.TCPListener, *net.UnixListener:
			l.listenBeside(plain.(socket))
			return nil
		}
		return l.opError("listen", fmt.Errorf("cannot adopt a %T, which the fast paths would bypass; adopt the listener inside it, and wrap the result", plain))
	})
}

// freePortAttempts is how many ports a listener on port 0 tries. RDMA has ports of its
// own, so the one that TCP picks may be taken there, by a dialer or for resuming.
const freePortAttempts = 4

func (lc *ListenConfig) start(network string, attempts int, listen func(*listener) error) (net.Listener, error) {
	s, err := newScope(network, lc.Node, lc.Paths, lc.Quota)
	if err == nil {
		s.served, err = wireProtocols(lc.Protocols)
	}
	if err == nil {
		err = s.node.begin()
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	defer s.node.starting.Done()
	s.paths = slices.Clone(s.paths)
	for ; ; attempts-- {
		l := &listener{scope: s, network: network, closed: make(chan struct{})}
		switch err := listen(l); {
		case attempts > 1 && l.rdmaPortTaken:
			_ = l.close()
		case err != nil:
			return nil, err
		default:
			return l.publish(), nil
		}
	}
}

// listenBeside starts the fast paths at the address of package net's listener.
func (l *listener) listenBeside(plain socket) {
	l.addr = plain.Addr()
	var at shm.Address
	if tcp, ok := l.addr.(*net.TCPAddr); ok {
		at.TCP = addrPort(tcp)
		if !at.TCP.Addr().IsValid() {
			at.TCP = netip.AddrPortFrom(netip.IPv4Unspecified(), at.TCP.Port())
		}
	} else {
		at.Unix = l.addr.String()
	}
	var barred error
	if raw, err := plain.SyscallConn(); err == nil {
		at.V6Only = at.TCP.Addr() == netip.IPv6Unspecified() && onlyIPv6(raw)
		at.ReusePort = at.Unix == "" && reusesPort(raw)
		switch {
		case at.Unix == "" && boundToDevice(raw):
			barred = errBoundToDevice
		case (at.Unix == "" || at.Unix[0] == '@') && inOtherNamespace(raw): // a socket's file is in no network namespace
			barred = errOtherNamespace
		}
	}
	l.listenFast(at, barred)
	l.socket = newSocketListener(plain, l)
}

// listenBesideClosed keeps only the file of a Unix listener, whose permissions
// decide who may share memory.
func (l *listener) listenBesideClosed(plain *net.UnixListener) error {
	l.addr = plain.Addr()
	name := l.addr.String()
	l.listenFast(shm.Address{Unix: name}, nil)
	why := l.whyDown()
	plain.SetUnlinkOnClose(why != nil)
	_ = plain.Close()
	if why != nil {
		l.closeFast()
		return l.opError("listen", why)
	}
	if name[0] != '@' {
		l.afterClose = func() {
			if !l.keepFile.Load() {
				_ = os.Remove(name)
			}
		}
	}
	return nil
}

// listenWithoutTCP keeps the TCP port bound, though not listening. Otherwise
// another server could take it, and its clients would come here.
func (l *listener) listenWithoutTCP(address string) error {
	addr, err := net.ResolveTCPAddr(l.network, address)
	if err != nil {
		return l.opError("listen", err)
	}
	wildcard := addr.IP == nil || addr.IP.IsUnspecified()
	if wildcard {
		if addr.IP = net.IPv6unspecified; l.network == "tcp4" {
			addr.IP = net.IPv4zero
		}
	}
	l.addr = addr
	v6only := wildcard && l.network == "tcp6"
	release, err := reservePort(addr, v6only)
	if wildcard && l.network == "tcp" && errors.Is(err, syscall.EAFNOSUPPORT) {
		addr.IP = net.IPv4zero
		release, err = reservePort(addr, false)
	}
	if err != nil {
		return l.opError("listen", err)
	}
	if l.afterClose = release; !slices.Contains(l.paths, PathSHM) {
		l.afterClose = nil
		release() // iWARP needs the TCP port itself
	}
	l.listenFast(shm.Address{TCP: addrPort(addr), V6Only: v6only}, nil)
	if why := l.whyDown(); why != nil {
		_ = l.close()
		return l.opError("listen", why)
	}
	return nil
}

func (l *listener) listenFast(at shm.Address, barred error) {
	for _, path := range l.paths {
		switch f := &l.fast[path]; {
		case path.plain():
		case barred != nil:
			f.barred = barred
		case path == PathSHM:
			f.Listener = l.node.shm.Listen(at, l.tenant)
		case at.Unix != "":
			f.barred = errNoUnixFabric
		default:
			served := slices.Clone(l.served)
			for i, p := range served {
				served[i] = l.withResume(p)
			}
			f.Listener = l.node.fabric.engine.Listen(served, at.TCP,
				rdma.ListenOptions{V6Only: at.V6Only, Tenant: l.tenant, IWARP: l.allowsIWARP()})
			l.rdmaPortTaken = errors.Is(f.Live(), syscall.EADDRINUSE)
		}
	}
}

// whyDown returns each path's failure, or nil if one is live.
func (l *listener) whyDown() (why pathErrors) {
	for _, s := range l.status() {
		if s.Live {
			return nil
		}
		why = append(why, &PathError{Path: s.Path, Reason: s.Reason, Err: s.Err})
	}
	return why
}
