package softroce_test

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// dropFirst loses the first n messages of a kind.
func (l *lab) dropFirst(kind wire.Kind, n int) {
	l.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
		var m wire.Message
		if p.Opcode != wire.Datagram || m.Parse(p.Payload) != nil || m.Kind != kind {
			return true
		}
		n--
		return n < 0
	})
}

func (l *lab) settle() {
	time.Sleep(10 * time.Minute)
	l.a.t.Helper()
	l.a.noEvent()
	l.b.noEvent()
}

func (l *lab) converse() {
	dialed, accepted := connect(l.a, l.b)
	post(dialed.qp, l.a.request(verbs.Read, l.b, 0, 10000))
	l.a.expect(verbs.Success)
	check(accepted.id.Disconnect())
	l.a.event(verbs.Disconnected)
	check(dialed.id.Disconnect())
	if status := l.b.event(verbs.Disconnected).Status; status != 0 {
		l.a.t.Errorf("disconnected with status %d", status)
	}
	l.settle()
}

func TestEachMessageIsRepeated(t *testing.T) {
	for _, kind := range []wire.Kind{wire.REQ, wire.REP, wire.RTU, wire.DREQ, wire.DREP} {
		inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
			l.dropFirst(kind, 3)
			start := time.Now()
			if l.converse(); time.Since(start) == 10*time.Minute {
				t.Errorf("losing message %#x took no time", kind)
			}
		})
	}
}

func TestEachEventComesOnceUnderFaults(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			inLab(t, seed, simnet.Profile{}, func(_ *testing.T, l *lab) {
				l.SetFaults(simnet.Faults{Loss: 0.1, Duplicate: 0.5, Reorder: 0.2, Spread: time.Second})
				l.converse()
			})
		})
	}
}

func TestTermsTravel(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		_, addr := l.b.listen(1)
		dialed := end{must(l.a.cm.CreateID()), l.a.newQP()}
		check(errors.Join(dialed.id.SetTOS(0x68), dialed.id.SetAckTimeout(12),
			dialed.id.ResolveAddr(netip.AddrPort{}, addr, 0), dialed.id.ResolveRoute(0),
			dialed.id.Connect(verbs.ConnParams{QP: 5, ResponderResources: 1, InitiatorDepth: 9, RetryCount: 3, RNRRetryCount: 2})))
		request := l.b.event(verbs.ConnectRequest)
		rtr, rts := must(request.ID.QPAttr(verbs.StateRTR)), must(request.ID.QPAttr(verbs.StateRTS))
		if rtr.PeerQP != 5 || rtr.Path.TrafficClass != 0x68 || rtr.ResponderResources != 9 || rtr.PathMTU != 4096 ||
			rts.AckTimeout != 12 || rts.InitiatorDepth != 1 || rts.RetryCount != 3 || rts.RNRRetryCount != 2 {
			t.Errorf("the listener's side has\n%+v\n%+v", rtr, rts)
		}
		if err := request.ID.Accept(verbs.ConnParams{ResponderResources: 17}); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("accepting beyond the device's depth: %v", err)
		}
		check(request.ID.Accept(verbs.ConnParams{QP: 6, ResponderResources: 4, RetryCount: 7, RNRRetryCount: 5}))
		synctest.Wait()
		if rts := must(dialed.id.QPAttr(verbs.StateRTS)); rts.InitiatorDepth != 4 || rts.RetryCount != 3 || rts.RNRRetryCount != 5 || rts.SendPSN != rtr.RecvPSN {
			t.Errorf("the dialer has %+v", rts)
		}
		if access := must(dialed.id.QPAttr(verbs.StateInit)).Access; access != verbs.RemoteWrite {
			t.Errorf("with no responder resources, the dialer's QP allows %#x", access)
		}
	})
}

func TestSilenceIsBounded(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		dialed, _ := connect(l.a, l.b)
		_, addr := l.b.listen(1)
		l.a.dial(addr)
		l.dropFirst(wire.REP, 1000)
		l.b.accept()
		l.Blackhole(addrB, true)
		start := time.Now()
		for _, h := range []*host{l.a, l.b} {
			if status := h.event(verbs.Unreachable).Status; status != -int(syscall.ETIMEDOUT) || time.Since(start) > 20*time.Second {
				t.Errorf("status %d after %v", status, time.Since(start))
			}
		}
		check(dialed.id.Disconnect())
		l.a.event(verbs.Disconnected)
		l.settle()
	})
}

func TestSlowDecisionsAreWaitedFor(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(_ *testing.T, l *lab) {
		_, addr := l.b.listen(1)
		dialed := l.a.dial(addr)
		time.Sleep(time.Minute)
		l.b.accept()
		time.Sleep(time.Minute)
		l.a.establish(dialed)
		l.b.event(verbs.Established)

		l.a.dial(addr)
		l.b.event(verbs.ConnectRequest)
		l.a.event(verbs.Unreachable) // but not for ever
		l.b.event(verbs.Rejected)
	})
}

