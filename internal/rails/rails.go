// Package rails reads the user's list of rails, and pairs this host's rails with
// those that a peer offers. A rail is an address on an RDMA port.
package rails

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/hostaddr"
)

// A List is the interfaces, prefixes and addresses that may serve as rails.
type List struct {
	interfaces []string
	prefixes   []netip.Prefix
	// Addrs are the entries that are single addresses.
	Addrs []netip.Addr
}

// maxInterfaceName is Linux's limit.
const maxInterfaceName = 15

// Parse reads entries. An interface need not exist, since hosts often share one setting.
func Parse(entries []string) (l List, _ error) {
	for _, entry := range entries {
		if addr, err := netip.ParseAddr(entry); err == nil && (addr.IsGlobalUnicast() || addr.IsLoopback()) {
			l.Addrs = append(l.Addrs, addr.Unmap())
		} else if prefix, err := netip.ParsePrefix(entry); err == nil {
			l.prefixes = append(l.prefixes, prefix.Masked())
		} else if len(entry) <= maxInterfaceName && !strings.ContainsAny(entry, "/:*? \t") && strings.Trim(entry, "0123456789.") != "" {
			l.interfaces = append(l.interfaces, entry)
		} else {
			return l, fmt.Errorf("%q is not an interface such as ib1, a prefix such as 192.0.2.0/24 or one of this host's addresses", entry)
		}
	}
	return l, nil
}

// A Rail is a local address, and the peers' addresses that may be dialed from it.
type Rail struct {
	Local   netip.Addr
	Reaches netip.Prefix
}

// Select returns the rails among addrs. One that a listed prefix holds reaches all
// of that prefix, and any other its own subnet.
func (l List) Select(addrs []hostaddr.Addr) (rails []Rail) {
	for _, a := range addrs {
		if i := slices.IndexFunc(l.prefixes, func(p netip.Prefix) bool { return p.Contains(a.Addr()) }); i >= 0 {
			rails = append(rails, Rail{a.Addr(), l.prefixes[i]})
		} else if slices.Contains(l.interfaces, a.Interface.Name) || slices.Contains(l.Addrs, a.Addr()) {
			rails = append(rails, Rail{a.Addr(), a.Masked()})
		}
	}
	return rails
}

// A Pair is the two ends of a rail.
type Pair struct{ Local, Remote netip.Addr }

// Pairs returns dialed, and then a pair for each offered address that one of the
// rails reaches. It picks the nearest local address, and among equals one that no
// earlier pair has. A peer thus cannot aim this host outside its own rails.
func Pairs(rails []Rail, dialed Pair, offered []netip.Addr) []Pair {
	pairs := []Pair{dialed}
	for _, remote := range offered {
		best, bestScore := Pair{}, -1
		for _, r := range rails {
			score := 2 * nearness(r.Local, remote)
			if !slices.ContainsFunc(pairs, func(p Pair) bool { return p.Local == r.Local }) {
				score++
			}
			if r.Reaches.Contains(remote) && r.Local != remote && score > bestScore {
				best, bestScore = Pair{r.Local, remote}, score
			}
		}
		if bestScore >= 0 && !slices.ContainsFunc(pairs, func(p Pair) bool { return p.Remote == remote }) {
			pairs = append(pairs, best)
		}
	}
	return pairs
}

// nearness counts the leading bytes that two addresses share, the last aside,
// which tells hosts apart and not networks.
func nearness(a, b netip.Addr) (n int) {
	for x, y := a.As16(), b.As16(); n < len(x)-1 && x[n] == y[n]; {
		n++
	}
	return n
}
