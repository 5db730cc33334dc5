package rdma

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/quota"
)

func TestLoss(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		w.network.SetFaults(simnet.Faults{Loss: 0.03})
		a, b := w.pair()
		transfer(t, a, b, 2<<20)
	})
	simulate(t, options{tune: func(c *Config) { c.RetryCount = 0 }}, func(t *testing.T, w *world) {
		a, b := w.pair()
		w.network.SetFaults(simnet.Faults{Loss: 0.03})
		written := startWrite(a, pattern()[:2<<20])
		wantError(t, read(b, pattern()[:2<<20]), nil, "retry")
		wantError(t, written(), nil, "retry", "VERBLINE_RETRY_COUNT", "soft0 port 1", w.listener.Addr().String())
	})
}

func TestShortFlapLosesNothing(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		w.network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		written := startWrite(a, pattern()[:2<<20])
		check(t, read(b, pattern()[:1<<20]))
		w.server.driver.SetPort(false)
		rest := start(func() error { return read(b, pattern()[1<<20:2<<20]) })
		pass(2 * time.Second)
		w.server.driver.SetPort(true)
		check(t, errors.Join(written(), rest()))
		if down, up := w.server.events(report.EventPortDown), w.server.events(report.EventPortUp); len(down) != 1 || len(up) != 1 {
			t.Errorf("the flap is reported as %v and %v", down, up)
		}
	})
}

func TestPortStateIsReadAfresh(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		for i := range 101 {
			w.client.driver.SetPort(i%2 == 1)
		}
		pass(0)
		_, err := w.client.tryDial(t, w.listener.Addr(), nil, time.Second)
		wantReason(t, err, report.PortDown, "soft0 port 1 is down")
		w.client.driver.SetPort(true)
		pass(0)
		_, err = w.client.tryDial(t, w.listener.Addr(), nil, time.Second)
		check(t, err)
		exchange(t, a, b)
		if n := len(w.client.events(report.EventPortUp)); n != 51 {
			t.Errorf("%d of 51 returns are reported", n)
		}
	})
}

func TestCutCableFailsIdleConnection(t *testing.T) {
	for word, ackTimeout := range map[string]time.Duration{"retry count": 537 * time.Millisecond, "VERBLINE_PEER_TIMEOUT": time.Hour} {
		for _, iwarp := range []bool{false, true} {
			o := both(simnet.Profile{IWARP: iwarp})
			o.tune = func(c *Config) { c.AckTimeout = ackTimeout }
			simulate(t, o, func(t *testing.T, w *world) {
				a, b := w.pair()
				pass(5*peerTimeout + 300*time.Millisecond)
				exchange(t, a, b)
				w.network.Blackhole(w.server.addr, true)
				cut := time.Now()
				for _, e := range []end{a, b} {
					err := readError(e)
					wantError(t, err, syscall.ETIMEDOUT, word, "soft0 port 1", e.RemoteAddr().String())
					if opErr, _ := errors.AsType[*net.OpError](err); !opErr.Timeout() {
						t.Errorf("%v is not a timeout", err)
					}
				}
				if took := time.Since(cut); took > peerTimeout {
					t.Errorf("the failure took %v", took)
				}
			})
		}
	}
}

func TestKeepalivesAreFewAndCarryAByte(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		pass(time.Second)
		requests, answers := 0, 0
		w.network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
			if !p.Opcode.IsResponse() {
				requests++
			} else if len(p.Payload) == 1 {
				answers++
			}
			return true
		})
		pass(10 * peerTimeout)
		w.network.SetFilter(nil)
		if requests == 0 || requests > 2*3*10 || answers != requests {
			t.Errorf("%d requests and %d answers of one byte in ten timeouts", requests, answers)
		}
		exchange(t, a, b)
	})
}

func TestDeadPeerDoesNotDelayAnother(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		dead := w.addHost(simnet.Profile{})
		dead.dial(t, w.listener.Addr())
		doomed := accept(t, w.listener)
		if n := w.server.stats().CQs; n != 1 {
			t.Fatalf("the two connections are on %d queues", n)
		}
		w.network.Blackhole(dead.addr, true)
		stuck, began := startWrite(doomed, pattern()), time.Now()
		transfer(t, b, a, 2<<20)
		if took := time.Since(began); took > 100*time.Millisecond {
			t.Errorf("the healthy transfer took %v", took)
		}
		wantError(t, stuck(), syscall.ETIMEDOUT)
		exchange(t, a, b)
	})
}

