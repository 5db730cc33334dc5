package rdma_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/quota"
)

// storm makes n dials at once, and returns those that succeed and the others' errors.
func storm(t *testing.T, from *Node, to netip.AddrPort, n int) (ends []End, errs []error) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			e, err := from.TryDial(t, to, nil, 0)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				errs = append(errs, err)
			} else {
				ends = append(ends, e)
			}
		})
	}
	wg.Wait()
	return ends, errs
}

func closeAll(t *testing.T, ends []End) {
	var wg sync.WaitGroup
	for _, e := range ends {
		wg.Go(func() {
			if err := e.Close(); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

func TestChurn(t *testing.T) {
	for _, noResize := range []bool{false, true} {
		t.Run(fmt.Sprint("no resize ", noResize), func(t *testing.T) {
			Simulate(t, Both(simnet.Profile{NoResize: noResize}), func(t *testing.T, w *World) {
				type tally struct {
					live       simnet.Objects
					goroutines int
					pinned     int64
				}
				var first tally
				for round := range 10 {
					ends, errs := storm(t, w.Client.Node, w.Listener.Addr(), 500)
					Check(t, errors.Join(errs...))
					for range 500 {
						ends = append(ends, Accept(t, w.Listener))
					}
					Pass(0)
					open := w.Server.DeviceStats()
					if open.QPs != 500 || open.Pollers > 4 || !noResize && open.CQs > 4 || noResize && open.CQs <= 4 {
						t.Fatalf("round %d: %+v", round, open)
					}
					if round > 0 && Goroutines(t) > first.goroutines+5 {
						t.Fatalf("%d goroutines with connections and %d without", Goroutines(t), first.goroutines)
					}
					closeAll(t, ends)
					Pass(0)
					now := tally{w.Server.Driver.Live(), Goroutines(t), w.Server.DeviceStats().PinnedBytes}
					if round == 0 {
						first = now
					}
					if now.live != first.live || now.pinned != first.pinned || now.live.QPs != 0 {
						t.Fatalf("round %d leaves %+v, and the first left %+v", round, now, first)
					}
				}
				if Pass(time.Minute); w.Server.DeviceStats().CQs != 0 {
					t.Errorf("%d empty queues are kept", w.Server.DeviceStats().CQs)
				}
			})
		})
	}
}

func TestBacklogIsBounded(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		w.Server.SetBacklog(100)
		ends, errs := storm(t, w.Client.Node, w.Listener.Addr(), 500)
		if len(ends) != 100 || w.Server.Driver.Live().QPs != 100 || len(w.Server.Events(report.EventRefused)) != 400 {
			t.Fatalf("%d dials succeed, on %d queue pairs", len(ends), w.Server.Driver.Live().QPs)
		}
		WantReason(t, errs[0], report.Refused, "backlog")
		Accept(t, w.Listener)
		Pass(0)
		last := w.Client.MustDial(t, w.Listener.Addr())
		Pass(0)

		w.Listener.Close()
		if live := w.Server.Driver.Live(); live.QPs != 1 {
			t.Errorf("the closed listener keeps %+v", live)
		}
		Pass(0)
		n := 0
		for _, e := range append(ends, last) {
			if _, err := e.Link.Peek(); errors.Is(err, link.ErrNotAccepted) {
				n++
			}
		}
		if n != 100 {
			t.Errorf("%d of the 100 that nobody took are reset", n)
		}
	})
}

func TestFailedDialsLeakNothing(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		silent := netip.MustParseAddrPort("192.0.2.99:1")
		w.Network.Blackhole(silent.Addr(), true)
		a, b := w.Pair()
		client, server := w.Client.Driver.Live(), w.Server.Driver.Live()

		_, errs := storm(t, w.Client.Node, netip.AddrPortFrom(w.Server.Addr, 1), 1000)
		WantReason(t, errs[999], report.NoListener)
		WantError(t, errs[0], syscall.ECONNREFUSED)
		_, errs = storm(t, w.Client.Node, silent, 100)
		WantReason(t, errs[99], report.Timeout)
		_, errs = storm(t, w.Client.Node, netip.MustParseAddrPort("192.0.2.98:1"), 100)
		WantReason(t, errs[99], report.NoRoute)
		for i := range 1000 { // cancelled before the listener's answer has come
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*2*time.Microsecond)
			_, _, err := w.Client.Dial(ctx, Protocols[0], w.Listener.Addr(), rdma.DialOptions{})
			cancel()
			WantError(t, err, context.DeadlineExceeded)
		}

		Pass(10 * time.Second)
		if c, s := w.Client.Driver.Live(), w.Server.Driver.Live(); c != client || s != server {
			t.Errorf("left are\n%+v and\n%+v, want\n%+v and\n%+v", c, s, client, server)
		}
		select {
		case <-w.Listener.Accepted():
			t.Error("a dial that never committed is handed over")
		default:
		}
		Exchange(t, a, b)
	})
}

