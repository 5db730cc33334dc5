package doctor

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/portaddr"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

const infiniBand, roce, iWARP = "InfiniBand", "RoCE", "iWARP"

var transportNames = map[verbs.Transport]string{verbs.InfiniBand: infiniBand, verbs.RoCE: roce, verbs.IWARP: iWARP}

func (e *exam) examineRDMA(ctx context.Context) PathReport {
	report := PathReport{Path: verbline.PathRDMA}
	switch {
	case !e.allows(verbline.PathRDMA):
		report.Detail = excluded
		return report
	case e.config.SoftRoCE.IsValid():
		e.Devices = append(e.Devices, Device{Name: softroce.DeviceName, Usable: true, Transport: "software RoCE",
			Ports: []Port{{Number: 1, Active: true, Addresses: []netip.Addr{e.config.SoftRoCE}}}})
		e.add(check("device", Note, "the software device replaces any adapter, and is slower than TCP; unset VERBLINE_SOFT_ROCE in production"))
	default:
		if e.surveyDevices(); len(e.Devices) == 0 {
			report.Detail = "this host has no RDMA adapter, so other hosts are reached over TCP"
			if !e.allows(verbline.PathTCP) {
				report.Detail = "this host has no RDMA adapter"
			}
			return report
		}
	}
	e.add(checkRetries(e.config)...)

	var working, unasked []string
	for _, port := range e.readyPorts() {
		switch err := e.exchange(ctx, verbline.PathRDMA, port.addr); {
		case err != nil:
			e.add(check("rdma", Problem, "%v cannot connect to itself: %v", port, causeOf(err)))
		case port.transport == iWARP && !e.asksForIWARP():
			unasked = append(unasked, port.String())
		default:
			working = append(working, port.String())
		}
		if port.transport == roce {
			e.examineClass(ctx, port)
		}
	}
	switch {
	case len(working) > 0:
		report.Works, report.Detail = true, "on "+strings.Join(working, ", ")
	case len(unasked) > 0:
		report.Detail = "it would on " + strings.Join(unasked, ", ") + ", but iWARP must be asked for, as the checks explain"
	default:
		report.Detail = "no device can be used, as the checks explain"
	}
	return report
}

// surveyDevices lists the kernel's devices and checks what they depend on.
func (e *exam) surveyDevices() {
	present, _ := os.ReadDir(e.class) // missing where no RDMA module is loaded
	if len(present) == 0 {
		e.add(check("device", Note, "the kernel lists no RDMA device; if there is an adapter, load its driver; "+
			"to try RDMA without one, set VERBLINE_SOFT_ROCE=127.0.0.2"))
		return
	}
	usable, _ := e.driver.Devices() // Open gives each missing device's own reason
	var obstacles []Check
	for _, entry := range present {
		i := slices.IndexFunc(usable, func(info verbs.DeviceInfo) bool { return info.Name == entry.Name() })
		if i >= 0 {
			e.Devices = append(e.Devices, describe(usable[i]))
			continue
		}
		e.Devices = append(e.Devices, Device{Name: entry.Name()})
		device, err := e.driver.Open(entry.Name())
		if err == nil {
			_ = device.Close() // it has appeared this moment
			continue
		}
		// A container is often given one device and sees them all.
		if c := obstacle(err, len(usable) > 0); !slices.Contains(obstacles, c) {
			obstacles = append(obstacles, c)
		}
	}
	for i := range e.Devices {
		e.Devices[i].identify(filepath.Join(e.class, e.Devices[i].Name))
	}
	e.add(obstacles...)
	if len(usable) > 0 {
		e.add(check("library", OK, "libibverbs has a provider for %s", names(usable)))
		e.placeAddresses(usable)
		e.add(e.checkIWARP()...)
	}
	limit, limited := e.memlock()
	e.add(checkMemlock(limit, limited, usable, e.config.CQSize))
	e.add(checkCgroup(e.cgroups, e.Devices)...)
}

func describe(info verbs.DeviceInfo) Device {
	d := Device{Name: info.Name, Usable: true, Transport: transportNames[info.Transport]}
	for _, p := range info.Ports {
		d.Ports = append(d.Ports, Port{Number: int(p.Number), Active: p.Active, Interface: p.Interface, MTU: p.MTU, Addresses: []netip.Addr{}})
	}
	return d
}

func names(devices []verbs.DeviceInfo) string {
	all := make([]string, len(devices))
	for i, info := range devices {
		all[i] = info.Name
	}
	return strings.Join(all, ", ")
}

// obstacle turns a driver's refusal, which names its remedy, into a check.
func obstacle(err error, othersWork bool) Check {
	c := check("device", Problem, "%v", err)
	switch {
	case errors.Is(err, verbs.ErrNoLibrary):
		c.Name = "library"
	case errors.Is(err, verbs.ErrNoProvider):
		c.Name = "provider"
	case errors.Is(err, verbs.ErrNoPermission):
		c.Name = "permission"
	}
	if othersWork {
		c.Level = Warning
	}
	return c
}

// placeAddresses gives each port its addresses, and checks the ports.
func (e *exam) placeAddresses(usable []verbs.DeviceInfo) {
	addrs, err := portaddr.Find(e.driver, usable)
	if err != nil {
		e.add(obstacle(err, false))
		return
	}
	for _, a := range addrs {
		port := e.port(a.Device, int(a.Port.Number))
		port.Addresses = append(port.Addresses, a.Prefix.Addr())
	}
	e.add(check("permission", OK, "this user may open the device nodes"))
	e.add(checkPorts(e.Devices)...)
	rails, interfaces := checkRails(addrs)
	e.add(rails)
	e.Rails = interfaces
}
