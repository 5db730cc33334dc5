package verbstest

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

func testDevices(t *testing.T, a, b *end) {
	connect(a, b)
	route, info := must(a.id.Route())(t), a.device.Info()
	if !slices.ContainsFunc(must(a.Driver.Devices())(t), func(listed verbs.DeviceInfo) bool {
		return listed.Name == route.Device && listed.GUID == info.GUID && listed.Transport == info.Transport && len(listed.Ports) > 0
	}) {
		t.Errorf("Devices does not list %+v", info)
	}
	if port := must(a.device.QueryPort(route.Port))(t); !port.Active || port.Number != route.Port || port.MTU < 256 || port.MTU > 4096 {
		t.Errorf("the port in use is %+v", port)
	}
	if _, err := a.device.QueryPort(200); err == nil {
		t.Error("port 200 exists")
	}
	if _, err := a.Driver.Open("absent0"); err == nil {
		t.Error("opened a device that does not exist")
	}
	limits := a.device.Limits()
	if min(limits.MaxCQEntries, limits.MaxQPRequests) < depth || limits.MaxMessage < memorySize ||
		min(limits.CompletionVectors, limits.ResponderResources, limits.InitiatorDepth) < 1 {
		t.Errorf("limits are %+v", limits)
	}
	if _, err := a.device.CreateCQ(limits.MaxCQEntries+1, a.channel, 0); err == nil {
		t.Error("made a CQ above the device's limit")
	}
	if _, err := a.pd.RegisterMR(a.mem, verbs.RemoteWrite); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("RemoteWrite without LocalWrite: %v, want EINVAL", err)
	}
	if _, _, err := a.device.NextEvent(); err != nil { // and it does not block
		t.Errorf("NextEvent on a healthy device: %v", err)
	}
}

func expectPrivate(t *testing.T, event verbs.CMEvent, want []byte) {
	t.Helper()
	if got := bytes.TrimRight(event.Params.Private, "\x00"); !bytes.Equal(got, want) {
		t.Errorf("event %d carries %x, want %x", event.Type, got, want)
	}
}

func testConnect(t *testing.T, a, b *end) {
	a.terms = verbs.ConnParams{ResponderResources: 2, InitiatorDepth: 4, RetryCount: 5, RNRRetryCount: 3, Private: fill(make([]byte, verbs.MaxConnectData), 1)}
	b.terms = verbs.ConnParams{ResponderResources: 4, InitiatorDepth: 2, RetryCount: 1, RNRRetryCount: 6, Private: fill(make([]byte, verbs.MaxAcceptData), 2)}
	listener, addr := b.listen()
	a.request(addr)
	request := b.awaitRequest()
	if request.Listener != listener || request.ID == listener {
		t.Errorf("the request has ID %p and listener %p; the listener is %p", request.ID, request.Listener, listener)
	}
	if err := b.id.Accept(verbs.ConnParams{Private: make([]byte, verbs.MaxAcceptData+1)}); err == nil {
		t.Fatal("accepted with too much private data")
	}
	b.accept()
	response := a.establish()
	b.expect(verbs.Established)
	expectPrivate(t, request, a.terms.Private)
	expectPrivate(t, response, b.terms.Private)

	near, far := must(a.id.Route())(t), must(b.id.Route())(t)
	if near.Remote != addr || far.Local != addr || far.Remote != near.Local || near.Local.Port() == 0 {
		t.Errorf("dialled %v: the dialer's route is %+v and the listener's %+v", addr, near, far)
	}
	if a.iwarp() {
		return // TCP does the rest
	}
	if p := request.Params; p.QP != a.qp.Number() || p.ResponderResources != 4 || p.InitiatorDepth != 2 || p.RetryCount != 5 || p.RNRRetryCount != 3 {
		t.Errorf("the request's terms are %+v", p)
	}
	if p := response.Params; p.QP != b.qp.Number() || p.ResponderResources != 2 || p.InitiatorDepth != 4 || p.RNRRetryCount != 6 {
		t.Errorf("the response's terms are %+v", p)
	}
	for e, peer := range map[*end]*end{a: b, b: a} {
		rtr, rts := must(e.id.QPAttr(verbs.StateRTR))(t), must(e.id.QPAttr(verbs.StateRTS))(t)
		if rtr.PeerQP != peer.qp.Number() || rtr.PathMTU < 256 || rtr.ResponderResources != e.terms.ResponderResources {
			t.Errorf("RTR is %+v", rtr)
		}
		if e.device.Info().Transport == verbs.RoCE && rtr.Path.TrafficClass != tos {
			t.Errorf("the traffic class is %#x, want %#x", rtr.Path.TrafficClass, tos)
		}
		if rts.RetryCount != 5 || rts.RNRRetryCount != peer.terms.RNRRetryCount || rts.AckTimeout != ackTimeout {
			t.Errorf("RTS is %+v", rts)
		}
	}
	check(t, b.id.Notify()) // harmless once established
}

