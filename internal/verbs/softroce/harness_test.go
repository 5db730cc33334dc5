package softroce_test

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

var (
	addrA = netip.MustParseAddr("192.0.2.1")
	addrB = netip.MustParseAddr("192.0.2.2")
	addrC = netip.MustParseAddr("192.0.2.3")
)

const (
	allAccess   = verbs.LocalWrite | softroce.RemoteAccess
	hostMemory  = 4 << 20
	queueDepth  = 256
	giveUpAfter = 5 * time.Minute
)

// must is for calls whose failure is not what a test is about.
func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// A host is an open device with one CQ, one CM channel and one region.
type host struct {
	*simnet.Device
	t       testing.TB
	dev     verbs.Device
	pd      verbs.PD
	channel verbs.CompChannel
	cq      verbs.CQ
	cm      verbs.CM
	cmReady chan struct{}
	mem     []byte
	mr      verbs.MR
}

// spareMemory is reused, since page faults would be most of what the tests do.
var spareMemory [][]byte

func newHost(t testing.TB, d *simnet.Device) *host {
	h := &host{Device: d, t: t, dev: must(d.Open(softroce.DeviceName)), cm: must(d.OpenCM()), cmReady: make(chan struct{}, 1)}
	h.pd, h.channel = must(h.dev.AllocPD()), must(h.dev.CreateCompChannel())
	h.cq = must(h.dev.CreateCQ(min(1<<14, d.FilledProfile().MaxCQEntries), h.channel, 0))
	h.cm.Subscribe(func() {
		select {
		case h.cmReady <- struct{}{}:
		default:
		}
	})
	if last := len(spareMemory) - 1; last >= 0 {
		h.mem, spareMemory = spareMemory[last], spareMemory[:last]
		clear(h.mem)
	} else {
		h.mem = must(pool.Private(hostMemory)).Bytes()
	}
	t.Cleanup(func() {
		d.Close()
		spareMemory = append(spareMemory, h.mem)
	})
	h.mr = must(h.pd.RegisterMR(h.mem, allAccess))
	return h
}

// A lab is two hosts on a network in memory, on a fake clock.
type lab struct {
	*simnet.Network
	a, b *host
}

func inLab(t *testing.T, seed uint64, profile simnet.Profile, body func(t *testing.T, l *lab)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n := simnet.NewNetwork(seed)
		defer n.Close()
		body(t, &lab{n, newHost(t, must(n.Attach(addrA, profile))), newHost(t, must(n.Attach(addrB, profile)))})
	})
}

func (h *host) peers() (n int) {
	softroce.WithState(h.Driver, func(s softroce.State) { n = s.Peers() })
	return n
}

func (h *host) transmit(to netip.Addr, p *wire.Packet) {
	softroce.WithState(h.Driver, func(s softroce.State) { s.Transmit(to, p) })
}

func (h *host) buffer(offset, length int) verbs.Buffer {
	return verbs.Buffer{Addr: h.mr.Addr() + uint64(offset), Length: uint32(length), LKey: h.mr.LKey()}
}

// request makes a signaled request between the same offset of two hosts.
func (h *host) request(op verbs.Opcode, to *host, offset, length int) verbs.SendRequest {
	return verbs.SendRequest{
		Opcode: op, Flags: verbs.Signaled, Local: h.buffer(offset, length),
		RemoteAddr: to.mr.Addr() + uint64(offset), RKey: to.mr.RKey(),
	}
}

func (h *host) newQP() verbs.QP {
	return must(h.pd.CreateQP(verbs.QPConfig{CQ: h.cq, SendDepth: queueDepth, RecvDepth: queueDepth, Inline: min(64, h.FilledProfile().MaxInline)}))
}

func post(q verbs.QP, requests ...verbs.SendRequest) { must(q.PostSend(requests)) }

func postRecv(q verbs.QP, id uint64, b verbs.Buffer) {
	must(q.PostRecv([]verbs.RecvRequest{{ID: id, Local: b}}))
}

// completion waits for the next one.
func (h *host) completion() verbs.Completion {
	var one [1]verbs.Completion
	if must(h.cq.Poll(one[:])) == 1 {
		return one[0]
	}
	defer time.AfterFunc(giveUpAfter, h.channel.Interrupt).Stop()
	for {
		check(h.cq.Arm())
		if must(h.cq.Poll(one[:])) == 1 {
			return one[0]
		}
		if err := h.channel.Watch(func(verbs.CQ) bool { return false }); err != nil {
			h.t.Fatalf("no completion on %v; counters %v", h.Addr(), h.Counters())
		}
	}
}

func (h *host) expect(statuses ...verbs.Status) {
	h.t.Helper()
	for i, want := range statuses {
		if got := h.completion(); got.Status != want {
			h.t.Fatalf("completion %d on %v: %v, want %v", i, h.Addr(), got.Status, want)
		}
	}
}

