package rdma_test

import (
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// connectThrough connects two hosts with a tap in front of each device.
func connectThrough(t *testing.T, w *World, dialer, acceptor *tap, profile simnet.Profile, tune func(*rdma.Config)) {
	l := w.AddHost(profile, acceptor.install, tune).ListenAnywhere(t)
	Exchange(t, w.AddHost(profile, dialer.install, tune).MustDial(t, l.Addr()), Accept(t, l))
}

func (t *tap) attr(state verbs.QPState) verbs.QPAttr {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.attrs[state]
}

func TestEveryAdapterConnects(t *testing.T) {
	for name, profile := range simnet.Adapters {
		t.Run(name, func(t *testing.T) {
			Simulate(t, Both(profile), func(t *testing.T, w *World) {
				a, b := w.Pair()
				Exchange(t, a, b)
				RemoteAccess(t, a, b, 64<<10)
				RemoteAccess(t, b, a, 64<<10)
				Pass(2 * PeerTimeout) // keepalives READ
				Exchange(t, a, b)
			})
		})
	}
}

func TestHostsDefaultClassApplies(t *testing.T) {
	for want, set := range map[uint8]*uint8{106: nil, 0: new(uint8(0))} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			var dialer, acceptor tap
			connectThrough(t, w, &dialer, &acceptor, simnet.Profile{DefaultTOS: 106}, func(c *rdma.Config) { c.TOS = set })
			for _, side := range []*tap{&dialer, &acceptor} {
				if got := side.attr(verbs.StateRTR).Path.TrafficClass; got != want {
					t.Errorf("the traffic class is %d, want %d", got, want)
				}
			}
		})
	}
}

// An oldCM is the connection manager of a kernel without the ACK timeout option.
type (
	oldKernel struct{ verbs.Driver }
	oldCM     struct{ verbs.CM }
	oldID     struct{ verbs.ID }
)

func (k oldKernel) OpenCM() (verbs.CM, error) {
	cm, err := k.Driver.OpenCM()
	return oldCM{cm}, err
}

func (c oldCM) CreateID() (verbs.ID, error) {
	id, err := c.CM.CreateID()
	return oldID{id}, err
}

func (c oldCM) NextEvent() (verbs.CMEvent, bool, error) {
	event, ok, err := c.CM.NextEvent()
	event.ID, event.Listener = oldID{event.ID}, oldID{event.Listener}
	return event, ok, err
}

func (oldID) SetAckTimeout(uint8) error { return syscall.ENOSYS }

func TestAckTimeoutReachesTheQueuePair(t *testing.T) {
	const subnets, short, long = 17, 14, 19 // the first is the software device's own
	for name, c := range map[string]struct {
		profile        simnet.Profile
		set            uint8
		isDefault, old bool
		want           uint8
	}{
		"the subnet manager's is longer":  {simnet.Adapters["mlx5"], short, true, false, subnets},
		"the subnet manager's is shorter": {simnet.Adapters["mlx5"], long, true, false, long},
		"set by the user":                 {simnet.Adapters["mlx5"], short, false, false, short},
		"RoCE":                            {simnet.Profile{}, short, true, false, short},
		"an old kernel":                   {simnet.Profile{}, short, true, true, short},
	} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			var dialer, acceptor tap
			connectThrough(t, w, &dialer, &acceptor, c.profile, func(config *rdma.Config) {
				if config.AckTimeout, config.AckTimeoutIsDefault = 4096<<c.set, c.isDefault; c.old {
					config.Driver = oldKernel{config.Driver}
				}
			})
			if a, b := dialer.attr(verbs.StateRTS).AckTimeout, acceptor.attr(verbs.StateRTS).AckTimeout; a != c.want || b != c.want {
				t.Errorf("%s: the codes are %d and %d, want %d", name, a, b, c.want)
			}
		})
	}
}

func TestPassingFailuresAreRetried(t *testing.T) {
	for _, c := range []struct {
		answer, failure verbs.CMType
		status          int
		reason          report.Reason
	}{
		{verbs.ConnectResponse, verbs.Rejected, verbs.RejectStale, report.Refused},
		{verbs.RouteResolved, verbs.RouteError, -int(syscall.EBUSY), report.NoRoute},
	} {
		Simulate(t, Both(simnet.Adapters["mlx5"]), func(t *testing.T, w *World) {
			fail := func(times int) {
				w.Client.Driver.RewriteEvents(func(event *verbs.CMEvent) {
					if event.Type == c.answer && times > 0 {
						times--
						*event = verbs.CMEvent{Type: c.failure, ID: event.ID, Status: c.status}
					}
				})
			}
			fail(3)
			a, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
			Check(t, err)
			Exchange(t, a, Accept(t, w.Listener)) // the first that the server is given
			fail(1000)
			_, err = w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
			WantReason(t, err, c.reason)
		})
	}
}

