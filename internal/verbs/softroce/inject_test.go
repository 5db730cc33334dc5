package softroce_test

import (
	"errors"
	"net/netip"
	"os"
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

func errOf[T any](_ T, err error) error { return err }

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func (h *host) wantEvents(want ...verbs.AsyncType) {
	h.t.Helper()
	if got := h.asyncEvents(); !slices.Equal(got, want) {
		h.t.Errorf("events %v on %v, want %v", got, h.Addr(), want)
	}
}

func TestProfileLimits(t *testing.T) {
	profile := simnet.Profile{MaxCQEntries: 8, MaxQPRequests: queueDepth, CompletionVectors: 1, MaxInline: simnet.None, InitiatorDepth: 4, NoResize: true, NoAtomics: true}
	inLab(t, 1, profile, func(t *testing.T, l *lab) {
		a := l.a
		wantErr(t, errOf(a.dev.CreateCQ(9, nil, 0)), syscall.EINVAL)
		wantErr(t, errOf(a.dev.CreateCQ(8, nil, 1)), syscall.EINVAL)
		wantErr(t, a.cq.Resize(4), errors.ErrUnsupported)
		wantErr(t, errOf(a.pd.CreateQP(verbs.QPConfig{CQ: a.cq, Inline: 1})), syscall.EINVAL)
		wantErr(t, errOf(a.pd.CreateQP(verbs.QPConfig{CQ: a.cq, RecvDepth: queueDepth + 1})), syscall.EINVAL)
		q, _ := join(a, l.b, terms(mtu))
		wantErr(t, errOf(q.PostSend([]verbs.SendRequest{a.request(verbs.FetchAdd, l.b, 0, 8)})), syscall.EINVAL)

		c := newHost(t, must(l.Attach(addrC, simnet.Profile{MaxInline: 64, TrimInline: true})))
		if got := must(c.pd.CreateQP(verbs.QPConfig{CQ: c.cq, Inline: 200})).Inline(); got != 64 {
			t.Errorf("granted %d bytes inline", got)
		}
		q, _ = join(c, a, terms(mtu))
		post(q, c.request(verbs.FetchAdd, a, 0, 8))
		c.expect(verbs.RemoteInvalidRequest)

		wantErr(t, errOf(l.Attach(addrC, simnet.Profile{})), syscall.EADDRINUSE)
		for _, bad := range []simnet.Profile{{MTU: 8192}, {InitiatorDepth: 129}, {MaxCQEntries: simnet.None}} {
			wantErr(t, errOf(l.Attach(addrC.Next(), bad)), syscall.EINVAL)
		}
	})
}

func TestMisuseIsRefused(t *testing.T) {
	inLab(t, 1, simnet.Profile{MTU: 1024}, func(t *testing.T, l *lab) {
		a, q := l.a, l.a.newQP()
		wantErr(t, errOf(q.PostRecv(make([]verbs.RecvRequest, 1))), syscall.EINVAL)
		wantErr(t, errOf(q.PostSend(make([]verbs.SendRequest, 1))), syscall.EINVAL)
		good := terms(1024)
		good.Path.GID = addrB.As16()
		type spoilers = []func(*verbs.QPAttr)
		for i, spoils := range []spoilers{
			{func(a *verbs.QPAttr) { a.Port = 2 }, func(a *verbs.QPAttr) { a.PKeyIndex = 1 }, func(a *verbs.QPAttr) { a.Mask &^= verbs.AttrAccess }},
			{func(a *verbs.QPAttr) { a.PathMTU = 2048 }, func(a *verbs.QPAttr) { a.ResponderResources = 17 }, func(a *verbs.QPAttr) { a.Path.GID = [16]byte{} }},
			{func(a *verbs.QPAttr) { a.InitiatorDepth = 17 }, func(a *verbs.QPAttr) { a.RetryCount = 8 }, func(a *verbs.QPAttr) { a.AckTimeout = 32 },
				func(a *verbs.QPAttr) { a.Mask |= verbs.AttrPeerQP }, func(a *verbs.QPAttr) { a.State = verbs.StateInit }},
		} {
			good.State = verbs.QPState(i + 1)
			good.Mask, _, _ = softroce.Transition(good.State-1, good.State)
			good.Mask |= verbs.AttrState
			for _, spoil := range spoils {
				bad := good
				spoil(&bad)
				wantErr(t, q.Modify(&bad), syscall.EINVAL)
			}
			check(q.Modify(&good))
		}
		for _, bad := range []verbs.SendRequest{
			{Opcode: 3}, {Opcode: verbs.FetchAdd, Local: a.buffer(0, 4)}, {Opcode: verbs.Read, Flags: verbs.Inline}, {Local: verbs.Buffer{Length: softroce.MaxMessage + 1}},
		} {
			wantErr(t, errOf(q.PostSend([]verbs.SendRequest{bad})), syscall.EINVAL)
		}
		wantErr(t, errOf(a.pd.RegisterMR(nil, 0)), syscall.EINVAL)
		wantErr(t, errOf(a.pd.RegisterMR(a.mem, 1<<10)), syscall.EINVAL)
		wantErr(t, errOf(a.pd.RegisterMR(a.mem, verbs.RemoteWrite)), syscall.EINVAL)
		wantErr(t, errOf(a.pd.CreateQP(verbs.QPConfig{CQ: l.b.cq})), syscall.EINVAL)
		for _, parent := range []func() error{a.dev.Close, a.pd.Close, a.channel.Close, a.cq.Close} {
			wantErr(t, parent(), syscall.EBUSY)
		}
		if got, want := a.Live(), (simnet.Objects{Devices: 1, PDs: 1, MRs: 1, Channels: 1, CQs: 1, QPs: 1, CMs: 1, RegisteredBytes: hostMemory}); got != want {
			t.Errorf("live %+v, want %+v", got, want)
		}
		check(errors.Join(q.Close(), a.cq.Close(), a.channel.Close(), a.mr.Close(), a.pd.Close(), a.dev.Close(), a.cm.Close()))
		wantErr(t, q.Close(), os.ErrClosed)
		if live := a.Live(); live != (simnet.Objects{}) || a.peers() != 0 {
			t.Errorf("live %+v, and %d peers", live, a.peers())
		}
	})
}

func TestClosedObjectsRefuseCalls(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		a := l.a
		q, _ := join(a, l.b, terms(mtu))
		post(q, a.request(verbs.Write, l.b, 0, 1)) // leaves a completion behind
		synctest.Wait()
		pd, cq := must(a.dev.AllocPD()), must(a.dev.CreateCQ(1, nil, 0))
		check(errors.Join(q.Close(), a.cq.Close(), a.channel.Close(), a.mr.Close(), a.pd.Close()))
		for call, err := range map[string]error{
			"PostSend":                errOf(q.PostSend(make([]verbs.SendRequest, 1))),
			"PostRecv":                errOf(q.PostRecv(make([]verbs.RecvRequest, 1))),
			"Modify":                  q.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateReset}),
			"Poll":                    errOf(a.cq.Poll(make([]verbs.Completion, 1))),
			"Arm":                     a.cq.Arm(),
			"Resize":                  a.cq.Resize(8),
			"CreateCQ on the channel": errOf(a.dev.CreateCQ(1, a.channel, 0)),
			"CreateQP on the CQ":      errOf(pd.CreateQP(verbs.QPConfig{CQ: a.cq})),
			"CreateQP in the PD":      errOf(a.pd.CreateQP(verbs.QPConfig{CQ: cq})),
			"RegisterMR":              errOf(a.pd.RegisterMR(a.mem, 0)),
		} {
			if !errors.Is(err, os.ErrClosed) {
				t.Errorf("%s after Close: %v", call, err)
			}
		}
		check(errors.Join(pd.Close(), cq.Close(), a.dev.Close()))
		wantErr(t, errOf(a.dev.QueryPort(1)), os.ErrClosed)
		wantErr(t, errOf(a.dev.AllocPD()), os.ErrClosed)
	})
}

