//go:build kernel

package kernel

import (
	"net/netip"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// IPVS puts every Service address on a dummy interface, and sends its traffic elsewhere.
func TestKernelDummyAddressIsNotLocal(t *testing.T) {
	here := guest.Local(t)
	here.Change(t, "ip link add ipvs0 type dummy; ip addr add 198.18.0.1/32 dev ipvs0; ip link set ipvs0 up", "ip link del ipvs0")
	node := open(t, []verbline.Path{verbline.PathSHM, verbline.PathTCP})
	port := portOf(listen(t, node, ":0"))
	dial(t, verbline.Dialer{Node: node}, at(here.Addr, port), verbline.PathSHM)
	dial(t, verbline.Dialer{Node: node}, at(netip.MustParseAddr("198.18.0.1"), port), verbline.PathTCP)
	if got := node.Stats().Fallbacks; len(got) != 1 || got[0].Reason != verbline.ReasonNotLocal {
		t.Errorf("fallbacks %+v", got)
	}
}