func TestUncommittedDialerIsDropped(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return p.Opcode == wire.Datagram })
		w.AddHost(w.Options.Client, func(c *rdma.Config) { c.AckTimeout, c.PeerTimeout = time.Hour, 10*PeerTimeout }).MustDial(t, w.Listener.Addr())
		select {
		case <-w.Listener.Accepted():
			t.Error("a link is handed over before its first frame")
		case <-time.After(PeerTimeout + time.Second):
		}
		if live := w.Server.Driver.Live(); live.QPs != 0 || len(w.Server.Events(report.EventRefused)) != 1 {
			t.Errorf("left are %+v, with events %v", live, w.Server.Events(report.EventRefused))
		}
	})
}

func TestEveryAllocationMayFail(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		for n, more := 1, true; more; n++ {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				h := map[string]Host{"dialer": w.Client, "listener": w.Server}[side]
				h.Driver.FailAllocation(n, syscall.ENOMEM)
				a, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
				more = !h.Driver.FailAllocation(0, nil)
				if err == nil {
					Exchange(t, a, Accept(t, w.Listener))
				} else if side == "dialer" {
					WantReason(t, err, report.Resources)
				} else {
					WantReason(t, err, report.Refused, "out of memory")
				}
				a, b := w.Pair()
				Exchange(t, a, b)
			})
		}
	}
}

func TestQuota(t *testing.T) {
	for _, limit := range []string{"hca_handle", "hca_object", "pd", "cq", "qp", "mr", "pinned_bytes", "conn"} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			for _, h := range []Host{w.Client, w.Server} {
				Check(t, h.Quota.SetLimits("soft0 "+limit+"=0"))
				_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, time.Second)
				if Pass(0); h == w.Server {
					WantReason(t, err, report.Refused, "resource limit")
					err = h.Events(report.EventRefused)[0].Err
				}
				WantReason(t, err, report.Quota)
				if refusal, ok := errors.AsType[*quota.LimitError](err); !ok || refusal.Resource.String() != limit {
					t.Errorf("got %v, want the limit on %s", err, limit)
				}
				Check(t, h.Quota.SetLimits("soft0 "+limit+"=max"))
			}
			_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, time.Second)
			Check(t, err)
		})
	}
}

func TestTenantsPayForTheirConnections(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		tenant, err := w.Client.Quota.NewChild("tenant")
		Check(t, err)
		Check(t, tenant.SetLimits("soft0 conn=1"))
		a, err := w.Client.TryDial(t, w.Listener.Addr(), tenant, 0)
		Check(t, err)
		b := Accept(t, w.Listener)
		_, err = w.Client.TryDial(t, w.Listener.Addr(), tenant, 0)
		WantReason(t, err, report.Quota, "tenant")
		w.Pair()
		grow(t, a, b)
		Pass(0)
		for r, want := range map[quota.Resource]int64{quota.Conn: 1, quota.QP: 1, quota.MR: 3, quota.CQ: 0, quota.PD: 0, quota.HCAHandle: 0} {
			if got := Use(tenant, r); got != want {
				t.Errorf("the tenant pays for %d of %v, want %d", got, r, want)
			}
		}
		live := w.Client.Driver.Live()
		if got, want := Use(w.Client.Quota, quota.HCAObject), live.PDs+live.MRs+live.CQs+live.QPs; got != int64(want) {
			t.Errorf("%d objects are charged, and the device has %d", got, want)
		}
	})
}