func TestResetQPConnectsAgain(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(_ *testing.T, l *lab) {
		q, _ := join(l.a, l.b, terms(mtu))
		write := l.a.request(verbs.Write, l.b, 0, 1)
		post(q, write)
		synctest.Wait()
		l.Blackhole(addrB, true)
		post(q, write)
		check(q.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateReset}))
		l.Blackhole(addrB, false)
		l.a.expect(verbs.Success)

		other := l.b.newQP()
		aim(q, addrB, other.Number(), terms(mtu))
		aim(other, addrA, q.Number(), terms(mtu))
		post(q, slices.Repeat([]verbs.SendRequest{write}, queueDepth)...)
		l.a.expect(make([]verbs.Status, queueDepth)...)
	})
}

func TestCQOverrun(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		check(l.a.cq.Resize(2))
		q, _ := join(l.a, l.b, terms(mtu))
		join(l.a, l.b, terms(mtu))
		write := l.a.request(verbs.Write, l.b, 0, 1)
		post(q, write, write)
		synctest.Wait()
		l.a.wantEvents()
		wantErr(t, l.a.cq.Resize(1), syscall.EINVAL)
		post(q, write)
		synctest.Wait()
		l.a.wantEvents(verbs.CQError, verbs.QPFatal, verbs.QPFatal)
		l.a.expect(verbs.Success, verbs.Success)
		wantErr(t, errOf(l.a.cq.Poll(make([]verbs.Completion, 1))), syscall.EOVERFLOW)
	})
}

