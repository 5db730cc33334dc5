package rdma_test

import (
	"cmp"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
)

func TestUnansweredIWARPDialsStallNothing(t *testing.T) {
	Simulate(t, Profiles["iWARP"], func(t *testing.T, w *World) {
		slow := &tap{stuck: make(chan struct{})}
		defer close(slow.stuck)
		h := w.AddHost(Profiles["iWARP"].Client, slow.install)
		for i := range byte(2 * rdma.MaxSlowCalls) {
			silent := netip.AddrFrom4([4]byte{192, 0, 2, 100 + i})
			w.Network.Blackhole(silent, true)
			_, err := h.TryDial(t, netip.AddrPortFrom(silent, 1), nil, time.Second)
			WantReason(t, err, report.Timeout)
		}
		Exchange(t, h.MustDial(t, w.Listener.Addr()), Accept(t, w.Listener))
	})
}

func TestIWARPRemedies(t *testing.T) {
	o := Profiles["iWARP"]
	o.Tune = func(c *rdma.Config) { c.RetryCount = 0 }
	Simulate(t, o, func(t *testing.T, w *World) {
		second := w.Server.Listen(Protocols, w.Listener.Addr(), rdma.ListenOptions{IWARP: true})
		defer second.Close()
		WantReason(t, second.Live(), report.InUse, "iwpmd", "VERBLINE_PATHS=rdma")

		a, b := w.Pair()
		a.Link.Reset()
		err := ReadError(b)
		if WantError(t, err, syscall.ECONNRESET); strings.Contains(err.Error(), "retry") {
			t.Errorf("%q blames a count that iWARP does not have", err)
		}
	})
}

// A mixedHost lists a RoCE device, which has no address, beside the iWARP one.
type mixedHost struct{ verbs.Driver }

func (m mixedHost) Devices() ([]verbs.DeviceInfo, error) {
	devices, err := m.Driver.Devices()
	return append(devices, verbs.DeviceInfo{Name: "roce0", Transport: verbs.RoCE, Addr: netip.MustParseAddr("192.0.2.200")}), err
}

func TestIWARPIsLeftOutUnlessAskedFor(t *testing.T) {
	for _, mixed := range []bool{false, true} {
		Simulate(t, Profiles["iWARP"], func(t *testing.T, w *World) {
			h := w.AddHost(simnet.Adapters["irdma"], func(c *rdma.Config) {
				if mixed {
					c.Driver = mixedHost{c.Driver}
				}
			})
			for _, addr := range []netip.Addr{h.Addr, netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
				l := h.Listen(Protocols, netip.AddrPortFrom(addr, 9000), rdma.ListenOptions{})
				Pass(time.Minute)
				if WantReason(t, l.Live(), report.Unsupported, "VERBLINE_IWARP"); h.Driver.Listeners() != 0 {
					t.Errorf("a listener on %v has taken the TCP port", addr)
				}
				l.Close()
			}
			_, _, err := h.Dial(t.Context(), Protocols[0], w.Listener.Addr(), rdma.DialOptions{})
			if WantReason(t, err, report.Unsupported, "VERBLINE_IWARP"); h.Driver.Counters()["sent_pkts"] != 0 {
				t.Error("a request went to the TCP port")
			}
		})
	}
}

func TestIWARPWildcardListensAddressByAddress(t *testing.T) {
	Simulate(t, Profiles["iWARP"], func(t *testing.T, w *World) {
		var listener verbs.ID
		w.Server.Driver.RewriteEvents(func(event *verbs.CMEvent) { listener = cmp.Or(listener, event.Listener) })
		l := w.Server.ListenOn(t, netip.MustParseAddrPort("[::]:0"))
		at := netip.AddrPortFrom(w.Server.Addr, l.Addr().Port())
		Exchange(t, w.Client.MustDial(t, at), Accept(t, l))
		if route, err := listener.Route(); err != nil || route.Local != at || !l.Addr().Addr().IsUnspecified() {
			t.Errorf("the listener on %v took the request on %v: %v", l.Addr(), route.Local, err)
		}

		w.Server.Driver.Remove()
		Pass(time.Minute)
		WantReason(t, l.Live(), report.NoDevice)
		w.Server.Driver.Restore()
		Pass(time.Minute)
		Exchange(t, w.Client.MustDial(t, at), Accept(t, l))
	})
}