func TestListenerWaitsForItsPort(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		second := w.Server.Listen(Protocols, w.Listener.Addr(), rdma.ListenOptions{})
		defer second.Close()
		Pass(time.Minute)
		WantReason(t, second.Live(), report.InUse)
		if n := w.Server.Driver.Live().Devices; n != 0 {
			t.Errorf("listening opened %d devices", n)
		}
		w.Listener.Close()
		Pass(rdma.LastRetry)
		Check(t, second.Live())
		Exchange(t, w.Client.MustDial(t, second.Addr()), Accept(t, second))
	})
}

// The software device refuses a larger MTU, where the kernel leaves it to the greeting.
func TestMTUsDiffer(t *testing.T) {
	small := simnet.Profile{MTU: 1024}
	Simulate(t, Options{Client: small}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Transfer(t, a, b, 1<<20)
		Transfer(t, b, a, 1<<20)
	})
	Simulate(t, Options{Server: small}, func(t *testing.T, w *World) {
		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
		WantReason(t, err, report.Incompatible, "MTU")
	})
}

// stub is a driver with nothing behind its list of devices.
type stub struct {
	verbs.Driver
	devices []verbs.DeviceInfo
	err     error
	asked   atomic.Int32
}

func (s *stub) Devices() ([]verbs.DeviceInfo, error) {
	s.asked.Add(1)
	return s.devices, s.err
}

func TestHostWithoutRDMA(t *testing.T) {
	addr := netip.MustParseAddrPort("192.0.2.1:9000")
	for missing, reason := range map[error]report.Reason{
		verbs.ErrNoLibrary: report.NoLibrary, verbs.ErrNoProvider: report.NoProvider,
		verbs.ErrNoDevice: report.NoDevice, verbs.ErrNoPermission: report.NoPermission,
	} {
		synctest.Test(t, func(t *testing.T) {
			driver := &stub{err: fmt.Errorf("%w: the remedy", missing)}
			n := NewNode(t, driver, addr.Addr())
			var err error
			if allocs := testing.AllocsPerRun(100, func() {
				_, _, err = n.Dial(t.Context(), Protocols[0], addr, rdma.DialOptions{FallbackDelay: time.Second})
			}); allocs != 0 || driver.asked.Load() != 1 {
				t.Errorf("a dial allocates %v times, and the driver is asked %d times", allocs, driver.asked.Load())
			}
			WantReason(t, err, reason, "the remedy")
			l := n.Listen(Protocols, addr, rdma.ListenOptions{})
			defer l.Close()
			WantReason(t, l.Live(), reason)
			if Pass(time.Hour); driver.asked.Load() > int32(time.Hour/rdma.BareRetry)+10 {
				t.Errorf("the listener asks %d times in an hour", driver.asked.Load())
			}
		})
	}
}

// The stub would panic if either call went on to the connection manager.
func TestLoopbackNeverReachesTheKernel(t *testing.T) {
	n := NewNode(t, &stub{devices: []verbs.DeviceInfo{{Name: "mlx5_0"}}}, netip.Addr{})
	for _, text := range []string{"127.0.0.1:9000", "127.9.9.9:0", "[::1]:9000", "[::ffff:127.0.0.1]:9000"} {
		addr := netip.MustParseAddrPort(text)
		l := n.Listen(Protocols, addr, rdma.ListenOptions{})
		WantReason(t, l.Live(), report.NoRoute, "loopback")
		l.Close()
		_, err := n.TryDial(t, addr, nil, 0)
		WantReason(t, err, report.NoRoute, "loopback")
	}
}

func TestRouteIsExplainedByItsInterface(t *testing.T) {
	devices := []verbs.DeviceInfo{{Name: "mlx5_0", Ports: []verbs.Port{
		{Number: 1, Interface: "ib0", Active: true}, {Number: 2, Interface: "ib1"},
	}}}
	WantReason(t, rdma.ExplainInterface(devices, "flannel.1", verbs.Route{}, syscall.ENODEV), report.NoRoute, "flannel.1")
	WantReason(t, rdma.ExplainInterface(devices, "ib1", verbs.Route{}, syscall.ENODEV), report.PortDown, "mlx5_0 port 2")
	if err := rdma.ExplainInterface(devices, "ib0", verbs.Route{}, syscall.ENODEV); err != nil {
		t.Errorf("a healthy port is blamed: %v", err)
	}
}