func (e *end) expectRejected(reason int) verbs.CMEvent {
	e.t.Helper()
	event := e.expect(verbs.Rejected)
	if !e.iwarp() && event.Status != reason {
		e.t.Errorf("rejected for reason %d, want %d", event.Status, reason)
	}
	return event
}

func testReject(t *testing.T, a, b *end) {
	_, addr := b.listen()
	a.request(addr)
	b.awaitRequest()
	why := fill(make([]byte, verbs.MaxRejectData), 3)
	check(t, b.id.Reject(why))
	expectPrivate(t, a.expectRejected(verbs.RejectApplication), why)

	a.request(addr)
	b.awaitRequest()
	check(t, b.id.Close()) // rejects too
	a.expectRejected(verbs.RejectApplication)
}

func testNoListener(t *testing.T, a, b *end) {
	listener, addr := b.listen()
	check(t, listener.Close())
	a.request(addr)
	a.expectRejected(verbs.RejectNoListener)
}

func testBind(t *testing.T, a, b *end) {
	first, addr := b.listen()
	if addr.Addr() != b.Addr || addr.Port() == 0 {
		t.Fatalf("port 0 on %v became %v", b.Addr, addr)
	}
	wildcard := netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
	for _, again := range []netip.AddrPort{addr, wildcard} {
		if err := b.newID().Bind(again, false); !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("binding %v beside %v: %v, want EADDRINUSE", again, addr, err)
		}
	}
	device := own(b.Driver.Open(must(first.Route())(t).Device))(t)
	transport := device.Info().Transport
	check(t, first.Close())

	second := b.newID()
	check(t, second.Bind(wildcard, false))
	check(t, second.Listen(1))
	if route := must(second.Route())(t); route.Device != "" || route.Local.Port() != addr.Port() {
		t.Errorf("a wildcard listener's route is %+v", route)
	}
	if err := b.newID().Bind(addr, false); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("binding %v beside %v: %v, want EADDRINUSE", addr, wildcard, err)
	}
	if transport == verbs.IWARP {
		return // there a listener on :: takes no IPv4 request
	}
	a.request(addr)
	if route := must(b.awaitRequest().ID.Route())(t); route.Device == "" || route.Local != addr {
		t.Errorf("a request to a wildcard listener has route %+v", route)
	}
}

func testDisconnect(t *testing.T, a, b *end) {
	connect(a, b)
	b.receive(1, b.buffer(0, 8))
	check(t, a.id.Disconnect())
	b.expect(verbs.Disconnected)
	if !b.iwarp() {
		b.expectEmpty() // it flushes nothing
	}
	check(t, b.id.Disconnect())
	a.expect(verbs.Disconnected)
}

// A dialer that closes its ID on seeing the response has not committed.
func testAbandonedDial(t *testing.T, a, b *end) {
	_, addr := b.listen()
	a.request(addr)
	if a.iwarp() {
		t.Skip("iWARP has no third step")
	}
	b.awaitRequest()
	b.accept()
	a.expect(verbs.ConnectResponse)
	check(t, a.id.Close())
	b.expect(verbs.Rejected)
}

func testClosedID(t *testing.T, a, b *end) {
	connect(a, b)
	check(t, a.id.Close())
	b.expect(verbs.Disconnected)

	a.listen() // the kernel gives this the closed ID's number
	_, routeErr := a.id.Route()
	_, attrErr := a.id.QPAttr(verbs.StateInit)
	for name, err := range map[string]error{"Route": routeErr, "QPAttr": attrErr, "Disconnect": a.id.Disconnect(), "Listen": a.id.Listen(1)} {
		if !errors.Is(err, os.ErrClosed) {
			t.Errorf("%s after Close: %v, want os.ErrClosed", name, err)
		}
	}
}