// drain returns the completions that wait.
func (h *host) drain() []verbs.Completion {
	all := make([]verbs.Completion, h.cq.Size())
	return all[:must(h.cq.Poll(all))]
}

func (h *host) asyncEvents() (types []verbs.AsyncType) {
	for {
		event, ok, err := h.dev.NextEvent()
		if !ok || err != nil {
			return types
		}
		types = append(types, event.Type)
	}
}

func (h *host) event(want verbs.CMType) verbs.CMEvent {
	h.t.Helper()
	for {
		event, ok, err := h.cm.NextEvent()
		check(err)
		if ok {
			if event.Type != want {
				h.t.Fatalf("CM event %d with status %d on %v, want %d", event.Type, event.Status, h.Addr(), want)
			}
			return event
		}
		select {
		case <-h.cmReady:
		case <-time.After(giveUpAfter):
			h.t.Fatalf("no CM event %d on %v", want, h.Addr())
		}
	}
}

func (h *host) noEvent() {
	h.t.Helper()
	if event, ok, _ := h.cm.NextEvent(); ok {
		h.t.Fatalf("CM event %d with status %d on %v, want none", event.Type, event.Status, h.Addr())
	}
}

func (h *host) wantCount(name string, want uint64) {
	h.t.Helper()
	if got := h.Counters()[name]; got != want {
		h.t.Errorf("%s on %v is %d, want %d", name, h.Addr(), got, want)
	}
}

// terms are the attributes of both ends of a connection made without the CM.
func terms(mtu int) verbs.QPAttr {
	return verbs.QPAttr{
		Access: softroce.RemoteAccess, Port: softroce.PortNumber, PathMTU: mtu, AckTimeout: 17, RetryCount: 7, RNRRetryCount: 7,
		RNRTimer: 14, InitiatorDepth: 4, ResponderResources: 4, RecvPSN: 100, SendPSN: 100,
	}
}

func aim(q verbs.QP, to netip.Addr, number uint32, a verbs.QPAttr) {
	a.Path.GID, a.PeerQP = to.As16(), number
	for _, a.State = range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		a.Mask, _, _ = softroce.Transition(a.State-1, a.State)
		a.Mask |= verbs.AttrState
		check(q.Modify(&a))
	}
}

func join(a, b *host, attr verbs.QPAttr) (qa, qb verbs.QP) {
	qa, qb = a.newQP(), b.newQP()
	aim(qa, b.Addr(), qb.Number(), attr)
	aim(qb, a.Addr(), qa.Number(), attr)
	return qa, qb
}

// An end is one side of a connection made by the CM.
type end struct {
	id verbs.ID
	qp verbs.QP
}

func (e end) move(states ...verbs.QPState) {
	for _, state := range states {
		attr := must(e.id.QPAttr(state))
		check(e.qp.Modify(&attr))
	}
}

func (e end) params(private string) verbs.ConnParams {
	return verbs.ConnParams{QP: e.qp.Number(), ResponderResources: 4, InitiatorDepth: 4, RetryCount: 7, RNRRetryCount: 7, Private: []byte(private)}
}

func (h *host) listen(backlog int) (verbs.ID, netip.AddrPort) {
	id := must(h.cm.CreateID())
	check(id.Bind(netip.AddrPortFrom(netip.IPv6Unspecified(), 0), false))
	check(id.Listen(backlog))
	return id, netip.AddrPortFrom(h.Addr(), must(id.Route()).Local.Port())
}

// dial goes as far as sending the REQ.
func (h *host) dial(to netip.AddrPort) end {
	e := end{must(h.cm.CreateID()), h.newQP()}
	check(e.id.ResolveAddr(netip.AddrPort{}, to, time.Second))
	h.event(verbs.AddrResolved)
	check(e.id.ResolveRoute(time.Second))
	h.event(verbs.RouteResolved)
	e.move(verbs.StateInit)
	check(e.id.Connect(e.params("hello")))
	return e
}

// accept goes as far as sending the REP.
func (h *host) accept() end {
	e := end{h.event(verbs.ConnectRequest).ID, h.newQP()}
	e.move(verbs.StateInit, verbs.StateRTR, verbs.StateRTS)
	check(e.id.Accept(e.params("welcome")))
	return e
}

func (h *host) establish(e end) {
	h.event(verbs.ConnectResponse)
	e.move(verbs.StateInit, verbs.StateRTR, verbs.StateRTS)
	check(e.id.Establish())
}

func connect(a, b *host) (dialed, accepted end) {
	listener, addr := b.listen(1)
	defer listener.Close()
	dialed, accepted = a.dial(addr), b.accept()
	a.establish(dialed)
	b.event(verbs.Established)
	return dialed, accepted
}
