package verbstest

import (
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	waitLimit  = time.Minute
	memorySize = 512 << 10
	depth      = 200 // more than a driver is likely to hand its device at once
	ackTimeout = 16  // 268 ms
	tos        = 0x20
	readWrite  = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead
)

// An end is one side of a connection. All that it makes is closed, in order,
// when the test ends.
type end struct {
	Host
	t     *testing.T
	terms verbs.ConnParams // may be changed before connecting

	cm    verbs.CM
	cmFD  int
	ready chan struct{}
	id    verbs.ID

	device  verbs.Device
	pd      verbs.PD
	channel verbs.CompChannel
	cq      verbs.CQ
	qp      verbs.QP
	mem     []byte
	mr      verbs.MR
}

func newEnd(t *testing.T, host Host) *end {
	e := &end{Host: host, t: t, ready: make(chan struct{}, 1)}
	e.terms = verbs.ConnParams{ResponderResources: 4, InitiatorDepth: 4, RetryCount: 7, RNRRetryCount: 7}
	e.cm = own(host.Driver.OpenCM())(t)
	e.cmFD = e.cm.Subscribe(func() {
		select {
		case e.ready <- struct{}{}:
		default:
		}
	})
	return e
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must is called as must(f())(t), since f's results cannot share a call with t.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

// own is must for an object that the end of the test closes.
func own[T io.Closer](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		t.Cleanup(func() {
			if err := object.Close(); err != nil {
				t.Errorf("closing a %T: %v", object, err)
			}
		})
		return object
	}
}

// newID returns an ID that the test may also close itself.
func (e *end) newID() verbs.ID {
	id := must(e.cm.CreateID())(e.t)
	e.t.Cleanup(func() { _ = id.Close() })
	return id
}

// event waits for the next event, in the way that Subscribe promises to work.
func (e *end) event() verbs.CMEvent {
	e.t.Helper()
	for {
		event, ok, err := e.cm.NextEvent()
		check(e.t, err)
		if ok {
			return event
		}
		if e.cmFD >= 0 {
			ok = readable(e.cmFD)
		} else {
			select {
			case <-e.ready:
				ok = true
			case <-time.After(waitLimit):
			}
		}
		if !ok {
			e.t.Fatal("no event from the connection manager")
		}
	}
}

func (e *end) expect(want verbs.CMType) verbs.CMEvent {
	e.t.Helper()
	event := e.event()
	if event.Type != want || want != verbs.ConnectRequest && event.ID != e.id {
		e.t.Fatalf("got event %+v, want type %d for %p", event, want, e.id)
	}
	return event
}

func (e *end) iwarp() bool { return e.device.Info().Transport == verbs.IWARP }

// open makes everything up to a QP in INIT, on the device that the ID is on.
func (e *end) open() {
	t := e.t
	segment := own(pool.Private(memorySize))(t)
	e.mem = segment.Bytes()
	e.device = own(e.Driver.Open(must(e.id.Route())(t).Device))(t)
	e.pd = own(e.device.AllocPD())(t)
	e.channel = own(e.device.CreateCompChannel())(t)
	e.cq = own(e.device.CreateCQ(2*depth, e.channel, 0))(t)
	access := readWrite
	if e.device.Limits().Atomics {
		access |= verbs.RemoteAtomic
	}
	e.mr = own(e.pd.RegisterMR(e.mem, access))(t)
	e.qp = own(e.pd.CreateQP(verbs.QPConfig{CQ: e.cq, SendDepth: depth, RecvDepth: depth, Inline: 32}))(t)
	e.terms.QP = e.qp.Number()
	e.advance(verbs.StateInit)
}

func (e *end) advance(states ...verbs.QPState) {
	e.t.Helper()
	for _, state := range states {
		attr := must(e.id.QPAttr(state))(e.t)
		if attr.Mask&verbs.AttrRNRTimer != 0 {
			attr.RNRTimer = 20 // 10 ms
		}
		check(e.t, e.qp.Modify(&attr))
	}
}

func (e *end) listen() (verbs.ID, netip.AddrPort) {
	listener := e.newID()
	check(e.t, listener.Bind(netip.AddrPortFrom(e.Addr, 0), false))
	check(e.t, listener.Listen(16))
	return listener, must(listener.Route())(e.t).Local
}

