package rdma_test

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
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
		second := w.Server.Listen(Protocols, w.Listener.Addr(), false, nil)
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
