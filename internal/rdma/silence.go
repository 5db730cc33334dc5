package rdma

import (
	"sync/atomic"
	"time"
)

// A peer is what the endpoints of one device know together of a remote address.
type peer struct {
	users int // guarded by Engine.mu
	// probed is when the oldest probe went out that nothing from the peer has
	// followed, in nanoseconds since the engine began, or 0.
	probed atomic.Int64
	heard  atomic.Bool // since the monitor last looked

	// The monitor, guarded by Engine.mu.
	monitored map[*Endpoint]struct{}
	timer     *time.Timer
	silent    int // intervals
}

// joinPeer finds the endpoint's peer. The caller holds Engine.mu.
func (d *Device) joinPeer(ep *Endpoint) {
	addr := ep.route.Remote.Addr()
	if d.peers[addr] == nil {
		d.peers[addr] = new(peer)
	}
	ep.peer = d.peers[addr]
	ep.peer.users++
}

// leavePeer undoes joinPeer, if that was called. The caller holds Engine.mu.
func (d *Device) leavePeer(ep *Endpoint) {
	if ep.peer == nil {
		return
	}
	delete(ep.peer.monitored, ep)
	if ep.peer.users--; ep.peer.users == 0 {
		delete(d.peers, ep.route.Remote.Addr())
	}
}

// Heard records a sign of life from the peer, such as an acknowledgement. The
// endpoint counts the peer's messages by itself.
func (ep *Endpoint) Heard() {
	ep.silent, ep.heard = 0, true
	if ep.peer.probed.Load() != 0 {
		ep.peer.probed.Store(0)
	}
	if !ep.peer.heard.Load() {
		ep.peer.heard.Store(true)
	}
}

// Silence returns how long the peer has left a probe unanswered, on this or any
// other endpoint. The session calls it only while it has a probe outstanding.
func (ep *Endpoint) Silence() time.Duration {
	now := int64(time.Since(ep.engine.began)) + 1
	if since := ep.peer.probed.Load(); since != 0 {
		return time.Duration(max(now-since, 0))
	}
	ep.peer.probed.CompareAndSwap(0, now)
	return 0
}