func TestLostRejectIsRepeatedAfterClose(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		l.dropFirst(wire.REJ, 1)
		_, addr := l.b.listen(1)
		l.a.dial(addr)
		id := l.b.event(verbs.ConnectRequest).ID
		check(errors.Join(id.Reject([]byte("no")), id.Close()))
		if e := l.a.event(verbs.Rejected); e.Status != verbs.RejectApplication || !bytes.HasPrefix(e.Params.Private, []byte("no\x00")) {
			t.Errorf("rejected with %d, %q", e.Status, e.Params.Private)
		}
		l.settle()
	})
}

func TestFullBacklogDelays(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		listener, addr := l.b.listen(2)
		for range 5 {
			l.a.dial(addr)
		}
		time.Sleep(time.Second)
		if ids := l.b.Live().IDs; ids != 3 {
			t.Fatalf("%d IDs for a listener and its backlog of 2", ids)
		}
		for range 3 {
			l.b.event(verbs.ConnectRequest)
		}
		time.Sleep(2 * time.Second)
		check(listener.Close())
		l.a.event(verbs.Rejected)
		l.a.event(verbs.Rejected)
		if l.b.noEvent(); l.b.Live().IDs != 3 {
			t.Errorf("%d IDs for 3 requests", l.b.Live().IDs)
		}
	})
}

func TestCrossedDisconnects(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(_ *testing.T, l *lab) {
		dialed, accepted := connect(l.a, l.b)
		l.SetFaults(simnet.Faults{Delay: time.Millisecond})
		check(errors.Join(dialed.id.Disconnect(), accepted.id.Disconnect()))
		l.a.event(verbs.Disconnected)
		l.b.event(verbs.Disconnected)
		l.settle()
	})
}

func TestDataStandsInForALostRTU(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		l.dropFirst(wire.RTU, 1000)
		_, addr := l.b.listen(1)
		dialed, accepted := l.a.dial(addr), end{l.b.event(verbs.ConnectRequest).ID, l.b.newQP()}
		accepted.move(verbs.StateInit, verbs.StateRTR)
		check(accepted.id.Accept(accepted.params("")))
		l.a.establish(dialed)
		post(dialed.qp, l.a.request(verbs.Write, l.b, 0, 10000))
		l.a.expect(verbs.Success)
		if got := l.b.asyncEvents(); !slices.Equal(got, []verbs.AsyncType{verbs.CommEstablished}) {
			t.Fatalf("events %v", got)
		}
		check(accepted.id.Notify())
		l.b.event(verbs.Established)
		l.settle()
	})
}

func TestSmallerMTU(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		small := newHost(t, must(l.Attach(addrC, simnet.Profile{MTU: 1024})))
		if _, accepted := connect(small, l.a); must(accepted.id.QPAttr(verbs.StateRTR)).PathMTU != 1024 {
			t.Error("the dialer's MTU does not hold")
		}
		_, addr := small.listen(1)
		l.a.dial(addr)
		if reason := l.a.event(verbs.Rejected).Status; reason != verbs.RejectBadMTU {
			t.Errorf("rejected for reason %d", reason)
		}
	})
}

func TestBindAndResolve(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		for _, c := range []struct {
			addr   string
			v6only bool
			want   error
		}{
			{"192.0.2.2:1", false, syscall.ENODEV},
			{"127.0.0.1:1", false, syscall.ENODEV},
			{"[::ffff:192.0.2.1]:1", false, nil},
			{"0.0.0.0:1", false, syscall.EADDRINUSE},
			{"[::]:1", false, syscall.EADDRINUSE},
			{"[::]:1", true, nil},
			{"[::]:2", true, nil},
		} {
			id := must(l.a.cm.CreateID())
			if err := id.Bind(netip.MustParseAddrPort(c.addr), c.v6only); !errors.Is(err, c.want) {
				t.Errorf("bind %s: %v, want %v", c.addr, err, c.want)
			} else if err == nil {
				check(id.Listen(1))
			}
		}
		l.b.dial(netip.AddrPortFrom(addrA, 2))
		l.b.event(verbs.Rejected)

		for addr, want := range map[string]error{
			"192.0.2.9:1": syscall.EHOSTUNREACH, "[2001:db8::1]:1": syscall.ENETUNREACH, "224.0.0.1:1": syscall.ENETUNREACH,
		} {
			if err := must(l.a.cm.CreateID()).ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort(addr), 0); !errors.Is(err, want) {
				t.Errorf("resolve %s: %v, want %v", addr, err, want)
			}
		}
	})
}

func madFrom(from netip.Addr, mad []byte) []softroce.Datagram {
	return []softroce.Datagram{seal(from, addrB, wire.Packet{Opcode: wire.Datagram, QP: wire.ManagementQP, QKey: wire.ManagementQKey, Payload: mad})}
}

