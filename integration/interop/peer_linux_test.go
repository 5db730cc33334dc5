package interop

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/verbs"
)

// A peer is one end of a connection on any driver, with one request under way
// at a time. Its methods panic with their error, which attempt returns.
type peer struct {
	ctx      context.Context // ends the waits of the software device's end
	cm       verbs.CM
	cmFD     int
	news     chan struct{}
	id       verbs.ID
	channel  verbs.CompChannel
	cq       verbs.CQ
	qp       verbs.QP
	mr       verbs.MR
	mem      []byte
	received int // messages that have arrived and not been taken
	closers  []func() error
}

// The layout of a peer's memory.
const (
	inboxAt     = 0
	outboxAt    = 16
	dataAt      = 4096
	memorySize  = 4 << 20
	messageSize = 16
	receiveID   = 1
)

type failure struct{ error }

func need(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func get[T any](v T, err error) T {
	need(err)
	return v
}

// attempt runs body on a new peer, and closes it.
func attempt(driver verbs.Driver, body func(*peer)) (err error) {
	p := &peer{ctx: context.Background(), news: make(chan struct{}, 1)}
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			err = r.error
		default:
			panic(r)
		}
		for _, closer := range slices.Backward(p.closers) {
			err = errors.Join(err, closer())
		}
	}()
	p.open(driver)
	body(p)
	return nil
}

func own[T interface{ Close() error }](p *peer, object T) T {
	p.closers = append(p.closers, object.Close)
	return object
}

func (p *peer) open(driver verbs.Driver) {
	p.mem = own(p, get(pool.Private(memorySize))).Bytes()
	p.cm = own(p, get(driver.OpenCM()))
	p.cmFD = p.cm.Subscribe(func() {
		select {
		case p.news <- struct{}{}:
		default:
		}
	})
	device := own(p, get(driver.Open(get(driver.Devices())[0].Name)))
	pd := own(p, get(device.AllocPD()))
	p.mr = own(p, get(pd.RegisterMR(p.mem, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead|verbs.RemoteAtomic)))
	p.channel = own(p, get(device.CreateCompChannel()))
	p.cq = own(p, get(device.CreateCQ(16, p.channel, 0)))
	p.qp = own(p, get(pd.CreateQP(verbs.QPConfig{CQ: p.cq, SendDepth: 4, RecvDepth: 4})))
}

// dependOn makes the peer give up as soon as the command at the other end fails.
func (p *peer) dependOn(j *job) { p.ctx = j.failed }

func (p *peer) nextEvent() verbs.CMEvent {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		event, ok, err := p.cm.NextEvent()
		if need(err); ok {
			return event
		}
		if p.cmFD >= 0 {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(p.cmFD), Events: unix.POLLIN}}, int(patience.Milliseconds()))
			continue
		}
		select {
		case <-p.news:
		case <-p.ctx.Done():
			need(context.Cause(p.ctx))
		case <-time.After(patience):
		}
	}
	panic(failure{errors.New("no CM event")})
}

func (p *peer) event(want verbs.CMType) verbs.CMEvent {
	event := p.nextEvent()
	if event.Type != want {
		need(fmt.Errorf("CM event %d with status %d, want %d", event.Type, event.Status, want))
	}
	return event
}

func (p *peer) move(states ...verbs.QPState) {
	for _, state := range states {
		attr := get(p.id.QPAttr(state))
		need(p.qp.Modify(&attr))
	}
}

func (p *peer) params() verbs.ConnParams {
	return verbs.ConnParams{QP: p.qp.Number(), ResponderResources: 1, InitiatorDepth: 1, RetryCount: 7, RNRRetryCount: 7}
}

// request goes as far as sending the REQ.
func (p *peer) request(to netip.AddrPort) {
	p.id = own(p, get(p.cm.CreateID()))
	need(p.id.ResolveAddr(netip.AddrPort{}, to, time.Minute))
	p.event(verbs.AddrResolved)
	need(p.id.ResolveRoute(time.Minute))
	p.event(verbs.RouteResolved)
	p.move(verbs.StateInit)
	p.postReceive()
	need(p.id.Connect(p.params()))
}

func (p *peer) dial(to netip.AddrPort) {
	p.request(to)
	p.event(verbs.ConnectResponse)
	p.move(verbs.StateInit, verbs.StateRTR, verbs.StateRTS)
	need(p.id.Establish())
}

// accept calls listening as soon as a dial can succeed.
func (p *peer) accept(at netip.AddrPort, listening func()) {
	listener := own(p, get(p.cm.CreateID()))
	need(listener.Bind(at, false))
	need(listener.Listen(1))
	listening()
	p.id = own(p, p.event(verbs.ConnectRequest).ID)
	p.move(verbs.StateInit)
	p.postReceive()
	p.move(verbs.StateRTR, verbs.StateRTS)
	need(p.id.Accept(p.params()))
	p.event(verbs.Established)
}

// hangUp starts the disconnection, or waits for the other end to.
func (p *peer) hangUp(first bool) {
	if first {
		need(p.id.Disconnect())
	}
	if event := p.event(verbs.Disconnected); event.Status != 0 {
		need(fmt.Errorf("disconnected with status %d", event.Status))
	}
	if !first {
		need(p.id.Disconnect())
	}
}

func (p *peer) buffer(at, size int) verbs.Buffer {
	return verbs.Buffer{Addr: p.mr.Addr() + uint64(at), Length: uint32(size), LKey: p.mr.LKey()}
}

func (p *peer) postReceive() {
	get(p.qp.PostRecv([]verbs.RecvRequest{{ID: receiveID, Local: p.buffer(inboxAt, messageSize)}}))
}

// poll waits for one completion, and reports whether it is of a send request.
func (p *peer) poll() bool {
	defer time.AfterFunc(patience, p.channel.Interrupt).Stop()
	defer context.AfterFunc(p.ctx, p.channel.Interrupt)()
	var c [1]verbs.Completion
	for need(p.cq.Arm()); get(p.cq.Poll(c[:])) == 0; need(p.cq.Arm()) {
		err := p.channel.Watch(func(verbs.CQ) bool { return false })
		need(cmp.Or(context.Cause(p.ctx), err))
	}
	if c[0].Status != verbs.Success {
		need(fmt.Errorf("request %d: %v", c[0].ID, c[0].Status))
	}
	if c[0].ID == receiveID {
		p.received++
	}
	return c[0].ID != receiveID
}

func (p *peer) do(r verbs.SendRequest) {
	r.Flags = verbs.Signaled
	get(p.qp.PostSend([]verbs.SendRequest{r}))
	for done := false; !done; {
		done = p.poll()
	}
}

// An offer names memory, in the form of rping's only message.
type offer struct {
	Addr       uint64
	RKey, Size uint32
}

func (p *peer) offer(at, size int) {
	get(binary.Encode(p.mem[outboxAt:], binary.BigEndian, offer{p.mr.Addr() + uint64(at), p.mr.RKey(), uint32(size)}))
	p.do(verbs.SendRequest{Opcode: verbs.Send, Local: p.buffer(outboxAt, messageSize)})
}

func (p *peer) receive() (o offer) {
	for p.received == 0 {
		p.poll()
	}
	p.received--
	get(binary.Decode(p.mem[inboxAt:], binary.BigEndian, &o))
	p.postReceive()
	return o
}

// transfer READs or WRITEs all that is offered.
func (p *peer) transfer(op verbs.Opcode, at int, o offer) {
	p.do(verbs.SendRequest{Opcode: op, Local: p.buffer(at, int(o.Size)), RemoteAddr: o.Addr, RKey: o.RKey})
}
