package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/quota"
)

// storm makes n dials at once, and returns those that succeed and the others' errors.
func storm(t *testing.T, from *node, to netip.AddrPort, n int) (ends []end, errs []error) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			e, err := from.tryDial(t, to, nil, 0)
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

func closeAll(t *testing.T, ends []end) {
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
			simulate(t, both(simnet.Profile{NoResize: noResize}), func(t *testing.T, w *world) {
				type tally struct {
					live       simnet.Objects
					goroutines int
					pinned     int64
				}
				var first tally
				for round := range 10 {
					ends, errs := storm(t, w.client.node, w.listener.Addr(), 500)
					check(t, errors.Join(errs...))
					for range 500 {
						ends = append(ends, accept(t, w.listener))
					}
					pass(0)
					open := w.server.stats()
					if open.QPs != 500 || open.Pollers > 4 || !noResize && open.CQs > 4 || noResize && open.CQs <= 4 {
						t.Fatalf("round %d: %+v", round, open)
					}
					if round > 0 && runtime.NumGoroutine() > first.goroutines+5 {
						t.Fatalf("%d goroutines with connections and %d without", runtime.NumGoroutine(), first.goroutines)
					}
					closeAll(t, ends)
					pass(0)
					now := tally{w.server.driver.Live(), runtime.NumGoroutine(), w.server.stats().PinnedBytes}
					if round == 0 {
						first = now
					}
					if now.live != first.live || now.pinned != first.pinned || now.live.QPs != 0 {
						t.Fatalf("round %d leaves %+v, and the first left %+v", round, now, first)
					}
				}
				if pass(time.Minute); w.server.stats().CQs != 0 {
					t.Errorf("%d empty queues are kept", w.server.stats().CQs)
				}
			})
		})
	}
}

func TestBacklogIsBounded(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		w.server.backlog = 100
		ends, errs := storm(t, w.client.node, w.listener.Addr(), 500)
		if len(ends) != 100 || w.server.driver.Live().QPs != 100 || len(w.server.events(report.EventRefused)) != 400 {
			t.Fatalf("%d dials succeed, on %d queue pairs", len(ends), w.server.driver.Live().QPs)
		}
		wantReason(t, errs[0], report.Refused, "backlog")
		accept(t, w.listener)
		pass(0)
		w.client.dial(t, w.listener.Addr())
		pass(0)

		w.listener.Close()
		if live := w.server.driver.Live(); live.QPs != 1 {
			t.Errorf("the closed listener keeps %+v", live)
		}
		pass(0)
		if n := len(w.client.events(report.EventConnFailed)); n != 100 {
			t.Errorf("%d of the 100 that nobody took are reset", n)
		}
	})
}

func TestFailedDialsLeakNothing(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		w.network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		silent := netip.MustParseAddrPort("192.0.2.99:1")
		w.network.Blackhole(silent.Addr(), true)
		a, b := w.pair()
		client, server := w.client.driver.Live(), w.server.driver.Live()

		_, errs := storm(t, w.client.node, netip.AddrPortFrom(w.server.addr, 1), 1000)
		wantReason(t, errs[999], report.NoListener)
		wantError(t, errs[0], syscall.ECONNREFUSED)
		_, errs = storm(t, w.client.node, silent, 100)
		wantReason(t, errs[99], report.Timeout)
		_, errs = storm(t, w.client.node, netip.MustParseAddrPort("192.0.2.98:1"), 100)
		wantReason(t, errs[99], report.NoRoute)
		for i := range 1000 { // cancelled before the listener's answer has come
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*2*time.Microsecond)
			_, _, err := w.client.Dial(ctx, netip.AddrPort{}, w.listener.Addr(), nil, 0)
			cancel()
			wantError(t, err, context.DeadlineExceeded)
		}

		pass(10 * time.Second)
		if c, s := w.client.driver.Live(), w.server.driver.Live(); c != client || s != server {
			t.Errorf("left are\n%+v and\n%+v, want\n%+v and\n%+v", c, s, client, server)
		}
		select {
		case <-w.listener.Accepted():
			t.Error("a dial that never committed is surfaced")
		default:
		}
		exchange(t, a, b)
	})
}

