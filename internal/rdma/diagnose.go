package rdma

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

func unavailable(reason report.Reason, format string, args ...any) *report.Unavailable {
	return &report.Unavailable{Reason: reason, Err: fmt.Errorf(format, args...)}
}

var reasons = []struct {
	err    error
	reason report.Reason
}{
	{verbs.ErrNoLibrary, report.NoLibrary},
	{verbs.ErrNoProvider, report.NoProvider},
	{verbs.ErrNoDevice, report.NoDevice},
	{verbs.ErrNoPermission, report.NoPermission},
	{errors.ErrUnsupported, report.Unsupported},
	{syscall.EADDRINUSE, report.InUse},
	{syscall.ENODEV, report.NoDevice},
	{syscall.EACCES, report.NoPermission},
	{syscall.EPERM, report.NoPermission},
	{syscall.EAGAIN, report.Quota},
	{syscall.ENOMEM, report.Resources},
	{syscall.EMFILE, report.Resources},
	{syscall.ENFILE, report.Resources},
	{syscall.ENOSPC, report.Resources},
}

// classify gives an error of set-up its reason.
func classify(err error) *report.Unavailable {
	if u, ok := errors.AsType[*report.Unavailable](err); ok {
		return &report.Unavailable{Reason: u.Reason, Err: err}
	}
	if _, ok := errors.AsType[*quota.LimitError](err); ok {
		return &report.Unavailable{Reason: report.Quota, Err: err}
	}
	for _, r := range reasons {
		if errors.Is(err, r.err) {
			return &report.Unavailable{Reason: r.reason, Err: err}
		}
	}
	return &report.Unavailable{Reason: report.Failed, Err: err}
}

// explainRejection says why the other host did not take a request.
func explainRejection(protocol Protocol, event *verbs.CMEvent) *report.Unavailable {
	if event.Type != verbs.Rejected {
		if event.Type == verbs.Unreachable || event.Status == -int(syscall.ETIMEDOUT) {
			return errUnanswered
		}
		return unavailable(report.Failed, "the handshake broke off with status %d: %w", event.Status, syscall.ECONNRESET)
	}
	if why := protocol.ExplainRefusal(event.Params.Private); why != nil {
		return why
	}
	switch {
	case event.Status == verbs.RejectNoListener || event.Status == -int(syscall.ECONNREFUSED):
		return unavailable(report.NoListener, "nobody listens there over RDMA: %w", syscall.ECONNREFUSED)
	case event.Status == verbs.RejectBadMTU:
		return unavailable(report.Incompatible,
			"the peer's port has a smaller MTU; give both interfaces the same one: %w", syscall.ECONNREFUSED)
	case event.Status == verbs.RejectApplication:
		return unavailable(report.Incompatible,
			"the listener refused, and is closing or does not speak the dialer's protocol: %w", syscall.ECONNREFUSED)
	}
	return unavailable(report.Refused, "the peer's connection manager refused with reason %d: %w",
		event.Status, syscall.ECONNREFUSED)
}

var errUnanswered = unavailable(report.Timeout,
	"no answer over RDMA; check that the peer has an RDMA device on that address and that the fabric passes its traffic: %w",
	syscall.ETIMEDOUT)

// explainRoute says why the connection manager found no way from local, which
// may be the zero value, to remote. err is all that it said itself.
func (e *Engine) explainRoute(local, remote netip.Addr, err error) *report.Unavailable {
	c := e.listDevices(true)
	if c.err != nil {
		return c.err
	}
	if only := c.devices[0]; only.UserSpace {
		if len(only.Ports) > 0 && !only.Ports[0].Active {
			return portDown(only.Name, only.Ports[0].Number)
		}
	} else {
		if !local.IsValid() || local.IsUnspecified() {
			local = sourceFor(remote)
		}
		if nic, ok := hostaddr.InterfaceOf(local); ok {
			if u := explainInterface(c.devices, nic.Name, e.routeOf(local), err); u != nil {
				return u
			}
		}
	}
	if errors.Is(err, syscall.ETIMEDOUT) {
		return unavailable(report.Timeout, "no answer while resolving the address; check the peer and the cable: %w", err)
	}
	return unavailable(report.NoRoute, "no RDMA route; check the address, and the routes with ip route get: %w", err)
}

// routeOf asks the connection manager which port a local address is on. A port
// names one interface, but also serves the VLANs, bonds and partitions above it.
func (e *Engine) routeOf(local netip.Addr) (route verbs.Route) {
	e.use(1)
	defer e.use(-1)
	id, err := e.createID(func(verbs.CMEvent) {})
	if err != nil {
		return route
	}
	defer e.closeID(id)
	if id.Bind(netip.AddrPortFrom(local, 0), false) == nil {
		route, _ = id.Route() // fails for a device that this process cannot use
	}
	return route
}

// explainInterface returns nil if nic, which is on the port of route if that is
// known, can carry RDMA.
func explainInterface(devices []verbs.DeviceInfo, nic string, route verbs.Route, err error) *report.Unavailable {
	for _, info := range devices {
		for _, port := range info.Ports {
			if port.Interface != nic && (info.Name != route.Device || port.Number != route.Port) {
				continue
			}
			if !port.Active {
				return portDown(info.Name, port.Number)
			}
			return nil
		}
	}
	return unavailable(report.NoRoute,
		"no RDMA route: the address is reached through %s, which has no RDMA device; use an address on the fabric: %w", nic, err)
}

func portDown(device string, port uint8) *report.Unavailable {
	return unavailable(report.PortDown, "%s port %d is down; check its cable and its switch: %w", device, port, syscall.ENETDOWN)
}

// sourceFor asks the routing table which address reaches remote. Connecting a
// UDP socket sends nothing.
func sourceFor(remote netip.Addr) netip.Addr {
	socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(remote, 9)))
	if err != nil {
		return netip.Addr{}
	}
	defer socket.Close()
	return socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}