func TestInjectedEvents(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		a, woken := l.a, 0
		a.dev.Subscribe(func() { woken++ })
		first, _ := join(a, l.b, terms(mtu))
		second, _ := join(a, l.b, terms(mtu))
		postRecv(first, 1, a.buffer(0, 1))
		postRecv(second, 2, a.buffer(0, 1))

		a.Inject(verbs.AsyncEvent{Type: 99})
		a.WithholdFlushes(true)
		a.Inject(verbs.AsyncEvent{Type: verbs.QPFatal, QP: first.Number()})
		if a.wantEvents(99, verbs.QPFatal); len(a.drain()) != 0 || woken != 2 {
			t.Errorf("a flush came, or %d wake-ups", woken)
		}
		a.WithholdFlushes(false)
		if got := a.drain(); len(got) != 1 || got[0].ID != 1 {
			t.Errorf("flushed %+v", got)
		}

		a.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal})
		a.expect(verbs.Flushed)
		wantErr(t, errOf(a.dev.AllocPD()), syscall.EIO)
		a.Remove()
		a.wantEvents(verbs.DeviceFatal)
		_, _, err := a.dev.NextEvent()
		wantErr(t, err, syscall.EIO)

		join(l.b, l.b, terms(mtu))
		l.b.Inject(verbs.AsyncEvent{Type: verbs.CQError, CQ: l.b.CQs()[0]})
		l.b.wantEvents(append([]verbs.AsyncType{verbs.CQError}, slices.Repeat([]verbs.AsyncType{verbs.QPFatal}, len(l.b.QPs()))...)...)
	})
}

func TestPortFlap(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		q, _ := join(l.a, l.b, terms(mtu))
		l.b.SetPort(false)
		l.b.SetPort(false)
		post(q, l.a.request(verbs.Write, l.b, 0, 1))
		time.Sleep(3 * time.Second)
		if must(l.b.dev.QueryPort(1)).Active || len(l.a.drain()) > 0 {
			t.Error("the port is not down")
		}
		l.b.SetPort(true)
		l.a.expect(verbs.Success)
		l.b.wantEvents(verbs.PortError, verbs.PortActive)
	})
}

func TestRemovalAndReturn(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		dialed, accepted := connect(l.a, l.b)
		_, wildcard := l.b.listen(1)
		postRecv(accepted.qp, 0, l.b.buffer(0, 1))
		l.b.Remove()
		if l.b.event(verbs.DeviceRemoval).ID != accepted.id || len(l.b.drain()) > 0 {
			t.Error("another ID was told, or a request was flushed")
		}
		l.b.wantEvents()
		wantErr(t, errOf(l.b.Devices()), verbs.ErrNoDevice)
		wantErr(t, errOf(l.b.Open(softroce.DeviceName)), syscall.ENODEV)
		wantErr(t, accepted.id.Disconnect(), syscall.ENODEV)

		l.b.Restore()
		wantErr(t, errOf(l.b.dev.AllocPD()), syscall.EIO)
		post(dialed.qp, l.a.request(verbs.Send, l.b, 0, 1))
		l.a.expect(verbs.RetryExceeded)
		l.a.dial(wildcard)
		l.b.event(verbs.ConnectRequest)
		connect(l.a, newHost(t, l.b.Device))
	})
}

