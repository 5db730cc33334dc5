package rails

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/hostaddr"
)

func TestPairs(t *testing.T) {
	var host []hostaddr.Addr
	for i, prefix := range []string{"10.0.0.1/24", "10.0.1.1/24", "10.0.2.1/24", "10.0.2.11/24"} {
		host = append(host, hostaddr.Addr{Prefix: netip.MustParsePrefix(prefix), Interface: net.Interface{Name: fmt.Sprint("ib", i)}})
	}
	dialed := Pair{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")}
	for _, c := range []struct{ list, offered, want string }{
		{"", "10.0.1.2", "[]"},
		{"ib1", "10.0.2.2 10.0.1.2", "[{10.0.1.1 10.0.1.2}]"},
		{"10.0.1.1 absent0", "10.0.1.2", "[{10.0.1.1 10.0.1.2}]"},
		{"ib2 ib3", "10.0.2.2 10.0.2.12", "[{10.0.2.1 10.0.2.2} {10.0.2.11 10.0.2.12}]"},
		{"10.0.0.0/16", "10.0.2.2 10.0.1.2 10.0.9.2", "[{10.0.2.1 10.0.2.2} {10.0.1.1 10.0.1.2} {10.0.2.11 10.0.9.2}]"},
		{"ib0 ib1", "192.0.2.9 10.0.1.1 10.0.0.2 2001:db8::1", "[]"}, // elsewhere, itself, the dialed one
	} {
		list, err := Parse(strings.Fields(c.list))
		var offered []netip.Addr
		for text := range strings.FieldsSeq(c.offered) {
			offered = append(offered, netip.MustParseAddr(text))
		}
		if got := Pairs(list.Select(host), dialed, offered); err != nil || got[0] != dialed || fmt.Sprint(got[1:]) != c.want {
			t.Errorf("rails %q, offered %q: got %v, %v; want the dialed pair and %s", c.list, c.offered, got, err, c.want)
		}
	}
}

func TestBadEntriesAreNamed(t *testing.T) {
	for _, entry := range []string{"10.0.0.0/33", "10.0.1", "0.0.0.0", "ib*", "fe80::1", "", "a-name-that-is-too-long"} {
		if _, err := Parse([]string{"ib0", entry}); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("%q", entry)) {
			t.Errorf("%q: %v", entry, err)
		}
	}
}
