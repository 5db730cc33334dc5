package rdma

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// censusLife is how long the list of devices, or the reason why there is none,
// spares dials and listeners a look of their own.
const censusLife = 2 * time.Second

// A census is the driver's last answer on which devices there are.
type census struct {
	number  uint64
	devices []verbs.DeviceInfo // never empty without err
	err     *report.Unavailable
	expires time.Time
}

// takeCensus returns a recent census, or with fresh one that began after the
// call. Callers that come together share one look.
func (e *Engine) takeCensus(fresh bool) census {
	var oldest uint64
	if fresh {
		oldest = e.censuses.Load() + 1
	}
	if c, ok := e.recentCensus(oldest); ok {
		return c
	}
	e.counting.Lock()
	defer e.counting.Unlock()
	if c, ok := e.recentCensus(oldest); ok {
		return c
	}
	number := e.censuses.Add(1)
	devices, err := e.config.Driver.Devices()
	c := census{number: number, devices: devices, expires: time.Now().Add(censusLife)}
	if err == nil && len(devices) == 0 {
		err = verbs.ErrNoDevice
	}
	if err != nil {
		c.err = classify(err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.census = c
	return c
}

func (e *Engine) recentCensus(oldest uint64) (census, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.census, e.census.number >= oldest && time.Until(e.census.expires) > 0
}

func (c census) hasIWARP() bool {
	return slices.ContainsFunc(c.devices, func(d verbs.DeviceInfo) bool { return d.Transport == verbs.IWARP })
}

// admits says why addr, of either end, cannot be used, if that is plain without
// asking the connection manager.
func (c census) admits(addr netip.Addr) *report.Unavailable {
	switch {
	case c.err != nil:
		return c.err
	case addr.IsLoopback() && !c.devices[0].UserSpace:
		// The kernel takes a listener on loopback for a wildcard, which other
		// hosts can reach.
		return errLoopback
	}
	return nil
}

var errLoopback = unavailable(report.NoRoute,
	"no RDMA route: the loopback interface has no RDMA device; use the address of an interface that has one")

func (e *Engine) lookUp(name string) (verbs.DeviceInfo, error) {
	c := e.takeCensus(true)
	if c.err != nil {
		return verbs.DeviceInfo{}, c.err
	}
	for _, info := range c.devices {
		if info.Name == name {
			return info, nil
		}
	}
	return verbs.DeviceInfo{}, unavailable(report.NoDevice,
		"the route leads to RDMA device %q, which this process cannot use; run verbline doctor", name)
}

// Watch opens every device, present and future, so that its events are
// reported. The error says why some or all cannot be opened now; Watch goes on
// looking regardless.
func (e *Engine) Watch() error {
	if !e.begin() {
		return errEngineClosed
	}
	defer e.tasks.Done()
	e.mu.Lock()
	e.watching = true
	e.windClock()
	e.mu.Unlock()
	return e.openAll()
}

func (e *Engine) rescan() {
	if !e.scanning.CompareAndSwap(false, true) || !e.begin() {
		return
	}
	go func() {
		defer e.tasks.Done()
		defer e.scanning.Store(false)
		_ = e.openAll() // Watch has said once what is missing
	}()
}

func (e *Engine) openAll() error {
	c := e.takeCensus(true)
	if c.err != nil {
		return c.err
	}
	var errs []error
	for _, info := range c.devices {
		e.mu.Lock()
		open := e.devices[info.Name] != nil
		e.mu.Unlock()
		if open {
			continue
		}
		at := addressOf(info)
		if !at.IsValid() && !info.UserSpace && info.Transport != verbs.InfiniBand {
			// Without a sentinel, holding it open could block its removal.
			errs = append(errs, unavailable(report.NoRoute, "%s is not watched until its interface has an IP address", info.Name))
			continue
		}
		if d, err := e.acquire(info.Name, at); err != nil {
			errs = append(errs, classify(err))
		} else {
			d.users.Done()
		}
	}
	return errors.Join(errs...)
}

// addressOf returns an address of one of the device's interfaces, if it has one.
func addressOf(info verbs.DeviceInfo) (found netip.Addr) {
	for _, port := range info.Ports {
		if port.Interface == "" || info.UserSpace {
			continue
		}
		nic, err := net.InterfaceByName(port.Interface)
		if err != nil {
			continue
		}
		for _, addr := range addressesOf(nic) {
			if !addr.IsLinkLocalUnicast() {
				return addr
			}
			found = addr.WithZone(nic.Name)
		}
	}
	return found
}

func addressesOf(nic *net.Interface) (addrs []netip.Addr) {
	all, _ := nic.Addrs() // an interface that has just gone has none
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs
}

// interfaceOf names the interface that has addr.
func interfaceOf(addr netip.Addr) (string, bool) {
	nics, _ := net.Interfaces() // without the list, no interface is named
	for i := range nics {
		if slices.Contains(addressesOf(&nics[i]), addr.WithZone("")) {
			return nics[i].Name, true
		}
	}
	return "", false
}
