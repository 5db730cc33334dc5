// Package hostaddr lists this host's IP addresses with their interfaces.
package hostaddr

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// An Addr is one address of an interface. Prefix.Addr is the address itself.
type Addr struct {
	netip.Prefix
	Interface net.Interface
}

// All returns the addresses in the kernel's order. It leaves out those that it
// cannot read, such as those of an interface that has just gone.
func All() (all []Addr) {
	interfaces, _ := net.Interfaces()
	for _, iface := range interfaces {
		addrs, _ := iface.Addrs()
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				all = append(all, Addr{prefix, iface})
			}
		}
	}
	return all
}

// Global returns the addresses that are neither loopback nor link-local.
func Global() []Addr {
	return slices.DeleteFunc(All(), func(a Addr) bool { return !a.Addr().IsGlobalUnicast() })
}

// InterfaceOf finds the interface that has addr, and that its zone names if it
// has one. A loopback interface has every address of its prefix.
func InterfaceOf(addr netip.Addr) (net.Interface, bool) {
	ip, zone := addr.Unmap().WithZone(""), addr.Zone()
	for _, a := range All() {
		inZone := zone == "" || zone == a.Interface.Name || zone == strconv.Itoa(a.Interface.Index)
		if inZone && (a.Addr() == ip || a.Interface.Flags&net.FlagLoopback != 0 && a.Contains(ip)) {
			return a.Interface, true
		}
	}
	return net.Interface{}, false
}

// IsLocal reports whether an interface has addr.
func IsLocal(addr netip.Addr) bool {
	_, ok := InterfaceOf(addr)
	return ok
}
