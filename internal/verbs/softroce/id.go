package softroce

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

type idState uint8

const (
	idIdle idState = iota
	idBound
	idListening
	idAddrResolved
	idRouteResolved
	idREQSent
	idREQReceived
	idREPSent
	idREPReceived
	idEstablished
	idDREQSent
	idDREQReceived
	idEnded
	idRemoved
	idClosed
)

func (s idState) String() string {
	return [...]string{
		"idle", "bound", "listening", "resolved", "routed", "connecting", "requested", "accepting",
		"answered", "connected", "disconnecting", "disconnected by its peer", "finished", "without its device", "closed",
	}[s]
}

// families is a set of IP versions.
type families uint8

const (
	ip4 families = 1 << iota
	ip6
)

func familyOf(addr netip.Addr) families {
	if addr.Is4() {
		return ip4
	}
	return ip6
}

const (
	defaultAckTimeout             = 17
	maxBacklog                    = 4096
	firstEphemeral, lastEphemeral = 32768, 60999
)

// A cmID is one end of a connection, or a listener.
type cmID struct {
	d      *Driver
	cm     *cm
	number uint32 // the local communication ID
	state  idState

	local, remote netip.AddrPort
	bound         families // in which it holds its port
	tos           uint8
	ackTimeout    uint8
	mtu           int

	backlog   int
	unclaimed int   // a listener's requests that NextEvent has not returned
	listener  *cmID // while this is such a request

	connection
}

// do runs a method under the lock, if the ID is in one of the given states or
// none is given.
func (id *cmID) do(what string, method func() error, states ...idState) error {
	id.d.mu.Lock()
	defer id.d.unlock()
	switch {
	case id.state == idClosed:
		return os.ErrClosed
	case id.state == idRemoved:
		return refuse(syscall.ENODEV, "%s: the device is gone", what)
	case len(states) > 0 && !slices.Contains(states, id.state):
		return refuse(syscall.EINVAL, "%s on an ID that is %v", what, id.state)
	}
	return method()
}

func (id *cmID) report(t verbs.CMType, status int, params verbs.ConnParams) {
	id.cm.queue(verbs.CMEvent{Type: t, ID: id, Status: status, Params: params})
}

func (id *cmID) onDevice() bool { return id.local.Addr() == id.d.addr }

func (id *cmID) SetTOS(tos uint8) error {
	return id.do("set the traffic class", func() error {
		id.tos = tos
		return nil
	})
}

func (id *cmID) SetAckTimeout(code uint8) error {
	return id.do("set the ACK timeout", func() error {
		if code > 31 {
			return refuse(syscall.EINVAL, "timer codes go up to 31")
		}
		id.ackTimeout = code
		return nil
	})
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

func (id *cmID) Bind(local netip.AddrPort, v6only bool) error {
	return id.do("bind", func() error { return id.bind(plain(local.Addr()), local.Port(), v6only) }, idIdle)
}

func (id *cmID) bind(addr netip.Addr, port uint16, v6only bool) error {
	d, want := id.d, familyOf(addr)
	switch {
	case addr == netip.IPv6Unspecified() && !v6only:
		want = ip4 | ip6
	case addr.IsUnspecified():
	case addr != d.addr:
		return refuse(syscall.ENODEV, "bind %v: the software device is on %v", addr, d.addr)
	case d.removed:
		return refuse(syscall.ENODEV, "bind %v: the device is gone", addr)
	}
	if port == 0 {
		port = d.agent.freePort()
	}
	if port == 0 || d.agent.holder(port, want) != nil {
		return refuse(syscall.EADDRINUSE, "bind %v", netip.AddrPortFrom(addr, port))
	}
	id.state, id.local, id.bound = idBound, netip.AddrPortFrom(addr, port), want
	d.agent.ports[port] = append(d.agent.ports[port], id)
	return nil
}

func (id *cmID) unbind() {
	ports, port := id.d.agent.ports, id.local.Port()
	if ports[port] = slices.DeleteFunc(ports[port], func(other *cmID) bool { return other == id }); len(ports[port]) == 0 {
		delete(ports, port)
	}
}

func (id *cmID) Listen(backlog int) error {
	return id.do("listen", func() error {
		if id.state == idIdle {
			if err := id.bind(netip.IPv4Unspecified(), 0, false); err != nil {
				return err
			}
		}
		if backlog <= 0 || backlog > maxBacklog {
			backlog = maxBacklog
		}
		id.state, id.backlog = idListening, backlog
		return nil
	}, idIdle, idBound)
}

// ResolveAddr asks only the routing table, so it has no use for a timeout.
func (id *cmID) ResolveAddr(local, remote netip.AddrPort, _ time.Duration) error {
	d, to := id.d, plain(remote.Addr())
	if to.IsUnspecified() {
		to = d.addr
	}
	mtu, unreachable := 0, error(syscall.ENETUNREACH)
	if isUnicast(to) && to.Is4() == d.addr.Is4() {
		mtu, unreachable = d.carrier.Route(to)
	}
	return id.do("resolve an address", func() error {
		switch {
		case d.removed:
			return refuse(syscall.ENODEV, "resolve %v: the device is gone", to)
		case d.portDown:
			return refuse(syscall.ENETUNREACH, "resolve %v: the port is down", to)
		case unreachable != nil:
			return fmt.Errorf("%s on %v cannot reach %v: %w", DeviceName, d.addr, to, unreachable)
		}
		if id.state == idIdle {
			from := plain(local.Addr())
			if !from.IsValid() || from.IsUnspecified() {
				from = d.addr
			}
			if err := id.bind(from, local.Port(), false); err != nil {
				return err
			}
		}
		id.local, id.remote = netip.AddrPortFrom(d.addr, id.local.Port()), netip.AddrPortFrom(to, remote.Port())
		id.state, id.mtu = idAddrResolved, min(mtu, d.profile.MTU)
		id.report(verbs.AddrResolved, 0, verbs.ConnParams{})
		return nil
	}, idIdle, idBound)
}

func (id *cmID) ResolveRoute(time.Duration) error {
	return id.do("resolve a route", func() error {
		id.state = idRouteResolved
		id.report(verbs.RouteResolved, 0, verbs.ConnParams{})
		return nil
	}, idAddrResolved)
}

func (id *cmID) Route() (route verbs.Route, err error) {
	err = id.do("query the route", func() error {
		route.Local, route.Remote = id.local, id.remote
		if id.onDevice() {
			route.Device, route.Port = id.d.name, portNumber
		}
		return nil
	})
	return route, err
}

func (id *cmID) Close() error {
	id.d.mu.Lock()
	defer id.d.unlock()
	if id.state == idClosed {
		return os.ErrClosed
	}
	id.close()
	return nil
}

// close tells the peer once, and like the kernel does not wait for an answer.
func (id *cmID) close() {
	a := &id.d.agent
	switch id.state {
	case idREQSent, idREQReceived, idREPSent, idREPReceived:
		id.withdraw()
	case idEstablished:
		id.send(&wire.Message{Kind: wire.DREQ, QP: id.peerQP})
	case idDREQReceived:
		id.send(&wire.Message{Kind: wire.DREP})
	}
	id.end(idClosed)
	id.unbind()
	delete(a.ids, id.number)
	id.d.hooks.Release(Object{Kind: ID})
	if id.unclaimed > 0 {
		for _, request := range a.ids {
			if request.listener == id {
				request.close()
			}
		}
	}
}
