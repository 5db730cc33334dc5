package native

import (
	"io"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/watch"
)

func frame(h header, payload ...byte) []byte {
	b := make([]byte, headerSize)
	h.put(b)
	return append(b, payload...)
}

// mutable is the protocol, with sessions that can be made deaf and mute.
type (
	mutable     struct{ Protocol }
	mutableConn struct {
		*conn
		muted bool
	}
)

func (p mutable) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	session, needs := p.Protocol.NewSession(ep)
	return &mutableConn{conn: session.(*conn)}, needs
}

func (c *mutableConn) Received(frame []byte, done *verbs.Completion) error {
	if c.muted {
		return nil
	}
	return c.conn.Received(frame, done)
}

func (c *mutableConn) Progress() {
	if !c.muted {
		c.conn.Progress()
	}
}

// brokenPair returns a connection whose dialer can misbehave.
func brokenPair(w *World) (broken *mutableConn, victim End) {
	w.Client.Protocols = []rdma.Protocol{mutable{}}
	dialed, victim := w.Pair()
	return dialed.Link.(*mutableConn), victim
}

// misbehave makes c deaf and mute, and has it send these frames instead.
func misbehave(c *mutableConn, frames ...[]byte) {
	for _, f := range frames {
		c.Lock()
		c.muted = true
		if c.Ready() && c.queue.allowsFrame(0) {
			c.borrowBlock()
			memory, offset := c.takeBuffer(len(f))
			copy(memory.Bytes[offset:], f)
			c.queue.push(request{kind: requestFrame}, true, verbs.SendRequest{Opcode: verbs.Send, Local: memory.Buffer(offset, len(f))})
			c.PostSends()
		}
		c.Unlock()
		Pass(0)
	}
}

var (
	ask      = frame(header{kind: frameAsk, length: firstWindow})
	switchUp = frame(header{kind: frameSwitch, length: firstWindow})
	oneByte  = frame(header{kind: frameData, length: 1}, 'x')
	halfSent = frame(header{kind: frameData, length: 1, partial: true}, 'x')
)

var violations = map[string][][]byte{
	"no header":        {{1, 2, 3}},
	"kind 99":          {frame(header{kind: 99})},
	"length 1000":      {frame(header{kind: frameData, length: 1000}, 'x')},
	"length 65":        {frame(header{kind: frameControl, length: 65}, make([]byte, 65)...)},
	"returned 200":     {frame(header{kind: frameAck, credits: 200})},
	"claims to have":   {frame(header{kind: frameAck, consumed: 1})},
	"took 1 control":   {frame(header{kind: frameAck, taken: 1})},
	"more control":     slices.Repeat([][]byte{frame(header{kind: frameControl})}, controlDepth+1),
	"room for 512":     slices.Repeat([][]byte{frame(header{kind: frameData, length: maxPayload}, make([]byte, maxPayload)...)}, 33),
	"no key":           {frame(header{kind: frameWritten, length: 1})},
	"4294967295 bytes": {ask, switchUp, frame(header{kind: frameWritten, length: 1<<32 - 1})},
	"unasked":          {frame(header{kind: frameOffer, length: firstWindow}, make([]byte, offerSize)...)},
	"two windows":      {ask, ask},
	"window of 100000": {frame(header{kind: frameAsk, length: 100000})},
	"not on offer":     {switchUp},
	"of 262145 bytes":  {ask, frame(header{kind: frameSwitch, length: firstWindow + 1})},
	"of 0 bytes":       {frame(header{kind: frameSwitch})},
	"of 1073741824":    {frame(header{kind: frameAsk, length: 1 << 30}), frame(header{kind: frameSwitch, length: 1 << 30})},
	"too early":        {oneByte, ask, switchUp, frame(header{kind: frameSwitch})},
	"switched windows": {halfSent, ask, switchUp},
	"inside a burst":   {halfSent, frame(header{kind: frameEnd})},
	"out of turn":      {frame(header{kind: frameDeclined})},
	"after the end":    {frame(header{kind: frameEnd}), oneByte},
}

func TestBrokenPeerCostsOnlyItsConnection(t *testing.T) {
	for words, frames := range violations {
		t.Run(words, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				a, b := w.Pair()
				broken, victim := brokenPair(w)
				misbehave(broken, frames...)
				_, err := victim.Write([]byte{1})
				WantError(t, err, syscall.EPROTO, words)
				if live := w.Server.Driver.Live(); live.QPs != 1 || live.MRs != 2 {
					t.Errorf("left are %+v", live)
				}
				Exchange(t, a, b)
			})
		})
	}
}

func TestPeerWithWrongKeys(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		victim, _ := w.Pair()
		inner(victim).Lock()
		inner(victim).operations.Beacon.RKey++
		inner(victim).Unlock()
		WantError(t, ReadError(victim), syscall.ECONNRESET, "remote access error")

		victim, peer := w.Pair()
		grow(t, victim, peer, firstWindow)
		Pass(0)
		inner(victim).Lock()
		inner(victim).tx.target.Addr = 1<<64 - 100
		inner(victim).Unlock()
		_, err := victim.Write(Pattern())
		WantError(t, err, nil)
		Exchange(t, a, b)
	})
}

