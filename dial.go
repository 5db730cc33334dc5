package verbline

import (
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/quota"
)

// Dial connects like [net.Dial], on the first allowed path that reaches the listener.
// The network is "tcp", "tcp4", "tcp6" or "unix". It gives the kind of address, and
// does not choose the path. On shared memory and RDMA the result is a *[Conn], and
// otherwise it is package net's own connection.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext is like [Dial], but gives up when ctx ends. Once the connection is made,
// ctx has no effect on it.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// A Dialer holds options for connecting. The zero value works, and its methods
// are safe for concurrent use.
type Dialer struct {
	// Node owns the connection. If it is nil, the [Default] Node does.
	Node *Node
	// Paths replaces the Node's allowed paths, if set.
	Paths []Path
	// Protocol is the protocol to speak over RDMA. The other paths ignore it.
	Protocol Protocol
	// Quota is the group that is charged for the connection. It must be in the same
	// tree as the Node's group, which is the default. Only the fast paths are charged,
	// so a dial that reaches a limit falls back to TCP if Paths allows that.
	Quota *quota.Group
	// Net holds package net's options. Its timeouts, local address and resolver apply
	// on every path. Its Control function sees each address before any path is tried,
	// and may refuse it. Socket options that Control sets affect only TCP.
	Net *net.Dialer
	// FabricAddr, if set, maps the dialled address to the one at which RDMA reaches
	// the same listener. Use it if the RDMA network, or fabric, has addresses of its
	// own. If it returns the zero value, the dial does not try RDMA.
	FabricAddr func(netip.AddrPort) netip.AddrPort
}

// Dial is like the function [Dial].
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is like the function [DialContext]. If every path fails and the last one
// was package net's, it returns package net's error. The reasons for the other paths
// are then reported as events; see [Node.Events].
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	s, err := newScope(network, d.Node, d.Paths, d.Quota)
	if err == nil {
		err = d.Protocol.check()
	}
	if err == nil {
		err = s.node.begin()
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	defer s.node.starting.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.node.draining, cancel)()

	made, err := d.dialInOrder(ctx, s, network, address)
	if err != nil {
		s.node.counts.failedDials.Add(1)
		if s.node.draining.Err() != nil {
			err = &net.OpError{Op: "dial", Net: network, Err: errNodeClosed}
		}
		return nil, err
	}
	s.node.counts.dials[made.path].Add(1)
	if made.socket != nil {
		return made.socket, nil
	}
	config := stream.Config{Network: network, Local: made.local, Remote: made.remote, Redial: d.redial(s, network, made.remote)}
	return s.node.newConn(made.link, made.path, conntable.Dialed, s.tenant, config), nil
}

// dialed is the result of a dial: a link on a fast path, or package net's connection.
type dialed struct {
	path          Path
	link          link.Link
	socket        net.Conn
	local, remote net.Addr
}

// plainDial wraps the result of package net's dial.
func (s scope) plainDial(socket net.Conn, err error) (*dialed, error) {
	if err != nil {
		return nil, err
	}
	return &dialed{path: s.plain, socket: socket, local: socket.LocalAddr(), remote: socket.RemoteAddr()}, nil
}

// dialInOrder tries the paths up to package net's, and then any that follow it.
func (d *Dialer) dialInOrder(ctx context.Context, s scope, network, address string) (*dialed, error) {
	plain := slices.IndexFunc(s.paths, Path.plain)
	if plain < 0 {
		return d.attempt(ctx, s, s.paths, false, network, address)
	}
	later := slices.DeleteFunc(slices.Clone(s.paths[plain:]), Path.plain)
	if len(later) > 0 && d.Net != nil && d.Net.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Net.Timeout)
		defer cancel()
	}
	conn, err := d.attempt(ctx, s, s.paths[:plain], true, network, address)
	if err == nil || len(later) == 0 || ctx.Err() != nil {
		return conn, err
	}
	s.node.passOver(address, pathErrors{newPathError(s.plain, err)})
	return d.attempt(ctx, s, later, false, network, address)
}

func (n *Node) passOver(address string, passed pathErrors) {
	for _, e := range passed {
		n.counts.fallback(e.Path, e.Reason)
		n.table.Fallback(e.Path.String(), string(e.Reason), address, e.Err.Error())
		n.events.publish(Event{Kind: EventFallback, Path: e.Path, Addr: address, Reason: e.Reason, Err: e.Err})
	}
}
