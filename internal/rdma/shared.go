package rdma

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

// Shared is the part of an Endpoint that outlives its queue pair: the lock, the
// waiters and the mapped memory. A connection that resumes passes it from one
// endpoint to the next.
type Shared struct {
	tenant  *quota.Group
	remotes *link.RemoteAddrs
	waiters [2]waiter                   // for each link.Direction
	active  atomic.Pointer[cqpool.Slot] // what waiters poll

	parkMu sync.Mutex
	parked []*cqpool.Slot // one for each Park that has not been undone

	sync.Mutex                       // guards the rest, the endpoints and their sessions
	mappings   map[*Memory]*Endpoint // those that are still mapped, and who mapped each
	claimed    netip.AddrPort        // the remote address, as a listener's user sees it
}

func (e *Engine) newShared(tenant *quota.Group) *Shared {
	s := &Shared{tenant: e.payer(tenant), remotes: e.config.Remotes, mappings: map[*Memory]*Endpoint{}}
	s.waiters[link.Recv].signal, s.waiters[link.Send].signal = wait.NewSignal(), wait.NewSignal()
	return s
}

// Free implements link.Link. The caller does not hold the lock.
func (s *Shared) Free() {
	s.Lock()
	defer s.Unlock()
	for m := range s.mappings {
		m.free()
	}
	clear(s.mappings)
	if s.claimed.IsValid() {
		s.remotes.Release(s.claimed)
		s.claimed = netip.AddrPort{}
	}
}
