package rdma

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

func TestUnansweredIWARPDialsStallNothing(t *testing.T) {
	simulate(t, profiles["iWARP"], func(t *testing.T, w *world) {
		slow := &tap{stuck: make(chan struct{})}
		defer close(slow.stuck)
		h := w.addHost(profiles["iWARP"].client, slow.install)
		for i := range byte(2 * controlCalls) {
			silent := netip.AddrFrom4([4]byte{192, 0, 2, 100 + i})
			w.network.Blackhole(silent, true)
			_, err := h.tryDial(t, netip.AddrPortFrom(silent, 1), nil, time.Second)
			wantReason(t, err, report.Timeout)
		}
		exchange(t, h.dial(t, w.listener.Addr()), accept(t, w.listener))
	})
}

func TestIWARPWriteEndsOnAnAnswer(t *testing.T) {
	simulate(t, profiles["iWARP"], func(t *testing.T, w *world) {
		a, b := w.pair()
		_, remote := register(t, b, 4096, link.PeerWrite)
		_, local := register(t, a, 4096, 0)
		// Only the answer to a READ has a payload.
		w.network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return !p.Opcode.IsResponse() || len(p.Payload) == 0 })
		done := make(chan error, 1)
		check(t, a.link.Start(&link.Operation{
			Verb: link.Write, Local: local, Remote: remote.Key(), Length: 4096, Done: func(err error) { done <- err },
		}))
		if pass(0); len(done) > 0 {
			t.Error("the WRITE ended on its own completion")
		}
		w.network.SetFilter(nil)
		check(t, <-done)
	})
}

func TestIWARPRemedies(t *testing.T) {
	o := profiles["iWARP"]
	o.tune = func(c *Config) { c.RetryCount = 0 }
	simulate(t, o, func(t *testing.T, w *world) {
		second := w.server.Listen(w.listener.Addr(), false, nil)
		defer second.Close()
		wantReason(t, second.Live(), report.InUse, "iwpmd", "VERBLINE_PATHS=rdma")

		a, b := w.pair()
		a.link.fail(faultClosed)
		err := readError(b)
		if wantError(t, err, syscall.ECONNRESET); strings.Contains(err.Error(), "retry") {
			t.Errorf("%q blames a count that iWARP does not have", err)
		}
	})
}