func TestDeviceGoesAndReturns(t *testing.T) {
	for name, remove := range map[string]func(*simnet.Device){
		"removed": func(d *simnet.Device) { d.WithholdFlushes(true); d.Remove() },
		"fatal":   func(d *simnet.Device) { d.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal}); d.Remove() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, options{}, func(t *testing.T, w *world) {
				wildcard := w.server.listenOn(t, netip.MustParseAddrPort("0.0.0.0:9000"))
				for round := 1; round <= 2; round++ {
					loseDevice(t, w, remove)
					wantReason(t, w.listener.Live(), report.NoDevice)
					wantReason(t, wildcard.Live(), report.NoDevice)
					_, err := w.server.tryDial(t, netip.AddrPortFrom(w.client.addr, 1), nil, 0)
					wantReason(t, err, report.NoDevice)

					pass(time.Minute)
					w.server.driver.Restore()
					w.server.driver.WithholdFlushes(false)
					pass(lastRetry)
					for _, l := range []*Listener{w.listener, wildcard} {
						check(t, l.Live())
						exchange(t, w.client.dial(t, netip.AddrPortFrom(w.server.addr, l.Addr().Port())), accept(t, l))
					}
					for _, kind := range []report.Kind{report.EventDeviceDown, report.EventListenerDown, report.EventListenerUp} {
						if n := len(w.server.events(kind)); n != round {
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
func loseDevice(t *testing.T, w *world, remove func(*simnet.Device)) {
	a, busy := w.pair()
	b, ignored := w.pair()
	w.client.dial(t, w.listener.Addr())
	grow(t, b, ignored, firstWindow)
	write(t, b, pattern()[:5000])
	pass(0)
	loan, err := ignored.link.Peek()
	check(t, err)
	_, registration := register(t, ignored, 4096, link.PeerRead)
	reading, writing := start(func() error { return readError(busy) }), startWrite(busy, pattern())
	check(t, read(a, pattern()[:1<<20]))

	remove(w.server.driver)
	pass(5 * time.Second)
	if live := w.server.driver.Live(); live != (simnet.Objects{CMs: 1, IDs: 1}) {
		t.Errorf("beside the wildcard listener, these are left: %+v", live)
	}
	if n := use(w.server.quota, quota.HCAObject) + use(w.server.quota, quota.HCAHandle); n != 0 {
		t.Errorf("%d objects are still charged", n)
	}
	wantError(t, reading(), syscall.ENETDOWN, "soft0")
	wantError(t, writing(), syscall.ENETDOWN)
	if len(loan) == 0 || string(loan) != string(pattern()[:len(loan)]) {
		t.Error("the loan is spoilt")
	}
	check(t, read(ignored, pattern()[:5000]))
	wantError(t, readError(ignored), syscall.ENETDOWN)
	wantError(t, readError(accept(t, w.listener)), syscall.ENETDOWN)
	check(t, registration.Close())
	_, err = ignored.link.Domain().Register(loan, link.Sink)
	wantError(t, err, syscall.ENODEV)
}

func TestIdleDeviceIsLetGo(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		check(t, errors.Join(a.Close(), b.Close()))
		w.client.driver.Remove()
		if pass(0); w.client.driver.Live() != (simnet.Objects{CMs: 1}) {
			t.Errorf("left open: %+v", w.client.driver.Live())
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
			simulate(t, options{}, func(t *testing.T, w *world) {
				a, b := w.pair()
				c, d := w.pair()
				w.server.driver.WithholdFlushes(true) // so only the event tells
				event := verbs.AsyncEvent{Type: kind, Port: 1}
				if kind == verbs.CQError {
					event.CQ = w.server.driver.CQs()[0]
				} else if kind != verbs.DeviceFatal {
					event.QP = b.link.qp.Number()
				}
				w.server.driver.Inject(event)
				pass(2 * flushWait)
				for _, pair := range []struct {
					dialed, accepted end
					fails            bool
				}{{a, b, want.named}, {c, d, want.sibling}} {
					if pair.fails {
						wantError(t, pair.accepted.link.usable(), nil, "soft0 port 1")
						wantError(t, readError(pair.accepted), nil)
						wantError(t, readError(pair.dialed), syscall.ECONNRESET)
					} else {
						exchange(t, pair.dialed, pair.accepted)
					}
				}
				if got := w.server.events(want.kind); want.kind != "" && (len(got) == 0 || got[0].Device != "soft0") ||
					want.kind == report.EventFabric && got[0].Detail != kind.String() {
					t.Errorf("reported as %+v, want %s", got, want.kind)
				}
				e, f := w.pair()
				exchange(t, e, f)
			})
		})
	}
}

func TestOtherCMEvents(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		for _, kind := range []verbs.CMType{verbs.AddrChange, verbs.Unreachable, verbs.TimewaitExit, verbs.Established, 99} {
			b.link.handleCMEvent(verbs.CMEvent{Type: kind})
		}
		exchange(t, a, b)
		if got := w.server.events(report.EventFabric); len(got) != 3 || got[0].Detail != "ADDR_CHANGE" {
			t.Errorf("reported as %+v", got)
		}
		w.listener.handleCMEvent(verbs.CMEvent{Type: verbs.AddrChange, ID: w.listener.id})
		if pass(lastRetry); len(w.server.events(report.EventListenerUp)) != 1 {
			t.Error("the listener did not bind again")
		}
		c, d := w.pair()
		exchange(t, c, d)
	})
}

func TestWatchFollowsDevices(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		h := w.client
		h.driver.Remove()
		wantReason(t, h.Watch(), report.NoDevice)
		for round := 1; round <= 2; round++ {
			h.driver.Restore()
			pass(3 * time.Second)
			h.driver.SetPort(false)
			h.driver.SetPort(true)
			pass(0)
			h.driver.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal})
			h.driver.Remove()
			pass(3 * time.Second)
			for _, kind := range []report.Kind{report.EventDeviceUp, report.EventPortDown, report.EventPortUp, report.EventDeviceDown} {
				if n := len(h.events(kind)); n != round {
					t.Errorf("%d %s events in round %d", n, kind, round)
				}
			}
		}
	})
}

