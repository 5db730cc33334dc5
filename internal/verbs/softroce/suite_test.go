package softroce_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/testkit/verbstest"
)

// suiteHost also checks that the suite's closes leave nothing counted.
func suiteHost(t *testing.T, d *simnet.Device) verbstest.Host {
	t.Cleanup(func() {
		if live := d.Live(); live != (simnet.Objects{}) && !t.Failed() {
			t.Errorf("still open: %+v", live)
		}
		d.Close()
	})
	return verbstest.Host{Driver: d, Addr: d.Addr()}
}

func TestDriverSuiteInMemory(t *testing.T) {
	for name, c := range map[string]struct {
		a, b    netip.Addr
		profile simnet.Profile
		faults  simnet.Faults
	}{
		"IPv4":      {a: addrA, b: addrB},
		"IPv6":      {a: netip.MustParseAddr("2001:db8::1"), b: netip.MustParseAddr("2001:db8::2")},
		"itself":    {a: addrA, b: addrA},
		"modest":    {a: addrA, b: addrB, profile: simnet.Profile{MTU: 256, MaxInline: 32, CompletionVectors: 1}},
		"repeating": {a: addrA, b: addrB, faults: simnet.Faults{Duplicate: 0.3, Spread: 100 * time.Microsecond}},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.Run(t, func(t *testing.T) (dialer, listener verbstest.Host) {
				n := simnet.NewNetwork(1)
				n.SetFaults(c.faults)
				dialer = suiteHost(t, must(n.Attach(c.a, c.profile)))
				if c.a == c.b {
					return dialer, dialer
				}
				return dialer, suiteHost(t, must(n.Attach(c.b, c.profile)))
			})
		})
	}
}
