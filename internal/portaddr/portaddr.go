// Package portaddr finds which of this host's IP addresses are on RDMA ports.
package portaddr

import (
	"net/netip"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/verbs"
)

// An Addr is an address of this host, with the RDMA port that it is on.
type Addr struct {
	Prefix    netip.Prefix // Prefix.Addr is the address itself
	Interface string
	Device    string
	Transport verbs.Transport
	Port      verbs.Port
}

// Find returns the global addresses that are on a port of one of the devices, in
// the kernel's order. It asks the connection manager, since the names of
// interfaces would miss VLANs, bonds and macvlans.
func Find(driver verbs.Driver, devices []verbs.DeviceInfo) (found []Addr, _ error) {
	cm, err := driver.OpenCM()
	if err != nil {
		return nil, err
	}
	defer cm.Close()
	for _, a := range hostaddr.Global() {
		route, err := locate(cm, a.Addr())
		if err != nil {
			return nil, err
		}
		for _, device := range devices {
			for _, port := range device.Ports {
				if device.Name == route.Device && port.Number == route.Port {
					found = append(found, Addr{a.Prefix, a.Interface.Name, device.Name, device.Transport, port})
				}
			}
		}
	}
	return found, nil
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