func TestEngineCloseEndsWhatIsLeft(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		silent := netip.MustParseAddrPort("192.0.2.99:1")
		w.network.Blackhole(silent.Addr(), true)
		dialing := start(func() error {
			_, err := w.client.tryDial(t, silent, nil, 0)
			return err
		})
		pass(0)
		w.client.Close()
		wantError(t, dialing(), net.ErrClosed)
		wantError(t, readError(a), net.ErrClosed)
		wantError(t, readError(b), syscall.ECONNRESET)
		_, err := w.client.tryDial(t, w.listener.Addr(), nil, 0)
		wantError(t, err, net.ErrClosed)
		wantError(t, w.client.Listen(netip.AddrPortFrom(w.client.addr, 0), false, nil).Live(), net.ErrClosed)
	})
}

// The survivor of a power cut at any moment sees a correct prefix and an error.
func TestPeerDiesAtAnyMoment(t *testing.T) {
	for packets := 0; packets < 400; packets += 1 + packets/8 {
		simulate(t, options{}, func(t *testing.T, w *world) {
			left := packets
			w.network.SetFilter(func(_, _ netip.Addr, _ *wire.Packet) bool {
				left--
				return left >= 0
			})
			sent := start(func() error {
				a, err := w.client.tryDial(t, w.listener.Addr(), nil, 0)
				if err == nil {
					_, err = a.Write(pattern()[:4<<20])
				}
				return err
			})
			select {
			case accepted := <-w.listener.Accepted():
				got, err := io.ReadAll(newEnd(t, accepted.Link, accepted.Addrs))
				if err == nil || string(got) != string(pattern()[:len(got)]) {
					t.Errorf("after %d packets: read %d bytes that may be wrong, then %v", packets, len(got), err)
				}
			case <-time.After(3 * time.Minute):
			}
			wantError(t, sent(), nil)
			if pass(peerTimeout); w.client.driver.Live().QPs+w.server.driver.Live().QPs != 0 {
				t.Errorf("after %d packets: queue pairs are left", packets)
			}
		})
	}
}