func TestUncommittedDialerIsDropped(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		w.network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return p.Opcode == wire.Datagram })
		w.client.config.AckTimeout = time.Hour
		w.client.clock.deadAfter *= 10
		w.client.dial(t, w.listener.Addr())
		select {
		case <-w.listener.Accepted():
			t.Error("a link is surfaced before its first frame")
		case <-time.After(peerTimeout + time.Second):
		}
		if live := w.server.driver.Live(); live.QPs != 0 || len(w.server.events(report.EventRefused)) != 1 {
			t.Errorf("left are %+v, with events %v", live, w.server.events(report.EventRefused))
		}
	})
}

func TestPatience(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		dial := func(patience time.Duration) (time.Duration, error) {
			began := time.Now()
			_, err := w.client.tryDial(t, w.listener.Addr(), nil, patience)
			return time.Since(began), err
		}
		w.network.Blackhole(w.server.addr, true)
		for _, want := range []time.Duration{time.Second, 0} {
			took, err := dial(time.Second)
			if wantReason(t, err, report.Timeout); took != want {
				t.Errorf("the dial failed after %v, want %v", took, want)
			}
		}
		w.network.Blackhole(w.server.addr, false)
		pass(time.Minute)
		_, err := dial(time.Second)
		check(t, err)

		// One lost request does not condemn a host that answers others.
		w.network.Blackhole(w.server.addr, true)
		unlucky := start(func() error {
			_, err := dial(50 * time.Millisecond)
			return err
		})
		pass(0)
		w.network.Blackhole(w.server.addr, false)
		w.pair()
		wantReason(t, unlucky(), report.Timeout)
		_, err = dial(time.Second)
		check(t, err)
	})
}

func TestEveryAllocationMayFail(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		for n, more := 1, true; more; n++ {
			simulate(t, options{}, func(t *testing.T, w *world) {
				h := map[string]host{"dialer": w.client, "listener": w.server}[side]
				h.driver.FailAllocation(n, syscall.ENOMEM)
				a, err := w.client.tryDial(t, w.listener.Addr(), nil, 0)
				more = !h.driver.FailAllocation(0, nil)
				if err == nil {
					exchange(t, a, accept(t, w.listener))
				} else if side == "dialer" {
					wantReason(t, err, report.Resources)
				} else {
					wantReason(t, err, report.Refused, "out of memory")
				}
				a, b := w.pair()
				exchange(t, a, b)
			})
		}
	}
}

func TestQuota(t *testing.T) {
	for _, limit := range []string{"hca_handle", "hca_object", "pd", "cq", "qp", "mr", "pinned_bytes", "conn"} {
		simulate(t, options{}, func(t *testing.T, w *world) {
			for _, h := range []host{w.client, w.server} {
				check(t, h.quota.SetLimits("soft0 "+limit+"=0"))
				_, err := w.client.tryDial(t, w.listener.Addr(), nil, time.Second)
				if pass(0); h == w.server {
					wantReason(t, err, report.Refused, "resource limit")
					err = h.events(report.EventRefused)[0].Err
				}
				wantReason(t, err, report.Quota)
				if refusal, ok := errors.AsType[*quota.LimitError](err); !ok || refusal.Resource.String() != limit {
					t.Errorf("got %v, want the limit on %s", err, limit)
				}
				check(t, h.quota.SetLimits("soft0 "+limit+"=max"))
			}
			_, err := w.client.tryDial(t, w.listener.Addr(), nil, time.Second)
			check(t, err)
		})
	}
}

