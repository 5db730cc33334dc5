package rdma_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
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

func TestLoss(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		w.Network.SetFaults(simnet.Faults{Loss: 0.03})
		a, b := w.Pair()
		Transfer(t, a, b, 2<<20)
	})
	Simulate(t, Options{Tune: func(c *rdma.Config) { c.RetryCount = 0 }}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		w.Network.SetFaults(simnet.Faults{Loss: 0.03})
		written := StartWrite(a, Pattern()[:2<<20])
		WantError(t, Read(b, Pattern()[:2<<20]), nil, "retry")
		WantError(t, written(), nil, "retry", "VERBLINE_RETRY_COUNT", "soft0 port 1", w.Listener.Addr().String())
	})
}

func TestShortFlapLosesNothing(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		written := StartWrite(a, Pattern()[:2<<20])
		Check(t, Read(b, Pattern()[:1<<20]))
		w.Server.Driver.SetPort(false)
		rest := Start(func() error { return Read(b, Pattern()[1<<20:2<<20]) })
		Pass(2 * time.Second)
		w.Server.Driver.SetPort(true)
		Check(t, errors.Join(written(), rest()))
		if down, up := w.Server.Events(report.EventPortDown), w.Server.Events(report.EventPortUp); len(down) != 1 || len(up) != 1 {
			t.Errorf("the flap is reported as %v and %v", down, up)
		}
	})
}

func TestPortStateIsReadAfresh(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		for i := range 101 {
			w.Client.Driver.SetPort(i%2 == 1)
		}
		Pass(0)
		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, time.Second)
		WantReason(t, err, report.PortDown, "soft0 port 1 is down")
		w.Client.Driver.SetPort(true)
		Pass(0)
		_, err = w.Client.TryDial(t, w.Listener.Addr(), nil, time.Second)
		Check(t, err)
		Exchange(t, a, b)
		if n := len(w.Client.Events(report.EventPortUp)); n != 51 {
			t.Errorf("%d of 51 returns are reported", n)
		}
	})
}

func TestCutCableFailsIdleConnection(t *testing.T) {
	for word, ackTimeout := range map[string]time.Duration{"retry count": 537 * time.Millisecond, "VERBLINE_PEER_TIMEOUT": time.Hour} {
		for _, iwarp := range []bool{false, true} {
			o := Both(simnet.Profile{IWARP: iwarp})
			o.Tune = func(c *rdma.Config) { c.AckTimeout = ackTimeout }
			Simulate(t, o, func(t *testing.T, w *World) {
				a, b := w.Pair()
				Pass(5*PeerTimeout + 300*time.Millisecond)
				Exchange(t, a, b)
				w.Network.Blackhole(w.Server.Addr, true)
				cut := time.Now()
				for _, e := range []End{a, b} {
					err := ReadError(e)
					WantError(t, err, syscall.ETIMEDOUT, word, "soft0 port 1", e.RemoteAddr().String())
					if opErr, _ := errors.AsType[*net.OpError](err); !opErr.Timeout() {
						t.Errorf("%v is not a timeout", err)
					}
				}
				if took := time.Since(cut); took > PeerTimeout {
					t.Errorf("the failure took %v", took)
				}
			})
		}
	}
}

func TestKeepalivesAreFewAndCarryAByte(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Pass(time.Second)
		requests, answers := 0, 0
		w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
			if !p.Opcode.IsResponse() {
				requests++
			} else if len(p.Payload) == 1 {
				answers++
			}
			return true
		})
		Pass(10 * PeerTimeout)
		w.Network.SetFilter(nil)
		if requests == 0 || requests > 2*3*10 || answers != requests {
			t.Errorf("%d requests and %d answers of one byte in ten timeouts", requests, answers)
		}
		Exchange(t, a, b)
	})
}

// oneQueue makes the first connections share a completion queue.
var oneQueue = Both(simnet.Profile{CompletionVectors: 1})

func TestDeadPeerDoesNotDelayAnother(t *testing.T) {
	Simulate(t, oneQueue, func(t *testing.T, w *World) {
		a, b := w.Pair()
		dead := w.AddHost(simnet.Profile{})
		dead.MustDial(t, w.Listener.Addr())
		doomed := Accept(t, w.Listener)
		if n := w.Server.DeviceStats().CQs; n != 1 {
			t.Fatalf("the two connections are on %d queues", n)
		}
		w.Network.Blackhole(dead.Addr, true)
		stuck, began := StartWrite(doomed, Pattern()), time.Now()
		Transfer(t, b, a, 2<<20)
		if took := time.Since(began); took > 100*time.Millisecond {
			t.Errorf("the healthy transfer took %v", took)
		}
		WantError(t, stuck(), syscall.ETIMEDOUT)
		Exchange(t, a, b)
	})
}

