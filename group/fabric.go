package group

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/portaddr"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

const (
	// maxFabricAddrs is how many RDMA addresses fit in a part beside the rank's own.
	maxFabricAddrs = 4
	// fabricTimeout bounds a dial to an RDMA address.
	fabricTimeout = 3 * time.Second
	// fabricPause is how long a fabric that has never answered is left alone after
	// a timeout. Without it, a rank would wait once for every other rank.
	fabricPause = 30 * time.Second
)

var onlyRDMA = []verbline.Path{verbline.PathRDMA}

// A fabric is the RDMA network of a rank that joined by another one. On a cluster,
// launchers know hosts by their management addresses, which have no adapter. So a
// rank also listens on its RDMA ports, and the others try there first. That two
// hosts have adapters does not mean that they are cabled together, so the address
// by which the rank joined remains the fallback.
type fabric struct {
	node  *verbline.Node
	local []netip.Prefix // this host's addresses on active RDMA ports

	mu          sync.Mutex
	answered    bool      // a dial has succeeded
	pausedUntil time.Time // after a dial has timed out
}

// findFabric looks for RDMA ports, if the Node prefers RDMA to TCP. Whatever
// keeps it from finding them, the group works as it would without them.
func findFabric(node *verbline.Node) *fabric {
	f, config := &fabric{node: node}, node.Config()
	rdma, tcp := slices.Index(config.Paths, verbline.PathRDMA), slices.Index(config.Paths, verbline.PathTCP)
	if rdma < 0 || tcp >= 0 && tcp < rdma {
		return f
	}
	if soft := config.SoftRoCE; soft.IsValid() {
		f.local = []netip.Prefix{netip.PrefixFrom(soft, soft.BitLen())}
		return f
	}
	driver := ibverbs.New()
	devices, err := driver.Devices()
	if err != nil {
		return f
	}
	addrs, _ := portaddr.Find(driver, devices)
	for _, a := range addrs {
		if a.Port.Active && (a.Transport != verbs.IWARP || config.IWARP || tcp < 0) {
			f.local = append(f.local, a.Prefix)
		}
	}
	return f
}

// listen listens over RDMA alone on the host's ports, unless own is on one already.
func (f *fabric) listen(ctx context.Context, own netip.Addr) (listeners []net.Listener) {
	if slices.ContainsFunc(f.local, func(p netip.Prefix) bool { return p.Addr() == own }) {
		return nil
	}
	config := verbline.ListenConfig{Node: f.node, Paths: onlyRDMA}
	for _, p := range f.local[:min(len(f.local), maxFabricAddrs)] {
		if own.IsLoopback() && !p.Addr().IsLoopback() {
			continue // a job that joined on loopback stays private to this host
		}
		if listener, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(p.Addr(), 0).String()); err == nil {
			listeners = append(listeners, listener)
		}
	}
	return listeners
}

// choose picks among a rank's RDMA addresses: the first in a subnet of this
// host's, or else the first of a family that this host has, for a routed fabric.
func (f *fabric) choose(offered []netip.AddrPort) (netip.AddrPort, bool) {
	sameFamily := func(p netip.Prefix, addr netip.Addr) bool { return p.Addr().Is4() == addr.Is4() }
	for _, suits := range []func(netip.Prefix, netip.Addr) bool{netip.Prefix.Contains, sameFamily} {
		for _, addr := range offered {
			if slices.ContainsFunc(f.local, func(p netip.Prefix) bool { return suits(p, addr.Addr()) }) {
				return addr, true
			}
		}
	}
	return netip.AddrPort{}, false
}

// dial connects to one of a rank's RDMA addresses, or returns nil.
func (f *fabric) dial(ctx context.Context, offered []netip.AddrPort) net.Conn {
	addr, ok := f.choose(offered)
	f.mu.Lock()
	paused := !f.answered && time.Now().Before(f.pausedUntil)
	f.mu.Unlock()
	if !ok || paused {
		return nil
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, fabricTimeout)
	defer cancel()
	conn, err := (&verbline.Dialer{Node: f.node, Paths: onlyRDMA}).DialContext(ctx, "tcp", addr.String())

	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil {
		f.answered = true
		return conn
	}
	// A neighbour that does not resolve fails a little before the timeout.
	if time.Since(began) > fabricTimeout/4 {
		f.pausedUntil = time.Now().Add(fabricPause)
	}
	return nil
}