func TestTenantsPayForTheirConnections(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		tenant, err := w.client.quota.NewChild("tenant")
		check(t, err)
		check(t, tenant.SetLimits("soft0 conn=1"))
		a, err := w.client.tryDial(t, w.listener.Addr(), tenant, 0)
		check(t, err)
		b := accept(t, w.listener)
		_, err = w.client.tryDial(t, w.listener.Addr(), tenant, 0)
		wantReason(t, err, report.Quota, "tenant")
		w.pair()
		grow(t, a, b, firstWindow)
		pass(0)
		for r, want := range map[quota.Resource]int64{quota.Conn: 1, quota.QP: 1, quota.MR: 2, quota.CQ: 0, quota.PD: 0, quota.HCAHandle: 0} {
			if got := use(tenant, r); got != want {
				t.Errorf("the tenant pays for %d of %v, want %d", got, r, want)
			}
		}
		live := w.client.driver.Live()
		if got, want := use(w.client.quota, quota.HCAObject), live.PDs+live.MRs+live.CQs+live.QPs; got != int64(want) {
			t.Errorf("%d objects are charged, and the device has %d", got, want)
		}
	})
}

func TestListenerWaitsForItsPort(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		second := w.server.Listen(w.listener.Addr(), false, nil)
		defer second.Close()
		pass(time.Minute)
		wantReason(t, second.Live(), report.InUse)
		if n := w.server.driver.Live().Devices; n != 0 {
			t.Errorf("listening opened %d devices", n)
		}
		w.listener.Close()
		pass(lastRetry)
		check(t, second.Live())
		exchange(t, w.client.dial(t, second.Addr()), accept(t, second))
	})
}

// The software device refuses a larger MTU, where the kernel leaves it to the greeting.
func TestMTUsDiffer(t *testing.T) {
	small := simnet.Profile{MTU: 1024}
	simulate(t, options{client: small}, func(t *testing.T, w *world) {
		a, b := w.pair()
		transfer(t, a, b, 1<<20)
		transfer(t, b, a, 1<<20)
	})
	simulate(t, options{server: small}, func(t *testing.T, w *world) {
		_, err := w.client.tryDial(t, w.listener.Addr(), nil, 0)
		wantReason(t, err, report.Incompatible, "MTU")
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
			n := newNode(t, driver, addr.Addr())
			var err error
			if allocs := testing.AllocsPerRun(100, func() {
				_, _, err = n.Dial(t.Context(), netip.AddrPort{}, addr, nil, time.Second)
			}); allocs != 0 || driver.asked.Load() != 1 {
				t.Errorf("a dial allocates %v times, and the driver is asked %d times", allocs, driver.asked.Load())
			}
			wantReason(t, err, reason, "the remedy")
			l := n.Listen(addr, false, nil)
			defer l.Close()
			wantReason(t, l.Live(), reason)
			if pass(time.Hour); driver.asked.Load() > int32(time.Hour/bareRetry)+10 {
				t.Errorf("the listener asks %d times in an hour", driver.asked.Load())
			}
		})
	}
}

// The stub would panic if either call went on to the connection manager.
func TestLoopbackNeverReachesTheKernel(t *testing.T) {
	n := newNode(t, &stub{devices: []verbs.DeviceInfo{{Name: "mlx5_0"}}}, netip.Addr{})
	for _, text := range []string{"127.0.0.1:9000", "127.9.9.9:0", "[::1]:9000", "[::ffff:127.0.0.1]:9000"} {
		addr := netip.MustParseAddrPort(text)
		l := n.Listen(addr, false, nil)
		wantReason(t, l.Live(), report.NoRoute, "loopback")
		l.Close()
		_, err := n.tryDial(t, addr, nil, 0)
		wantReason(t, err, report.NoRoute, "loopback")
	}
}

func TestRouteIsExplainedByItsInterface(t *testing.T) {
	devices := []verbs.DeviceInfo{{Name: "mlx5_0", Ports: []verbs.Port{
		{Number: 1, Interface: "ib0", Active: true}, {Number: 2, Interface: "ib1"},
	}}}
	wantReason(t, explainInterface(devices, "flannel.1", syscall.ENODEV), report.NoRoute, "flannel.1")
	wantReason(t, explainInterface(devices, "ib1", syscall.ENODEV), report.PortDown, "mlx5_0 port 2")
	if err := explainInterface(devices, "ib0", syscall.ENODEV); err != nil {
		t.Errorf("a healthy port is blamed: %v", err)
	}
}