func TestDeviceGoesAndReturns(t *testing.T) {
	for name, remove := range map[string]func(*simnet.Device){
		"removed": func(d *simnet.Device) { d.WithholdFlushes(true); d.Remove() },
		"fatal":   func(d *simnet.Device) { d.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal}); d.Remove() },
	} {
		t.Run(name, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				wildcard := w.Server.ListenOn(t, netip.MustParseAddrPort("0.0.0.0:9000"))
				for round := 1; round <= 2; round++ {
					loseDevice(t, w, remove)
					WantReason(t, w.Listener.Live(), report.NoDevice)
					WantReason(t, wildcard.Live(), report.NoDevice)
					_, err := w.Server.TryDial(t, netip.AddrPortFrom(w.Client.Addr, 1), nil, 0)
					WantReason(t, err, report.NoDevice)

					Pass(time.Minute)
					w.Server.Driver.Restore()
					w.Server.Driver.WithholdFlushes(false)
					Pass(rdma.LastRetry)
					for _, l := range []*rdma.Listener{w.Listener, wildcard} {
						Check(t, l.Live())
						Exchange(t, w.Client.MustDial(t, netip.AddrPortFrom(w.Server.Addr, l.Addr().Port())), Accept(t, l))
					}
					for _, kind := range []report.Kind{report.EventDeviceDown, report.EventListenerDown, report.EventListenerUp} {
						if n := len(w.Server.Events(kind)); n != round {
							t.Errorf("%d %s events after %d removals", n, kind, round)
						}
					}
				}
			})
		})
	}
}

// loseDevice removes the server's device under a connection that is busy, one
// that nobody calls, one that nobody has accepted, and a registration.
func loseDevice(t *testing.T, w *World, remove func(*simnet.Device)) {
	a, busy := w.Pair()
	b, ignored := w.Pair()
	w.Client.MustDial(t, w.Listener.Addr())
	grow(t, b, ignored)
	Write(t, b, Pattern()[:5000])
	Pass(0)
	loan, err := ignored.Link.Peek()
	Check(t, err)
	_, registration := Register(t, ignored, 4096, link.PeerRead)
	reading, writing := Start(func() error { return ReadError(busy) }), StartWrite(busy, Pattern())
	Check(t, Read(a, Pattern()[:1<<20]))

	remove(w.Server.Driver)
	Pass(5 * time.Second)
	if live := w.Server.Driver.Live(); live != (simnet.Objects{CMs: 1, IDs: 1}) {
		t.Errorf("beside the wildcard listener, these are left: %+v", live)
	}
	if n := Use(w.Server.Quota, quota.HCAObject) + Use(w.Server.Quota, quota.HCAHandle); n != 0 {
		t.Errorf("%d objects are still charged", n)
	}
	WantError(t, reading(), syscall.ENETDOWN, "soft0")
	WantError(t, writing(), syscall.ENETDOWN)
	if len(loan) == 0 || string(loan) != string(Pattern()[:len(loan)]) {
		t.Error("the loan is spoilt")
	}
	Check(t, Read(ignored, Pattern()[:5000]))
	WantError(t, ReadError(ignored), syscall.ENETDOWN)
	WantError(t, ReadError(Accept(t, w.Listener)), syscall.ENETDOWN)
	Check(t, registration.Close())
	registration, err = ignored.Fabric().Domain().Register(loan, link.Sink) // for a connection that has moved
	if Check(t, err); w.Server.Driver.Live().MRs != 0 {
		t.Error("memory is pinned on a device that is gone")
	}
	Check(t, registration.Close())
}

func TestIdleDeviceIsLetGo(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		Check(t, errors.Join(a.Close(), b.Close()))
		w.Client.Driver.Remove()
		if Pass(0); w.Client.Driver.Live() != (simnet.Objects{CMs: 1}) {
			t.Errorf("left open: %+v", w.Client.Driver.Live())
		}
	})
}

