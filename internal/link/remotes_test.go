package link

import (
	"net/netip"
	"testing"
)

func TestRemoteAddrsNeverRepeat(t *testing.T) {
	var r RemoteAddrs
	want := netip.MustParseAddrPort("192.0.2.1:40000")
	seen := map[netip.AddrPort]bool{}
	for i := range lastPort - firstPort + 1 {
		got, ok := r.Claim(want)
		if !ok || seen[got] || got.Addr() != want.Addr() || (i == 0) != (got == want) {
			t.Fatalf("claim %d gives %v, %v", i, got, ok)
		}
		if seen[got] = true; got.Port() == ephemeralPort {
			break
		}
	}
	for port := ephemeralPort; port <= lastPort; port++ {
		r.used[netip.AddrPortFrom(want.Addr(), uint16(port))] = true
	}
	if got, ok := r.Claim(want); ok {
		t.Errorf("%v is given out twice", got)
	}
	r.Release(want)
	if got, _ := r.Claim(netip.AddrPortFrom(want.Addr(), 0)); got != want {
		t.Errorf("got %v, want the one that was released", got)
	}
}
