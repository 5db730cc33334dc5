package link

import (
	"net/netip"
	"sync"
)

// Ports that a listener assigns lie below Linux's ephemeral range while there is
// room there, so that they differ from those of its TCP peers too.
const (
	firstPort     = 1024
	ephemeralPort = 32768
	lastPort      = 65535
)

// RemoteAddrs holds the remote addresses of the links that one Node has accepted,
// on all fast paths. Servers tell their clients apart by address, so no two open
// links have the same. The zero value is ready.
type RemoteAddrs struct {
	mu   sync.Mutex
	used map[netip.AddrPort]bool
	next int // counts through the low ports, so that one is not reused soon
}

// Claim takes want until Release. If its port is 0 or taken, Claim picks another
// port on the same IP address. It reports false if every port is taken.
func (r *RemoteAddrs) Claim(want netip.AddrPort) (netip.AddrPort, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.used == nil {
		r.used = map[netip.AddrPort]bool{}
	}
	for port := firstPort; want.Port() == 0 || r.used[want]; port++ {
		switch {
		case port > lastPort:
			return want, false
		case port < ephemeralPort:
			want = netip.AddrPortFrom(want.Addr(), uint16(firstPort+r.next))
			r.next = (r.next + 1) % (ephemeralPort - firstPort)
		default:
			want = netip.AddrPortFrom(want.Addr(), uint16(port))
		}
	}
	r.used[want] = true
	return want, true
}

// Release gives back an address that Claim returned.
func (r *RemoteAddrs) Release(addr netip.AddrPort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.used, addr)
}