func TestOnlyThePeerEndsAConnection(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(_ *testing.T, l *lab) {
		_, accepted := connect(l.a, l.b)
		good := softroce.MessageTo(accepted.id, wire.DREQ)
		otherQP, otherSender := good, good
		otherQP.QP++
		otherSender.Sender++
		l.b.Receive(slices.Concat(madFrom(addrC, good.Marshal()), madFrom(addrA, otherQP.Marshal()), madFrom(addrA, otherSender.Marshal())))
		l.settle()
		l.b.Receive(madFrom(addrA, good.Marshal()))
		l.b.event(verbs.Disconnected)
	})
}

func TestBouncesMustQuoteTheConnection(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(_ *testing.T, l *lab) {
		bounce := func(from netip.Addr, qp uint32, length int) {
			g := seal(from, addrB, wire.Packet{Opcode: wire.Ack, QP: qp})
			g.Data, g.Bounced = g.Data[:length], true
			l.b.Receive([]softroce.Datagram{g})
		}
		dialed, _ := connect(l.a, l.b)
		bounce(addrC, dialed.qp.Number(), 12)
		bounce(addrA, dialed.qp.Number()+1, 12)
		bounce(addrA, dialed.qp.Number(), 11)
		l.settle()
		bounce(addrA, dialed.qp.Number(), 12)
		bounce(addrA, dialed.qp.Number(), 12)
		l.b.event(verbs.Disconnected)
		l.settle()
	})
}

func validREQ(to netip.AddrPort) wire.Message {
	m := wire.Message{Kind: wire.REQ, Sender: 7, QP: 9, MTU: 1024, SenderGID: addrA.As16(), ReceiverGID: addrB.As16()}
	m.SetAddrs(netip.AddrPortFrom(addrA, 1), to, nil)
	return m
}

func TestBadRequestsAreRejected(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		_, addr := l.b.listen(1)
		var answer wire.Message
		l.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return answer.Parse(p.Payload) != nil })
		for reason, spoil := range map[uint16]func(*wire.Message){
			softroce.RejectBadTransport: func(m *wire.Message) { m.Transport = 1 },
			verbs.RejectBadGID:          func(m *wire.Message) { m.SenderGID = addrC.As16() },
			verbs.RejectBadMTU:          func(m *wire.Message) { m.MTU = 0 },
			verbs.RejectNoListener:      func(m *wire.Message) { m.Service += 1 << 16 },
		} {
			m := validREQ(addr)
			spoil(&m)
			if l.b.Receive(madFrom(addrA, m.Marshal())); answer.Kind != wire.REJ || answer.Reason != reason || answer.Receiver != m.Sender {
				t.Errorf("answered %#x with reason %d, want %d", answer.Kind, answer.Reason, reason)
			}
		}
		l.b.noEvent()
	})
}

func TestEndedRequestsAreForgotten(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		_, addr := l.b.listen(1)
		m := validREQ(addr)
		for m.Sender = range uint32(2 * softroce.MaxEnded) {
			l.b.Receive(madFrom(addrA, m.Marshal()))
			check(l.b.event(verbs.ConnectRequest).ID.Close())
		}
		if a := l.b.AgentTables(); a.Ended != softroce.MaxEnded || a.Requests != 0 || a.IDs != 1 || a.Ports != 1 {
			t.Errorf("%d ended, %d requests, %d IDs, %d ports", a.Ended, a.Requests, a.IDs, a.Ports)
		}
	})
}

// FuzzAgent mixes a peer's messages with its user's calls, in any order.
func FuzzAgent(f *testing.F) {
	req := validREQ(netip.AddrPortFrom(addrB, 1))
	f.Add(req.Marshal(), []byte{0, 7, 4, 5, 10, 12})
	f.Add(req.Marshal(), []byte{0, 0, 1, 8, 0, 2, 13, 3, 9})
	f.Fuzz(func(t *testing.T, mad, steps []byte) {
		inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
			listener := must(l.b.cm.CreateID())
			check(errors.Join(listener.Bind(netip.AddrPortFrom(addrB, 1), false), listener.Listen(2)))
			l.Blackhole(addrA, true)
			id := l.b.dial(netip.AddrPortFrom(addrA, 1)).id
			for _, step := range steps[:min(len(steps), 50)] {
				switch step %= 14; step {
				case 0:
					l.b.Receive(madFrom(addrA, mad))
				case 1, 2, 3, 4, 5, 6:
					m := softroce.MessageTo(id, wire.REQ+wire.Kind(step))
					m.Sender = 7
					l.b.Receive(madFrom(addrA, m.Marshal()))
				case 7:
					_ = id.Accept(verbs.ConnParams{})
				case 8:
					_ = id.Reject(nil)
				case 9:
					_ = id.Establish()
				case 10:
					_ = id.Disconnect()
				case 11:
					_ = id.Notify()
				case 12:
					_ = id.Close()
				case 13:
					time.Sleep(time.Minute)
				}
				if event, ok, _ := l.b.cm.NextEvent(); ok {
					id = event.ID
				}
			}
			check(l.b.cm.Close())
			if a := l.b.AgentTables(); l.b.Live().IDs+a.IDs+a.Requests+a.Ports != 0 {
				t.Errorf("left behind: %d IDs, %d requests, %d ports", a.IDs, a.Requests, a.Ports)
			}
		})
	})
}
