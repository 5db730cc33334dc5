package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/portaddr"
	"github.com/verbline/verbline/internal/verbs"
)

// A readyPort is a port that is up and has an address.
type readyPort struct {
	device    string
	number    int
	transport string
	addr      netip.Addr // its first
}

func (p readyPort) String() string { return fmt.Sprintf("%s port %d", p.device, p.number) }

func (e *exam) readyPorts() (ready []readyPort) {
	for _, d := range e.Devices {
		for _, p := range d.Ports {
			if p.Active && len(p.Addresses) > 0 {
				ready = append(ready, readyPort{d.Name, p.Number, d.Transport, p.Addresses[0]})
			}
		}
	}
	return ready
}

// checkRails names the interfaces that could be rails: separate ways to a peer,
// each on an RDMA port of its own. It returns them too.
func checkRails(addrs []portaddr.Addr) (Check, []string) {
	var ports, interfaces, described []string
	for _, a := range addrs {
		port := fmt.Sprintf("%s port %d", a.Device, a.Port.Number)
		if a.Port.Active && !slices.Contains(ports, port) {
			ports, interfaces = append(ports, port), append(interfaces, a.Interface)
			described = append(described, fmt.Sprintf("%s (%v on %s)", a.Interface, a.Prefix, port))
		}
	}
	switch len(ports) {
	case 0:
		return check("rails", Note, "no interface is on an active RDMA port"), []string{}
	case 1:
		return check("rails", Note, "only %s is on an active RDMA port, so there is no further rail", described[0]), interfaces
	}
	return check("rails", Note, "%d interfaces are on RDMA ports of their own, and could serve as rails with VERBLINE_RAILS=%s at both ends; %s",
		len(ports), strings.Join(interfaces, ","), strings.Join(described, "; ")), interfaces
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
