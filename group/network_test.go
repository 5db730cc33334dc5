package group

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/hostaddr"
)

func TestNetworkPicksAnAddress(t *testing.T) {
	on := func(name, prefix string, flags net.Flags) hostaddr.Addr {
		return hostaddr.Addr{Prefix: netip.MustParsePrefix(prefix), Interface: net.Interface{Name: name, Flags: flags}}
	}
	own := []hostaddr.Addr{
		on("eth0", "198.51.100.7/24", net.FlagRunning),
		on("ib0", "192.0.2.7/24", net.FlagRunning),
		on("ib1", "fe80::7/64", net.FlagRunning),
		on("ib1", "2001:db8::7/64", net.FlagRunning),
		on("ib2", "203.0.113.7/24", 0),
	}
	for network, want := range map[string]string{
		"ib0":                 "192.0.2.7",
		"ib1":                 "2001:db8::7",
		"192.0.0.0/16":        "192.0.2.7",
		"192.0.2.99/24":       "192.0.2.7",
		"2001:db8::/32":       "2001:db8::7",
		"ibp5s0, ib0, eth0":   "192.0.2.7",
		"192.0.2.6,192.0.2.7": "192.0.2.7",
		"ib2":                 `the network (VERBLINE_GROUP_ADDR) is "ib2"; want an address, a prefix or a running interface of this host, which has 198.51.100.7/24 on eth0,`,
		",":                   `the network (VERBLINE_GROUP_ADDR) is ","`,
		"192.0.2.0/33":        `the network (VERBLINE_GROUP_ADDR) has "192.0.2.0/33"; want a prefix`,
	} {
		addr, err := addrIn(network, own)
		if got := strings.TrimPrefix(fmt.Sprint(addr, " ", err), "invalid IP "); !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %s, want %s", network, got, want)
		}
	}
}

// Every rank has the same setting, and Master is on another network.
func TestNetworkLeavesJoiningAtMaster(t *testing.T) {
	needLinux(t)
	cs := configs(t, 2, overTCP)
	for rank := range cs {
		cs[rank].Network = "127.0.0.0/8"
	}
	gs := joined(t, cs)
	if got := gs[1].remotes.ranks[0].addrs.own.Addr().String(); got != "127.0.0.1" {
		t.Errorf("rank 0 listens for messages on %s, and joined on %s", got, cs[0].Master)
	}
}

func joined(t *testing.T, cs []Config) []*Group {
	t.Helper()
	gs, errs := joinAll(t, cs)
	for _, err := range errs {
		must(t, err)
	}
	return gs
}

// besideFabric returns ranks whose devices are not on the addresses by which they join.
func besideFabric(t *testing.T, size int) []Config {
	needLinux(t)
	cs := configs(t, size, func(int) verbline.Config {
		return verbline.Config{Paths: []verbline.Path{verbline.PathRDMA, verbline.PathTCP}, SoftRoCE: loopback()}
	})
	master := freeMaster(t)
	for rank := range cs {
		cs[rank].Addr, cs[rank].Master = netip.Addr{}, master
	}
	return cs
}

func expectPath(t *testing.T, gs []*Group, from, to int, want verbline.Path) {
	t.Helper()
	must(t, gs[from].Send(t.Context(), to, message(from, 100)))
	expect(t, gs[to], from, message(from, 100))
	if got, _ := gs[from].Path(to); got != want {
		t.Errorf("rank %d reaches rank %d over %v, want %v", from, to, got, want)
	}
}

func TestRanksPreferTheirRDMAAddresses(t *testing.T) {
	gs := joined(t, besideFabric(t, 2))
	expectPath(t, gs, 0, 1, verbline.PathRDMA)
	expectPath(t, gs, 1, 0, verbline.PathRDMA)
}

func TestUnreachableRDMAAddressFallsBack(t *testing.T) {
	gs := joined(t, besideFabric(t, 2))
	offered := gs[0].remotes.ranks[1].addrs.fabric
	offered[0] = netip.AddrPortFrom(offered[0].Addr(), 1) // where nobody listens
	expectPath(t, gs, 0, 1, verbline.PathTCP)
}

func TestChosenAddressIsTheOnlyOne(t *testing.T) {
	cs := besideFabric(t, 2)
	cs[1].Addr = loopback()
	if got := joined(t, cs)[0].remotes.ranks[1].addrs; len(got.fabric) != 0 {
		t.Errorf("rank 1 listens on %v", got)
	}
}

func TestFabricChoosesItsOwnSubnetFirst(t *testing.T) {
	f := fabric{local: []netip.Prefix{netip.MustParsePrefix("192.0.2.1/24")}}
	for offered, want := range map[string]string{
		"[2001:db8::2]:1 203.0.113.2:1 192.0.2.2:1": "192.0.2.2:1",
		"[2001:db8::2]:1 203.0.113.2:1":             "203.0.113.2:1",
		"[2001:db8::2]:1":                           "invalid AddrPort",
	} {
		addrs, err := parseAddresses([]byte("198.51.100.2:1 " + offered))
		must(t, err)
		if got, _ := f.choose(addrs.fabric); got.String() != want {
			t.Errorf("of %s it chose %v", offered, got)
		}
	}
}

func TestFeaturesNeedEveryRank(t *testing.T) {
	salt := strings.Repeat("7", saltBytes)
	for parts, want := range map[[2]string]features{
		{salt + "\x01", "\xff"}: featureFabricAddrs,
		{salt + "\x01", "\x00"}: 0,
		{salt, "\x01"}:          0,
	} {
		if got := commonFeatures([][]byte{[]byte(parts[0]), []byte(parts[1])}); got != want {
			t.Errorf("%q give features %d", parts, got)
		}
	}
}
