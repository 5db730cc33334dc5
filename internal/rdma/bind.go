package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// A listener that is not live tries again at doubling intervals.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 2 * time.Second
	bareRetry  = 30 * time.Second // the longest on a host that has shown no RDMA

	// wildcardRecheck is how often a live wildcard listener looks for new
	// addresses and iWARP devices.
	wildcardRecheck = 10 * time.Second
)

// bind makes one attempt to listen on every address that the listener should
// have, and sets the time of the next.
func (l *Listener) bind(first bool) {
	l.binding.Lock()
	defer l.binding.Unlock()
	e := l.engine
	l.mu.Lock()
	addr, closed := l.addr, l.closed
	l.mu.Unlock()
	if closed {
		return
	}

	devices := e.listDevices(false)
	if devices.err != nil && l.sawDevice {
		devices = e.listDevices(true)
	}
	err := devices.admits(addr.Addr(), l.IWARP)
	l.sawDevice = l.sawDevice || err == nil
	if err == nil {
		err = l.listenOn(l.addresses(devices, addr.Addr()))
	} else {
		// A wildcard ID outlives the devices, but must not reach an iWARP one.
		l.closeIDs(func(netip.Addr) bool { return devices.err != nil })
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	wasLive, live := l.err == nil, len(l.ids) > 0
	if l.err = nil; !live {
		l.err = cmp.Or(err, unavailable(report.NoDevice, "the device of %v has just gone", addr.Addr()))
	}
	if live && !wasLive && !first {
		l.emit(report.Event{Kind: report.EventListenerUp, Addr: l.addr.String()})
	} else if wasLive && !live {
		l.emit(report.Event{Kind: report.EventListenerDown, Addr: l.addr.String(), Err: l.err})
	}
	l.scheduleBind()
}

// scheduleBind sets the time of the next bind, if that can help. The caller
// holds binding and mu.
func (l *Listener) scheduleBind() {
	switch err := l.err; {
	case len(l.lost) > 0:
		l.retryIn(firstRetry)
		return
	case err == nil:
		if l.delay = 0; l.addr.Addr().IsUnspecified() {
			l.retryIn(wildcardRecheck)
		}
		return
	case err == errEngineClosed, err.Reason == report.Unsupported && err != errIWARPNotAsked:
		return
	case l.addr.Addr().IsLoopback() && (err == errLoopback || !l.sawDevice):
		return
	case l.sawDevice && err != errIWARPNotAsked:
		l.delay = min(max(2*l.delay, firstRetry), lastRetry)
	default:
		l.delay = min(max(2*l.delay, deviceCacheLife), bareRetry)
	}
	l.retryIn(l.delay)
}

// retryIn schedules bind. The caller holds mu.
func (l *Listener) retryIn(delay time.Duration) {
	if l.retry == nil {
		l.retry = time.AfterFunc(delay, func() { l.bind(false) })
	} else {
		l.retry.Reset(delay)
	}
}

// addresses returns what to bind for the listener's address. On a host with an
// iWARP device, a wildcard becomes each of the host's addresses. The kernel would
// listen on that device too, where it takes the TCP port, serves only one IP
// version, and by failing makes the listener fail on every device.
func (l *Listener) addresses(c deviceCache, addr netip.Addr) []netip.Addr {
	if !addr.IsUnspecified() || !c.devices[0].HostHasIWARP {
		return []netip.Addr{addr}
	}
	var all []netip.Addr
	if c.devices[0].UserSpace {
		for _, d := range c.devices {
			all = append(all, d.Addr)
		}
	} else {
		for _, a := range hostaddr.All() {
			if ip := a.Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
				all = append(all, ip.WithZone(a.Interface.Name))
			} else if !ip.IsLoopback() {
				all = append(all, ip)
			}
		}
	}
	return slices.DeleteFunc(all, func(ip netip.Addr) bool { return addr.Is4() && !ip.Is4() || l.V6Only && ip.Is4() })
}

// closeIDs closes the IDs that have stopped listening, and those whose address
// is not to be kept. The caller holds binding.
func (l *Listener) closeIDs(keep func(netip.Addr) bool) {
	l.mu.Lock()
	unwanted := l.lost
	l.lost = nil
	maps.DeleteFunc(l.ids, func(addr netip.Addr, id verbs.ID) bool {
		if !keep(addr) {
			unwanted = append(unwanted, id)
		}
		return !keep(addr)
	})
	l.mu.Unlock()
	for _, id := range unwanted {
		l.engine.closeID(id)
	}
}