func TestAsyncEvents(t *testing.T) {
	type outcome struct {
		kind           report.Kind
		named, sibling bool // whether these connections fail
	}
	outcomes := map[verbs.AsyncType]outcome{
		verbs.CQError:         {report.EventFabric, true, true},
		verbs.QPFatal:         {report.EventFabric, true, false},
		verbs.QPRequestError:  {report.EventFabric, true, false},
		verbs.QPAccessError:   {report.EventFabric, true, false},
		verbs.DeviceFatal:     {report.EventDeviceDown, true, true},
		verbs.PortActive:      {kind: report.EventPortUp},
		verbs.PortError:       {kind: report.EventPortDown},
		verbs.CommEstablished: {},
	}
	for kind := range verbs.DeviceSpeedChange + 2 { // the last is unknown
		want, special := outcomes[kind]
		if !special {
			want.kind = report.EventFabric
		}
		t.Run(kind.String(), func(t *testing.T) {
			Simulate(t, oneQueue, func(t *testing.T, w *World) {
				a, b := w.Pair()
				c, d := w.Pair()
				w.Server.Driver.WithholdFlushes(true) // so only the event tells
				event := verbs.AsyncEvent{Type: kind, Port: 1}
				if kind == verbs.CQError {
					event.CQ = w.Server.Driver.CQs()[0]
				} else if kind != verbs.DeviceFatal {
					event.QP = rdma.EndpointOf(b.Link).QP()
				}
				w.Server.Driver.Inject(event)
				Pass(2 * rdma.FlushWait)
				for _, pair := range []struct {
					dialed, accepted End
					fails            bool
				}{{a, b, want.named}, {c, d, want.sibling}} {
					if pair.fails {
						WantError(t, pair.accepted.Fabric().SendControl(t.Context(), nil), nil, "soft0 port 1")
						WantError(t, ReadError(pair.accepted), nil)
						WantError(t, ReadError(pair.dialed), syscall.ECONNRESET)
					} else {
						Exchange(t, pair.dialed, pair.accepted)
					}
				}
				if got := w.Server.Events(want.kind); want.kind != "" && (len(got) == 0 || got[0].Device != "soft0") ||
					want.kind == report.EventFabric && got[0].Detail != kind.String() {
					t.Errorf("reported as %+v, want %s", got, want.kind)
				}
				e, f := w.Pair()
				Exchange(t, e, f)
			})
		})
	}
}

func TestOtherCMEvents(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		for _, kind := range []verbs.CMType{verbs.AddrChange, verbs.Unreachable, verbs.TimewaitExit, verbs.Established, 99} {
			rdma.EndpointOf(b.Link).HandleCMEvent(verbs.CMEvent{Type: kind})
		}
		Exchange(t, a, b)
		if got := w.Server.Events(report.EventFabric); len(got) != 3 || got[0].Detail != "ADDR_CHANGE" {
			t.Errorf("reported as %+v", got)
		}
		w.Listener.Inject(verbs.AddrChange)
		if Pass(rdma.LastRetry); len(w.Server.Events(report.EventListenerUp)) != 1 {
			t.Error("the listener did not bind again")
		}
		c, d := w.Pair()
		Exchange(t, c, d)
	})
}

func TestWatchFollowsDevices(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		h := w.Client
		h.Driver.Remove()
		WantReason(t, h.Watch(), report.NoDevice)
		for round := 1; round <= 2; round++ {
			h.Driver.Restore()
			Pass(3 * time.Second)
			h.Driver.SetPort(false)
			h.Driver.SetPort(true)
			Pass(0)
			h.Driver.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal})
			h.Driver.Remove()
			Pass(3 * time.Second)
			for _, kind := range []report.Kind{report.EventDeviceUp, report.EventPortDown, report.EventPortUp, report.EventDeviceDown} {
				if n := len(h.Events(kind)); n != round {
					t.Errorf("%d %s events in round %d", n, kind, round)
				}
			}
		}
	})
}

func TestEngineCloseEndsWhatIsLeft(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		silent := netip.MustParseAddrPort("192.0.2.99:1")
		w.Network.Blackhole(silent.Addr(), true)
		dialing := Start(func() error {
			_, err := w.Client.TryDial(t, silent, nil, 0)
			return err
		})
		Pass(0)
		w.Client.Close()
		WantError(t, dialing(), net.ErrClosed)
		WantError(t, ReadError(a), net.ErrClosed)
		WantError(t, ReadError(b), syscall.ECONNRESET)
		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
		WantError(t, err, net.ErrClosed)
		WantError(t, w.Client.Listen(Protocols, netip.AddrPortFrom(w.Client.Addr, 0), rdma.ListenOptions{}).Live(), net.ErrClosed)
	})
}

// The survivor of a power cut at any moment sees a correct prefix and an error.
func TestPeerDiesAtAnyMoment(t *testing.T) {
	for packets := 0; packets < 400; packets += 1 + packets/8 {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			left := packets
			w.Network.SetFilter(func(_, _ netip.Addr, _ *wire.Packet) bool {
				left--
				return left >= 0
			})
			sent := Start(func() error {
				a, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
				if err == nil {
					_, err = a.Write(Pattern())
				}
				return err
			})
			select {
			case accepted := <-w.Listener.Accepted():
				got, err := io.ReadAll(NewEnd(t, accepted.Link, accepted.Addrs))
				if err == nil || string(got) != string(Pattern()[:len(got)]) {
					t.Errorf("after %d packets: read %d bytes that may be wrong, then %v", packets, len(got), err)
				}
			case <-time.After(3 * time.Minute):
			}
			WantError(t, sent(), nil)
			if Pass(PeerTimeout); w.Client.Driver.Live().QPs+w.Server.Driver.Live().QPs != 0 {
				t.Errorf("after %d packets: queue pairs are left", packets)
			}
		})
	}
}
