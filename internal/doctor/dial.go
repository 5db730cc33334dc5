package doctor

import (
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/verbs"
)

// examineDial dials as a program would, and says why each other path was not taken.
func (e *exam) examineDial(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, e.options.Timeout)
	defer cancel()
	feed := e.node.Events()
	conn, err := (&verbline.Dialer{Node: e.node}).DialContext(ctx, e.options.Network, e.options.Address)
	feed.Close()

	d := &Dial{Address: e.options.Address, Passed: []Passed{}}
	e.Dial = d
	if err != nil {
		d.Error = err.Error()
		e.add(check("dial", Problem, "no allowed path reaches %s", d.Address))
	} else {
		defer conn.Close()
		d.Path = verbline.PathOf(conn)
		if fast, ok := conn.(*verbline.Conn); ok && d.Path == verbline.PathRDMA {
			d.Device = fast.Device()
		}
	}
	fallbacks := map[verbline.Path]Passed{}
	for event := range feed.C {
		if event.Kind == verbline.EventFallback {
			fallbacks[event.Path] = Passed{event.Path, event.Reason, event.Err.Error()}
		}
	}
	plain := verbline.PathTCP
	if e.options.Network == "unix" {
		plain = verbline.PathUnix
	}
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA, plain} {
		passed, tried := fallbacks[path]
		switch {
		case path == d.Path:
		case tried:
			d.Passed = append(d.Passed, passed)
		case !e.allows(path):
			d.Passed = append(d.Passed, Passed{path, notAllowed, excluded})
		case err == nil:
			d.Passed = append(d.Passed, Passed{path, notNeeded, d.Path.String() + " comes first"})
		}
	}
	if err == nil && d.Path != verbline.PathSHM {
		e.examineMTU(ctx, conn)
	}
}

// examineMTU compares the two ends of a connection that leaves by a RoCE port.
// RDMA does not tell a program its peer's MTU, but TCP's handshake does.
func (e *exam) examineMTU(ctx context.Context, conn net.Conn) {
	local, ok := conn.LocalAddr().(*net.TCPAddr)
	if !ok || e.config.SoftRoCE.IsValid() || !e.onRoCE(local.AddrPort().Addr().Unmap()) ||
		local.IP.Equal(conn.RemoteAddr().(*net.TCPAddr).IP) {
		return
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		probe, err := new(net.Dialer).DialContext(ctx, "tcp", conn.RemoteAddr().String())
		if err != nil {
			e.add(check("mtu", Note, "the peer's MTU is unknown, since it takes a TCP connection to learn it: %v", err))
			return
		}
		defer probe.Close()
		tcp = probe.(*net.TCPConn)
	}
	if here, there, ok := linkMTUs(tcp); ok {
		e.add(checkMTUs(here, there))
	}
}

func (e *exam) onRoCE(addr netip.Addr) bool {
	return slices.ContainsFunc(e.Devices, func(d Device) bool {
		return d.Transport == roce && slices.ContainsFunc(d.Ports, func(p Port) bool { return slices.Contains(p.Addresses, addr) })
	})
}

// checkMTUs judges this end's MTU beside the peer's, of which TCP shows only
// whether it is smaller.
func checkMTUs(here, there int) Check {
	if verbs.RoCEMTU(there) >= verbs.RoCEMTU(here) {
		return check("mtu", OK, "the peer takes this host's packets of %d bytes", verbs.RoCEMTU(here))
	}
	return check("mtu", Warning, "the MTU is %d here and %d at the peer, so RDMA can carry %d bytes in a packet and not %d; "+
		"give both hosts and every switch between them the same MTU, with `ip link set DEVICE mtu N`",
		here, there, verbs.RoCEMTU(there), verbs.RoCEMTU(here))
}