// FuzzPeer sends a connection frames, each after its length, while it reads and writes.
func FuzzPeer(f *testing.F) {
	for _, frames := range violations {
		var script []byte
		for _, frame := range frames {
			frame = frame[:min(len(frame), 255)]
			script = append(append(script, byte(len(frame))), frame...)
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			broken, victim := brokenPair(w)
			reading := Start(func() error {
				_, err := io.Copy(io.Discard, victim)
				return err
			})
			writing := StartWrite(victim, Pattern()[:baseWindow+1])
			for i := 0; i < 100 && len(script) > 0; i++ {
				n := min(int(script[0]), len(script)-1)
				misbehave(broken, script[1:1+n])
				script = script[1+n:]
			}
			if pinned := w.Server.DeviceStats().PinnedBytes; pinned > 3*maxWindow {
				t.Errorf("the peer made this side pin %d bytes", pinned)
			}
			_ = victim.Close()
			_, _ = reading(), writing() // any outcome but a hang
		})
	})
}

// rawID returns an ID outside any engine, whose events go to handle.
func rawID(t *testing.T, h Host, handle func(verbs.CMEvent)) verbs.ID {
	cm, err := h.Driver.OpenCM()
	Check(t, err)
	id, err := cm.CreateID()
	Check(t, err)
	var watcher watch.Watcher
	_, err = watcher.Add(cm, func() bool {
		event, ok, _ := cm.NextEvent()
		if ok && (event.ID == id || event.Listener == id) {
			handle(event)
		}
		return ok
	})
	Check(t, err)
	t.Cleanup(func() {
		watcher.Close()
		_, _ = id.Close(), cm.Close()
	})
	return id
}

// stranger listens with another protocol, and hands each request to answer.
func stranger(t *testing.T, h Host, answer func(verbs.CMEvent)) netip.AddrPort {
	id := rawID(t, h, answer)
	addr := netip.AddrPortFrom(h.Addr, 7471)
	Check(t, id.Bind(addr, false))
	Check(t, id.Listen(1))
	return addr
}

func TestStrangeListenerIsPassedOver(t *testing.T) {
	for words, answer := range map[string]func(greeting) []byte{
		"does not speak":  func(greeting) []byte { return []byte("HTTP/1.1 400") },
		"version 2":       func(g greeting) []byte { g.version++; return g.encode() },
		"features 0x8":    func(g greeting) []byte { g.features = 8; return g.encode() },
		"posts 1 receive": func(g greeting) []byte { g.receives = 1; return g.encode() },
		"is closing or":   nil,
	} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			addr := stranger(t, w.Server, func(request verbs.CMEvent) {
				t.Cleanup(func() { _ = request.ID.Close() })
				if answer == nil {
					_ = request.ID.Reject([]byte("no"))
					return
				}
				g, _ := parseGreeting(request.Params.Private)
				_ = request.ID.Accept(verbs.ConnParams{QP: 77, ResponderResources: 1, InitiatorDepth: 1, Private: answer(g)})
			})
			_, err := w.Client.TryDial(t, addr, nil, time.Second)
			WantReason(t, err, report.Incompatible, words)
		})
	}
}

// sendRequest sends the listener a request with this private data, and returns the answer.
func sendRequest(t *testing.T, w *World, private []byte) verbs.CMEvent {
	return sendRequestTo(t, w, w.Listener.Addr(), private)
}

func sendRequestTo(t *testing.T, w *World, to netip.AddrPort, private []byte) verbs.CMEvent {
	events := make(chan verbs.CMEvent, 8)
	id := rawID(t, w.Client, func(event verbs.CMEvent) { events <- event })
	Check(t, id.ResolveAddr(netip.AddrPort{}, to, time.Second))
	<-events
	Check(t, id.ResolveRoute(time.Second))
	<-events
	Check(t, id.Connect(verbs.ConnParams{QP: 77, ResponderResources: 1, InitiatorDepth: 1, Private: private}))
	return <-events
}

func TestStrangeDialerIsRefused(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		answer := sendRequest(t, w, []byte("GET / HTTP/1.1"))
		if why, err := parseRefusal(answer.Params.Private); answer.Type != verbs.Rejected || err != nil || why != refusedGreeting {
			t.Errorf("the answer is %+v", answer)
		}
		if n := w.Server.Driver.Live().Devices; n != 0 {
			t.Error("a stranger made the listener open a device")
		}
		WantReason(t, w.Server.Events(report.EventRefused)[0].Err, report.Incompatible)
	})
}

func TestLaterReleaseIsAnsweredInVersion1(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		later := append(greeting{version: 9, receives: 200, mtu: 4096, features: 0xff, identity: 5}.encode(), "and more"...)
		later[5] = byte(len(later))
		g, err := parseGreeting(sendRequest(t, w, later).Params.Private)
		if err != nil || g.version != 1 || g.features != featureSocket || g.identity != 5 {
			t.Errorf("the answer is %+v, %v", g, err)
		}
	})
}
func TestForbiddenAccessCostsOneConnection(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		c, d := w.Pair()
		theirs, readOnly := Register(t, b, 4096, link.PeerRead)
		ours, local := Register(t, a, 4096, link.Sink)
		ours[0] = 1
		op := link.Operation{Verb: link.Write, Local: local, Remote: readOnly.Key(), Length: 1}
		WantError(t, Operate(a, op)(), syscall.EACCES, "remote access error")
		WantError(t, ReadError(b), syscall.ECONNRESET)
		if theirs[0] != 0 {
			t.Error("read-only memory was written")
		}
		Exchange(t, c, d)

		// The buffers of the stream, which hold other connections' bytes, cannot be read.
		grow(t, c, d, firstWindow)
		for _, a := range []*rdma.Memory{inner(d).frames, inner(d).rx.pinned} {
			e, _ := w.Pair()
			op = link.Operation{Verb: link.Read, Local: local, Remote: a.Key(), Length: 1}
			WantError(t, Operate(e, op)(), syscall.EACCES)
		}
	})
}