// request dials as far as sending the request.
func (e *end) request(remote netip.AddrPort) {
	e.id = e.newID()
	check(e.t, e.id.SetTOS(tos))
	check(e.t, e.id.SetAckTimeout(ackTimeout))
	check(e.t, e.id.ResolveAddr(netip.AddrPort{}, remote, waitLimit))
	e.expect(verbs.AddrResolved)
	check(e.t, e.id.ResolveRoute(waitLimit))
	e.expect(verbs.RouteResolved)
	e.open()
	check(e.t, e.id.Connect(e.terms))
}

func (e *end) awaitRequest() verbs.CMEvent {
	event := e.expect(verbs.ConnectRequest)
	e.id = event.ID
	e.t.Cleanup(func() { _ = event.ID.Close() })
	return event
}

func (e *end) accept() {
	check(e.t, e.id.SetAckTimeout(ackTimeout))
	e.open()
	e.advance(verbs.StateRTR, verbs.StateRTS)
	check(e.t, e.id.Accept(e.terms))
}

func (e *end) establish() verbs.CMEvent {
	if e.iwarp() {
		return e.expect(verbs.Established)
	}
	event := e.expect(verbs.ConnectResponse)
	e.advance(verbs.StateInit, verbs.StateRTR, verbs.StateRTS)
	check(e.t, e.id.Establish())
	return event
}

func connect(dialer, listener *end) {
	_, addr := listener.listen()
	dialer.request(addr)
	listener.awaitRequest()
	listener.accept()
	dialer.establish()
	listener.expect(verbs.Established)
}

func (e *end) buffer(offset, length int) verbs.Buffer {
	return verbs.Buffer{Addr: e.mr.Addr() + uint64(offset), Length: uint32(length), LKey: e.mr.LKey()}
}

// fill writes bytes that depend on seed and do not repeat at any MTU.
func fill(b []byte, seed int) []byte {
	for i := range b {
		b[i] = byte((i+seed)%251 + 1)
	}
	return b
}

func (e *end) post(requests ...verbs.SendRequest) {
	e.t.Helper()
	if n, err := e.qp.PostSend(requests); n != len(requests) || err != nil {
		e.t.Fatalf("posted %d of %d sends: %v", n, len(requests), err)
	}
}

func (e *end) send(id uint64, local verbs.Buffer) {
	e.t.Helper()
	e.post(verbs.SendRequest{ID: id, Opcode: verbs.Send, Flags: verbs.Signaled, Local: local})
}

func (e *end) receive(id uint64, local verbs.Buffer) {
	e.t.Helper()
	must(e.qp.PostRecv([]verbs.RecvRequest{{ID: id, Local: local}}))(e.t)
}

// oneSided is a signalled request on the peer's memory.
func oneSided(id uint64, opcode verbs.Opcode, local verbs.Buffer, remote verbs.MR, offset int) verbs.SendRequest {
	return verbs.SendRequest{
		ID: id, Opcode: opcode, Flags: verbs.Signaled, Local: local,
		RemoteAddr: remote.Addr() + uint64(offset), RKey: remote.RKey(),
	}
}

// NextNotified waits for one notification, and returns its CQ.
func NextNotified(channel verbs.CompChannel) (cq verbs.CQ, err error) {
	err = channel.Watch(func(notified verbs.CQ) bool {
		cq = notified
		return false
	})
	return cq, err
}

func (e *end) notified() verbs.CQ {
	e.t.Helper()
	defer time.AfterFunc(waitLimit, e.channel.Interrupt).Stop()
	cq, err := NextNotified(e.channel)
	if err != nil {
		e.t.Fatalf("waiting for a completion: %v", err)
	}
	return cq
}

// completions waits for exactly n: poll, arm, poll again, sleep.
func (e *end) completions(n int) []verbs.Completion {
	e.t.Helper()
	all := make([]verbs.Completion, n)
	for got, armed := 0, false; ; armed = !armed {
		if got += must(e.cq.Poll(all[got:]))(e.t); got == n {
			return all
		}
		if armed {
			e.notified()
		} else {
			check(e.t, e.cq.Arm())
		}
	}
}

func (e *end) complete(id uint64, status verbs.Status) verbs.Completion {
	e.t.Helper()
	c := e.completions(1)[0]
	if c.ID != id || c.Status != status || c.QP != e.qp.Number() {
		e.t.Fatalf("request %d of QP %d ended with %q, want request %d of QP %d with %q", c.ID, c.QP, c.Status, id, e.qp.Number(), status)
	}
	return c
}

func (e *end) expectEmpty() {
	e.t.Helper()
	var extra [1]verbs.Completion
	if must(e.cq.Poll(extra[:]))(e.t) != 0 {
		e.t.Fatalf("unexpected completion %+v", extra[0])
	}
}