// listenOn makes the listener's IDs match addrs. If some fail, it returns the
// error that says the most. The caller holds binding.
func (l *Listener) listenOn(addrs []netip.Addr) *report.Unavailable {
	e := l.engine
	l.closeIDs(func(addr netip.Addr) bool { return slices.Contains(addrs, addr) })
	if !e.begin() {
		return errEngineClosed
	}
	defer e.tasks.Done()
	var failed netip.AddrPort
	failure := error(syscall.EADDRNOTAVAIL)
	for _, addr := range addrs {
		at := netip.AddrPortFrom(addr, l.Addr().Port())
		if err := l.listen(at); err != nil && isOffDevice(failure) {
			failed, failure = at, err
		}
	}
	l.mu.Lock()
	live := len(l.ids) > 0
	l.mu.Unlock()
	switch {
	case live:
		return nil
	case errors.Is(failure, errIWARPNotAsked):
		return errIWARPNotAsked
	case errors.Is(failure, syscall.EADDRINUSE) && l.IWARP && e.listDevices(false).has(verbs.IWARP):
		return unavailable(report.InUse, "RDMA port %d is taken, and on iWARP a TCP listener on that port takes it too; "+
			"run iwpmd if the adapter supports it, or set VERBLINE_PATHS=rdma: %w", failed.Port(), failure)
	case errors.Is(failure, syscall.EADDRINUSE):
		return unavailable(report.InUse, "RDMA port %d is taken; the listener takes it once it is free: %w", failed.Port(), failure)
	case isOffDevice(failure) && len(addrs) == 1:
		return e.explainRoute(failed.Addr(), failed.Addr(), failure)
	case isOffDevice(failure):
		return unavailable(report.NoRoute, "no RDMA route: no address of this host is on an RDMA device that is up: %w", failure)
	}
	return classify(fmt.Errorf("listen on %v over RDMA: %w", failed, failure))
}

// isOffDevice reports whether a bind failed because no device has the address.
func isOffDevice(err error) bool {
	return errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL)
}

// listen adds an ID that listens on at, unless there is one.
func (l *Listener) listen(at netip.AddrPort) error {
	e := l.engine
	l.mu.Lock()
	_, have := l.ids[at.Addr()]
	l.mu.Unlock()
	if have {
		return nil
	}
	id, err := e.createID(l.handleCMEvent)
	if err != nil {
		return err
	}
	// The ID is listed first, so that an event about its device finds it.
	l.mu.Lock()
	l.ids[at.Addr()] = id
	l.mu.Unlock()

	port, err := l.startListening(id, at)
	if err != nil {
		l.closeIDs(func(addr netip.Addr) bool { return addr != at.Addr() })
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.addr = netip.AddrPortFrom(l.addr.Addr(), port)
	return nil
}

func (l *Listener) startListening(id verbs.ID, at netip.AddrPort) (port uint16, err error) {
	// iWARP gives accepted connections the class of their listener.
	if err := l.engine.setTOS(id); err != nil {
		return 0, err
	}
	if err := id.Bind(at, l.V6Only); err != nil {
		return 0, err
	}
	route, err := id.Route()
	if err != nil {
		return 0, err
	}
	if route.Device != "" && !l.IWARP && l.engine.transportOf(route.Device) == verbs.IWARP {
		return 0, errIWARPNotAsked
	}
	return route.Local.Port(), id.Listen(backlog)
}

// unbound handles the news that id no longer listens.
func (l *Listener) unbound(id verbs.ID, why *report.Unavailable) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := len(l.ids)
	maps.DeleteFunc(l.ids, func(_ netip.Addr, other verbs.ID) bool { return other == id })
	if len(l.ids) == before {
		return
	}
	if l.lost = append(l.lost, id); l.err != nil {
		return // a bind is under way, and schedules the next
	}
	l.retryIn(0)
	if len(l.ids) == 0 {
		l.err = why
		l.emit(report.Event{Kind: report.EventListenerDown, Addr: l.addr.String(), Err: why})
	}
}

func (l *Listener) emit(event report.Event) {
	if l.Resume == nil {
		l.engine.emit(event)
	}
}
