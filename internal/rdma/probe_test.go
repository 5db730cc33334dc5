package rdma_test

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

const delay = 300 * time.Millisecond

// wantUnanswered dials with a fallback, and checks that the dial gives up after wait.
func wantUnanswered(t *testing.T, from Host, to netip.AddrPort, wait time.Duration) {
	t.Helper()
	began := time.Now()
	_, err := from.TryDial(t, to, nil, delay)
	if WantReason(t, err, report.Timeout); time.Since(began) != wait {
		t.Fatalf("the dial failed after %v, want %v", time.Since(began), wait)
	}
}

// filterRequests shows the port of each connection request to keep, repeats included.
func filterRequests(w *World, keep func(m *wire.Message, port uint16) bool) {
	w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
		var m wire.Message
		if p.Opcode != wire.Datagram || m.Parse(p.Payload) != nil || m.Kind != wire.REQ {
			return true
		}
		_, to, _, _ := m.Addrs()
		return keep(&m, to.Port())
	})
}

func wantNothingSeen(t *testing.T, w *World) {
	t.Helper()
	select {
	case <-w.Listener.Accepted():
		t.Error("the server was given a connection")
	default:
	}
	if events, live := w.Server.Events(report.EventRefused), w.Server.Driver.Live(); len(events) > 0 || live.Devices > 0 {
		t.Errorf("the server reported %v and holds %+v", events, live)
	}
}

func TestSilentHostCostsOneDelay(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		var requests atomic.Int32
		last := uint32(0)
		filterRequests(w, func(m *wire.Message, _ uint16) bool {
			if m.Sender != last {
				last = m.Sender
				requests.Add(1)
			}
			return false
		})
		wantUnanswered(t, w.Client, w.Listener.Addr(), delay)
		for i := range uint16(360) { // an hour, on any port
			wantUnanswered(t, w.Client, netip.AddrPortFrom(w.Server.Addr, 1+i), 0)
			Pass(10 * time.Second)
		}
		if n := requests.Load(); n < 30 || n > 40 {
			t.Errorf("%d requests in an hour, want a back-off to one in two minutes", n)
		}

		Pass(10 * time.Minute)
		paused := requests.Load()
		if Pass(time.Hour); requests.Load() != paused || w.Client.Driver.Live() != (simnet.Objects{}) {
			t.Errorf("a host that nobody dials is still probed, or %+v is held", w.Client.Driver.Live())
		}

		w.Network.SetFilter(nil)
		wantUnanswered(t, w.Client, w.Listener.Addr(), 0) // and probing starts again
		Pass(0)
		wantNothingSeen(t, w)
		a, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
		Check(t, err)
		Exchange(t, a, Accept(t, w.Listener))
	})
}

// The kernel answers for the host, but not for a process that is stopped.
func TestStoppedListenerCostsOneDelay(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		stopped := w.Listener.Addr()
		filterRequests(w, func(_ *wire.Message, port uint16) bool { return port != stopped.Port() })
		wantUnanswered(t, w.Client, stopped, delay)
		for range 20 {
			Pass(5 * time.Second)
			wantUnanswered(t, w.Client, stopped, 0)
		}
		_, err := w.Client.TryDial(t, netip.AddrPortFrom(stopped.Addr(), 1), nil, delay)
		WantReason(t, err, report.NoListener) // the rest of the host is not passed over

		w.Network.SetFilter(nil)
		Pass(time.Minute)
		wantNothingSeen(t, w)
		_, err = w.Client.TryDial(t, stopped, nil, delay)
		Check(t, err)
	})
}

// A peer that answers probes, but never a dial in time, must not cost every dial a delay.
func TestBackoffOutlastsAnsweredProbes(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		filterRequests(w, func(m *wire.Message, _ uint16) bool {
			_, _, private, _ := m.Addrs()
			return string(private[:4]) == "VBLP"
		})
		waited := 0
		for range 600 {
			began := time.Now()
			if _, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay); err == nil || time.Since(began) > 0 {
				waited++
			}
			Pass(time.Second)
		}
		if waited > 12 {
			t.Errorf("%d of 600 dials waited", waited)
		}
	})
}

type slowOpener struct{ verbs.Driver }

func (d slowOpener) Open(name string) (verbs.Device, error) {
	time.Sleep(10 * delay)
	return d.Driver.Open(name)
}

func TestOpeningTheDeviceIsNotPartOfTheDelay(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Delay: delay / 3})
		h := w.AddHost(simnet.Profile{}, func(c *rdma.Config) { c.Driver = slowOpener{c.Driver} })
		_, err := h.TryDial(t, w.Listener.Addr(), nil, delay)
		Check(t, err)
	})
}

func TestAnswerAfterTheDelayGivesTheServerNoConnection(t *testing.T) {
	for _, profile := range []string{"best", "iWARP"} {
		Simulate(t, Profiles[profile], func(t *testing.T, w *World) {
			w.Network.SetFaults(simnet.Faults{Delay: delay * 2 / 3})
			wantUnanswered(t, w.Client, w.Listener.Addr(), delay)
			select {
			case <-w.Listener.Accepted():
				t.Errorf("%s: the server has a connection for a dial that fell back", profile)
			case <-time.After(time.Minute):
			}
		})
	}
}

func TestBusyListenerGetsMoreTime(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		// The first request and its first repeat are lost, so its answer takes 403 ms.
		var lost atomic.Int32
		filterRequests(w, func(*wire.Message, uint16) bool { return lost.Add(1) == 2 || lost.Load() > 3 })
		dial := func(ctx context.Context) error {
			lost.Store(0)
			unlucky := Start(func() error {
				l, addrs, err := w.Client.Dial(ctx, Protocols[0], w.Listener.Addr(), rdma.DialOptions{FallbackDelay: delay})
				if err == nil {
					NewEnd(t, l, addrs)
				}
				return err
			})
			Pass(0)
			w.Client.MustDial(t, w.Listener.Addr())
			return unlucky()
		}
		Check(t, dial(t.Context()))

		ctx, cancel := context.WithTimeout(t.Context(), 2*delay) // the rest is for the fallback
		defer cancel()
		WantReason(t, dial(ctx), report.Timeout, "no answer")
		lost.Store(3)
		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
		Check(t, err) // and that failure is not held against the listener
	})
}