func TestBrokenDeviceIsRemembered(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		driver := w.Client.Driver
		for i := range 2 {
			driver.FailAllocation(1, syscall.EINVAL, softroce.CQ)
			_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
			if WantReason(t, err, report.Failed, "completion queue"); driver.FailAllocation(0, nil) != (i == 1) {
				t.Errorf("dial %d: only the first should try the device", i)
			}
		}
		Pass(time.Minute)
		w.Pair()

		// One failure of a device that has worked says nothing about the next dial.
		driver.FailAllocation(1, syscall.EIO, softroce.QP)
		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
		WantReason(t, err, report.Failed)
		_, err = w.Client.TryDial(t, w.Listener.Addr(), nil, delay)
		Check(t, err)
	})
}

func TestConnectionsWithinTheMemlockLimit(t *testing.T) {
	const cqSize = 2047
	for _, memlock := range []int{64 << 10, 8 << 20} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			h := w.AddHost(simnet.Adapters["mlx5"], func(c *rdma.Config) { c.Memlock, c.CQSize = int64(memlock), cqSize })
			h.Driver.SetMemlock(memlock)
			var fit int64
			var needs rdma.Needs
			for ; fit < 1000; fit++ {
				a, err := h.TryDial(t, w.Listener.Addr(), nil, 0)
				if err != nil {
					WantError(t, err, syscall.ENOMEM)
					break
				}
				needs.Sends, needs.Receives, _ = rdma.EndpointOf(a.Link).Depths()
			}
			devices, err := h.Driver.Devices()
			Check(t, err)
			// 113 fit in 8 MiB with queue pairs of 36 KiB and 28 KiB of buffers.
			promised := rdma.ConnectionsWithin(devices[0], int64(memlock), cqSize, needs, native.IdlePinned)
			if t.Logf("%d connections fit in %d KiB, and %d are promised", fit, memlock>>10, promised); fit < max(1, int64(226*memlock>>23)) ||
				promised > fit || promised < fit*85/100 {
				t.Fail()
			}
		})
	}
}

func TestOptionsAreNegotiatedAsLibrdmacmDoes(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		dialer, acceptor := tap{ece: verbs.ECE{Vendor: 7, Options: 1}}, tap{ece: verbs.ECE{Vendor: 7, Options: 2}}
		server := w.AddHost(simnet.Profile{}, acceptor.install)
		client := w.AddHost(simnet.Profile{}, dialer.install)
		// The software device carries no options, so its events are given some.
		for h, peer := range map[Host]verbs.ECE{server: dialer.ece, client: acceptor.ece} {
			h.Driver.RewriteEvents(func(event *verbs.CMEvent) { event.Params.ECE = peer })
		}
		l := server.ListenAnywhere(t)
		Exchange(t, client.MustDial(t, l.Addr()), Accept(t, l))
		for side, want := range map[*tap][]string{
			&dialer:   {"query", "state 1", "set 2", "state 1", "state 2", "state 3"},
			&acceptor: {"set 1", "state 1", "query", "state 2", "state 3"},
		} {
			side.mu.Lock()
			if !slices.Equal(side.calls, want) {
				t.Errorf("the calls were %q, want %q", side.calls, want)
			}
			side.mu.Unlock()
		}
	})
}

func TestOnlyMemoryThatNoPeerRewritesIsRelaxed(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		var acceptor tap
		l := w.AddHost(simnet.Profile{}, acceptor.install).ListenAnywhere(t)
		a, b := w.Client.MustDial(t, l.Addr()), Accept(t, l)
		relaxed := func() bool {
			acceptor.mu.Lock()
			defer acceptor.mu.Unlock()
			return acceptor.access&verbs.RelaxedOrdering != 0
		}
		if grow(t, a, b); !relaxed() {
			t.Error("a window is strictly ordered")
		}
		for rights, want := range map[link.Rights]bool{0: true, link.PeerRead: true, link.PeerRead | link.PeerWrite: false, link.Sink: false} {
			if Register(t, b, 4096, rights); relaxed() != want {
				t.Errorf("memory with rights %b: relaxed is %v", rights, !want)
			}
		}
	})
}

// An adapter is the software device, listed as hardware under eth0.
type adapter struct{ verbs.Driver }

func (a adapter) Devices() ([]verbs.DeviceInfo, error) {
	devices, err := a.Driver.Devices()
	devices[0].UserSpace, devices[0].Ports[0].Interface = false, "eth0"
	return devices, err
}

// Loopback plays a VLAN here: an interface that the port serves, and does not name.
func TestSilentPeerBehindAStackedInterface(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		onDevice := netip.MustParseAddr("127.0.0.9")
		driver, err := w.Network.Attach(onDevice, simnet.Profile{})
		Check(t, err)
		n := NewNode(t, adapter{driver}, onDevice)
		WantReason(t, n.ExplainRoute(onDevice, w.Server.Addr, syscall.ETIMEDOUT), report.Timeout)
		WantReason(t, n.ExplainRoute(onDevice.Next(), w.Server.Addr, syscall.ETIMEDOUT), report.NoRoute, "has no RDMA device")
	})
}
