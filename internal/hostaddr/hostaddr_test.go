package hostaddr

import (
	"net"
	"net/netip"
	"testing"
)

func TestInterfaceOf(t *testing.T) {
	for _, a := range All() {
		if iface, ok := InterfaceOf(a.Addr().WithZone(a.Interface.Name)); !ok || a.Addr().Is6() && iface.Index != a.Interface.Index {
			t.Errorf("%v of %s is on %q, %v", a.Addr(), a.Interface.Name, iface.Name, ok)
		}
	}
	for _, text := range []string{"127.9.9.9", "::ffff:127.0.0.1"} {
		if iface, _ := InterfaceOf(netip.MustParseAddr(text)); iface.Flags&net.FlagLoopback == 0 {
			t.Errorf("%s is on %q, want the loopback interface", text, iface.Name)
		}
	}
	for _, text := range []string{"203.0.113.77", "::1%absent0"} {
		if iface, ok := InterfaceOf(netip.MustParseAddr(text)); ok {
			t.Errorf("%s is on %s, want no interface", text, iface.Name)
		}
	}
}
