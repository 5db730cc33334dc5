package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

const infiniBand, roce = "InfiniBand", "RoCE"

var transportNames = map[verbs.Transport]string{verbs.InfiniBand: infiniBand, verbs.RoCE: roce, verbs.IWARP: "iWARP"}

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

	var working []string
	for _, d := range e.Devices {
		for _, port := range d.Ports {
			if !port.Active || len(port.Addresses) == 0 {
				continue
			}
			if err := e.exchange(ctx, verbline.PathRDMA, port.Addresses[0]); err != nil {
				e.add(check("rdma", Problem, "%s port %d cannot connect to itself: %v", d.Name, port.Number, causeOf(err)))
			} else {
				working = append(working, fmt.Sprintf("%s port %d", d.Name, port.Number))
			}
		}
	}
	report.Works, report.Detail = len(working) > 0, "no device can be used, as the checks explain"
	if report.Works {
		report.Detail = "on " + strings.Join(working, ", ")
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
	e.add(obstacles...)
	if len(usable) > 0 {
		e.add(check("library", OK, "libibverbs has a provider for %s", names(usable)))
		if err := e.placeAddresses(); err != nil {
			e.add(obstacle(err, false))
		} else {
			e.add(check("permission", OK, "this user may open the device nodes"))
			e.add(checkPorts(e.Devices)...)
		}
	}
	e.add(checkMemlock(e.memlock()))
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

// placeAddresses asks the connection manager which port each of the host's
// addresses is on. Names of interfaces would miss VLANs, bonds and macvlans.
func (e *exam) placeAddresses() error {
	cm, err := e.driver.OpenCM()
	if err != nil {
		return err
	}
	defer cm.Close()
	for _, a := range hostaddr.Global() {
		route, err := locate(cm, a.Addr())
		if err != nil {
			return err
		}
		if port := e.port(route.Device, int(route.Port)); port != nil {
			port.Addresses = append(port.Addresses, a.Addr())
		}
	}
	return nil
}

// locate returns the zero Route for an address that is on no device.
func locate(cm verbs.CM, addr netip.Addr) (verbs.Route, error) {
	id, err := cm.CreateID()
	if err != nil {
		return verbs.Route{}, err
	}
	defer id.Close()
	if id.Bind(netip.AddrPortFrom(addr, 0), false) != nil {
		return verbs.Route{}, nil
	}
	route, _ := id.Route() // fails for a device that this process cannot use
	return route, nil
}

func (e *exam) port(device string, number int) *Port {
	for _, d := range e.Devices {
		for i := range d.Ports {
			if d.Name == device && d.Ports[i].Number == number {
				return &d.Ports[i]
			}
		}
	}
	return nil
}

// checkPorts finds the ports that cannot carry traffic. Beside one that can
// they are only warnings, since adapters have ports that nobody cables.
func checkPorts(devices []Device) (checks []Check) {
	ready := false
	for _, d := range devices {
		for _, p := range d.Ports {
			name := fmt.Sprintf("%s port %d", d.Name, p.Number)
			if p.Interface != "" {
				name += " (" + p.Interface + ")"
			}
			switch {
			case !p.Active && d.Transport == infiniBand:
				checks = append(checks, check("port", Problem, "%s is down; check its cable, and that a subnet manager runs", name))
			case !p.Active:
				checks = append(checks, check("port", Problem, "%s is down; check its cable and its switch, and that the interface is up", name))
			case len(p.Addresses) == 0:
				checks = append(checks, check("address", Problem,
					"%s has no IP address here, and connections are made by address; give its interface one (IPoIB on InfiniBand), "+
						"or move that into this container", name))
			default:
				ready = true
				checks = append(checks, check("port", OK, "%s is up", name))
				if d.Transport == roce && p.MTU < verbs.MaxMTU {
					checks = append(checks, check("mtu", Note,
						"%s carries %d bytes in a packet; an MTU of 4200 or more on every host and switch gives %d", name, p.MTU, verbs.MaxMTU))
				}
			}
		}
	}
	for i := range checks {
		if ready && checks[i].Level == Problem {
			checks[i].Level = Warning
		}
	}
	return checks
}
