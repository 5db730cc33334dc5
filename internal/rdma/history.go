package rdma

import (
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/report"
)

const maxHistory = 4096

// history remembers how dials ended, so that those which may use TCP do not pay
// for the same failure again. Engine.mu guards it.
type history map[historyKey]outcome

// A historyKey has port 0 for what holds of a whole host.
type historyKey struct {
	local  netip.Addr
	remote netip.AddrPort
}

type outcome struct {
	err   *report.Unavailable // nil if the host answered
	until time.Time           // when err expires, or the host answered
}

func hostKey(local netip.Addr, remote netip.AddrPort) historyKey {
	return historyKey{local, netip.AddrPortFrom(remote.Addr(), 0)}
}

func (h *history) add(key historyKey, o outcome) {
	if *h == nil || len(*h) >= maxHistory {
		*h = history{}
	}
	(*h)[key] = o
}

func (e *Engine) rememberAnswer(local netip.Addr, remote netip.AddrPort) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.history.add(hostKey(local, remote), outcome{until: time.Now()})
}

func (e *Engine) rememberFailure(local netip.Addr, remote netip.AddrPort, err *report.Unavailable, began time.Time) {
	key, life := hostKey(local, remote), deviceCacheLife
	switch err.Reason {
	case report.Timeout:
		life = 30 * time.Second // the most expensive to find out
	case report.NoRoute, report.PortDown, report.NoDevice, report.NoProvider, report.NoPermission:
	case report.Incompatible:
		key.remote = remote
	case report.NoListener:
		key.remote, life = remote, 250*time.Millisecond // a server may be starting
	default:
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	// A host that answered another dial meanwhile is only busy, or lost a packet.
	if last := e.history[key]; last.err != nil || !last.until.After(began) {
		e.history.add(key, outcome{err, time.Now().Add(life)})
	}
}

func (e *Engine) recallFailure(local netip.Addr, remote netip.AddrPort) *report.Unavailable {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, key := range [...]historyKey{{local, remote}, hostKey(local, remote)} {
		if last := e.history[key]; last.err != nil && time.Until(last.until) > 0 {
			return last.err
		}
	}
	return nil
}

// forgetFailures answers news that may make any dial work.
func (e *Engine) forgetFailures() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.history, e.cache = nil, deviceCache{}
}