func TestFailAllocation(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		a := l.a
		a.FailAllocation(2, syscall.EAGAIN)
		must(a.dev.AllocPD())
		before := a.Live()
		if wantErr(t, errOf(a.cm.CreateID()), syscall.EAGAIN); a.Live() != before {
			t.Error("the failed ID is counted")
		}
		if a.FailAllocation(1, syscall.ENOMEM, softroce.MR, softroce.QP) {
			t.Error("the failure is still pending")
		}
		must(a.dev.AllocPD())
		wantErr(t, errOf(a.pd.RegisterMR(a.mem, 0)), syscall.ENOMEM)
		a.newQP()
	})
}

func connectIWARP(l *lab) (dialed, accepted end) {
	_, addr := l.b.listen(1)
	dialed, accepted = l.a.dial(addr), l.b.accept()
	l.b.event(verbs.Established)
	l.a.event(verbs.Established)
	return dialed, accepted
}

func TestIWARPRules(t *testing.T) {
	inLab(t, 1, simnet.Profile{IWARP: true}, func(t *testing.T, l *lab) {
		a, b := l.a, l.b
		if a.dev.Info().Transport != verbs.IWARP {
			t.Error("the transport is not iWARP")
		}
		_, accepted := connectIWARP(l)
		post(accepted.qp, b.request(verbs.Write, a, 0, 1))
		b.expect(verbs.LocalQPError)

		dialed, accepted := connectIWARP(l)
		post(dialed.qp, a.request(verbs.Read, b, 0, 1))
		a.expect(verbs.Success)
		post(accepted.qp, b.request(verbs.Write, a, 0, 1), b.request(verbs.Send, a, 0, 1))
		b.expect(verbs.Success, verbs.RemoteOperationError)
		a.wantEvents(verbs.QPFatal)

		_, addr := b.listen(1)
		check(a.dial(addr).qp.Close())
		b.accept()
		a.event(verbs.ConnectError)
		b.event(verbs.Established)
		b.event(verbs.Disconnected)

		dialed, _ = connectIWARP(l)
		read := a.request(verbs.Read, b, 0, 1)
		read.Local.LKey = must(a.pd.RegisterMR(a.mem, verbs.LocalWrite)).LKey()
		post(dialed.qp, read)
		a.expect(verbs.LocalProtectionError)
		l.settle()
	})
}

func TestNetworkFaults(t *testing.T) {
	// arrivals sends 1000 packets that draw no answer, and returns B's counters.
	arrivals := func(seed uint64, faults simnet.Faults) (counts map[string]uint64, number uint32) {
		inLab(t, seed, simnet.Profile{}, func(t *testing.T, l *lab) {
			l.SetFaults(faults)
			for range 1000 {
				l.a.transmit(addrB, &wire.Packet{Opcode: wire.SendOnly, Payload: make([]byte, 1000)})
			}
			if synctest.Wait(); faults.Delay > 0 && l.b.Counters()["rcvd_pkts"] > 0 {
				t.Error("a packet came early")
			}
			time.Sleep(faults.Delay + 2*time.Millisecond)
			counts, number = l.b.Counters(), l.a.newQP().Number()
		})
		return counts, number
	}
	for _, c := range []struct {
		faults  simnet.Faults
		counter string
		about   int
	}{
		{simnet.Faults{Loss: 0.3}, "rcvd_pkts", 700},
		{simnet.Faults{Duplicate: 0.3, Delay: time.Second}, "rcvd_pkts", 1300},
		{simnet.Faults{Corrupt: 0.3}, "icrc_err", 300},
	} {
		first, number := arrivals(1, c.faults)
		again, same := arrivals(1, c.faults)
		_, other := arrivals(2, c.faults)
		if got := int(first[c.counter]); got < c.about-60 || got > c.about+60 || again[c.counter] != first[c.counter] || same != number || other == number {
			t.Errorf("%+v: %s is %d and then %d; QPs %d, %d and %d", c.faults, c.counter, got, again[c.counter], number, same, other)
		}
	}
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		l.SetFaults(simnet.Faults{Reorder: 0.1})
		q, _ := join(l.a, l.b, terms(mtu))
		post(q, l.a.request(verbs.Write, l.b, 0, 100*mtu))
		if l.a.expect(verbs.Success); l.b.Counters()["out_of_seq_request"] == 0 {
			t.Error("nothing was reordered")
		}
		l.b.Close()
		wantErr(t, must(l.a.cm.CreateID()).ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(addrB, 1), 0), syscall.EHOSTUNREACH)
		must(l.Attach(addrB, simnet.Profile{}))
	})
}
