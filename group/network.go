package group

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/verbline/verbline/internal/hostaddr"
)

// addrIn returns this host's address in a Config.Network. own lists the host's addresses.
func addrIn(network string, own []hostaddr.Addr) (netip.Addr, error) {
	own = slices.DeleteFunc(slices.Clone(own), func(a hostaddr.Addr) bool {
		// A link-local address is of no use without the zone of the host that dials it.
		return a.Interface.Flags&net.FlagRunning == 0 || a.Addr().IsLinkLocalUnicast() && a.Addr().Is6()
	})
	for _, choice := range strings.FieldsFunc(network, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		prefix, err := netip.ParsePrefix(choice)
		if err != nil && strings.Contains(choice, "/") {
			return netip.Addr{}, fmt.Errorf("the network (VERBLINE_GROUP_ADDR) has %q; want a prefix such as 192.0.2.0/24", choice)
		}
		for _, a := range own {
			if a.Interface.Name == choice || prefix.Contains(a.Addr()) || a.Addr().String() == choice {
				return a.Addr(), nil
			}
		}
	}
	var have []string
	for _, a := range own[:min(len(own), 16)] {
		have = append(have, fmt.Sprintf("%v on %s", a.Prefix, a.Interface.Name))
	}
	return netip.Addr{}, fmt.Errorf("the network (VERBLINE_GROUP_ADDR) is %q; want an address, a prefix or a running interface of this host, which has %s",
		network, strings.Join(have, ", "))
}
