package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// deviceCacheLife is how long dials and listeners reuse the list of devices, or
// the reason why there is none.
const deviceCacheLife = 2 * time.Second

// A deviceCache is the driver's last answer on which devices there are.
type deviceCache struct {
	number  uint64
	devices []verbs.DeviceInfo // never empty without err
	err     *report.Unavailable
	expires time.Time
}

// listDevices returns a recent list, or with fresh one that was read after the
// call began. Concurrent callers share one call of the driver.
func (e *Engine) listDevices(fresh bool) deviceCache {
	var oldest uint64
	if fresh {
		oldest = e.listings.Load() + 1
	}
	if c, ok := e.cachedDevices(oldest); ok {
		return c
	}
	e.listing.Lock()
	defer e.listing.Unlock()
	if c, ok := e.cachedDevices(oldest); ok {
		return c
	}
	number := e.listings.Add(1)
	devices, err := e.config.Driver.Devices()
	c := deviceCache{number: number, devices: devices, expires: time.Now().Add(deviceCacheLife)}
	if err == nil && len(devices) == 0 {
		err = verbs.ErrNoDevice
	}
	if err != nil {
		c.err = classify(err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.cache = c
	return c
}

func (e *Engine) cachedDevices(oldest uint64) (deviceCache, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.cache, e.cache.number >= oldest && time.Until(e.cache.expires) > 0
}

func (c deviceCache) has(t verbs.Transport) bool {
	return slices.ContainsFunc(c.devices, func(d verbs.DeviceInfo) bool { return d.Transport == t })
}

// transportOf returns the transport of a device that the connection manager has
// named, or 0 if the process cannot use the device.
func (e *Engine) transportOf(name string) verbs.Transport {
	for _, fresh := range [...]bool{false, true} {
		for _, info := range e.listDevices(fresh).devices {
			if info.Name == name {
				return info.Transport
			}
		}
	}
	return 0
}

// admits says why addr, of either end, cannot be used, if that is plain without
// asking the connection manager.
func (c deviceCache) admits(addr netip.Addr, iwarp bool) *report.Unavailable {
	switch {
	case c.err != nil:
		return c.err
	case addr.IsLoopback() && !c.devices[0].UserSpace:
		// The kernel takes a listener on loopback for a wildcard, which other
		// hosts can reach.
		return errLoopback
	case !iwarp && !c.has(verbs.InfiniBand) && !c.has(verbs.RoCE) && c.has(verbs.IWARP):
		return errIWARPNotAsked
	}
	return nil
}

var errIWARPNotAsked = unavailable(report.Unsupported, "iWARP shares its ports with TCP, so it is used only on request: "+
	"set VERBLINE_PATHS=rdma at both ends, or VERBLINE_IWARP=1 where both run iwpmd")

var errLoopback = unavailable(report.NoRoute,
	"no RDMA route: the loopback interface has no RDMA device; use the address of an interface that has one")

func (e *Engine) lookUp(name string) (verbs.DeviceInfo, error) {
	c := e.listDevices(true)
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
	e.use(1) // for good
	e.mu.Lock()
	e.watching = true
	e.startClock()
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
	c := e.listDevices(true)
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
	if info.UserSpace {
		return found
	}
	for _, a := range hostaddr.All() {
		switch {
		case !slices.ContainsFunc(info.Ports, func(p verbs.Port) bool { return p.Interface == a.Interface.Name }):
		case a.Addr().IsLinkLocalUnicast():
			found = a.Addr().WithZone(a.Interface.Name)
		default:
			return a.Addr()
		}
	}
	return found
}
