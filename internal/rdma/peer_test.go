package rdma

import (
	"io"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

func frame(h header, payload ...byte) []byte {
	b := make([]byte, headerSize)
	h.put(b)
	return append(b, payload...)
}

// misbehave makes c deaf and mute, and has it send these frames instead.
func misbehave(c *conn, frames ...[]byte) {
	for _, f := range frames {
		c.mu.Lock()
		c.speaking, c.err = false, io.ErrNoProgress
		if c.fault == nil && c.queue.allowsFrame(1, true) {
			offset := sendOffset + c.queue.takeBuffer()*frameSize
			n := copy(c.frames.mem[offset:offset+frameSize], f)
			c.queueRequest(request{kind: requestFrame}, true, verbs.SendRequest{Opcode: verbs.Send, Local: c.frames.buffer(offset, n)})
			_, _ = c.qp.PostSend(c.batch) // a failure shows in the test's outcome
			c.batch = c.batch[:0]
		}
		c.mu.Unlock()
		pass(0)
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
	"length 65":        {frame(header{kind: frameNote, length: 65}, make([]byte, 65)...)},
	"returned 200":     {frame(header{kind: frameAck, credits: 200})},
	"claims to have":   {frame(header{kind: frameAck, consumed: 1})},
	"took 1 notes":     {frame(header{kind: frameAck, notes: 1})},
	"more notes":       slices.Repeat([][]byte{frame(header{kind: frameNote})}, noteDepth+1),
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
	"after the end":    {frame(header{kind: frameEnd}), oneByte},
}

func TestBrokenPeerCostsOnlyItsConnection(t *testing.T) {
	for words, frames := range violations {
		t.Run(words, func(t *testing.T) {
			simulate(t, options{}, func(t *testing.T, w *world) {
				a, b := w.pair()
				broken, victim := w.pair()
				misbehave(broken.link, frames...)
				_, err := victim.Write([]byte{1})
				wantError(t, err, syscall.EPROTO, words)
				if live := w.server.driver.Live(); live.QPs != 1 || live.MRs != 2 {
					t.Errorf("left are %+v", live)
				}
				exchange(t, a, b)
			})
		})
	}
}

func TestPeerWithWrongKeys(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		victim, _ := w.pair()
		victim.link.mu.Lock()
		victim.link.peer.beaconKey++
		victim.link.mu.Unlock()
		wantError(t, readError(victim), syscall.ECONNRESET, "remote access error")

		victim, peer := w.pair()
		grow(t, victim, peer, firstWindow)
		pass(0)
		victim.link.mu.Lock()
		victim.link.tx.target.Addr = 1<<64 - 100
		victim.link.mu.Unlock()
		_, err := victim.Write(pattern())
		wantError(t, err, nil)
		exchange(t, a, b)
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
		simulate(t, options{}, func(t *testing.T, w *world) {
			broken, victim := w.pair()
			reading := start(func() error {
				_, err := io.Copy(io.Discard, victim)
				return err
			})
			writing := startWrite(victim, pattern()[:baseWindow+1])
			for i := 0; i < 100 && len(script) > 0; i++ {
				n := min(int(script[0]), len(script)-1)
				misbehave(broken.link, script[1:1+n])
				script = script[1+n:]
			}
			if pinned := w.server.stats().PinnedBytes; pinned > 3*maxWindow {
				t.Errorf("the peer made this side pin %d bytes", pinned)
			}
			_ = victim.Close()
			_, _ = reading(), writing() // any outcome but a hang
		})
	})
}

// stranger listens with another protocol, and hands each request to answer.
func stranger(t *testing.T, h host, answer func(verbs.CMEvent)) netip.AddrPort {
	id, err := h.createID(answer)
	check(t, err)
	t.Cleanup(func() { h.closeID(id) })
	addr := netip.AddrPortFrom(h.addr, 7471)
	check(t, id.Bind(addr, false))
	check(t, id.Listen(1))
	return addr
}

func TestStrangeListenerIsPassedOver(t *testing.T) {
	for words, answer := range map[string]func(greeting) []byte{
		"does not speak":  func(greeting) []byte { return []byte("HTTP/1.1 400") },
		"version 2":       func(g greeting) []byte { g.version++; return g.encode() },
		"features 0x1":    func(g greeting) []byte { g.features = 1; return g.encode() },
		"posts 1 receive": func(g greeting) []byte { g.receives = 1; return g.encode() },
		"is closing or":   nil,
	} {
		simulate(t, options{}, func(t *testing.T, w *world) {
			addr := stranger(t, w.server, func(request verbs.CMEvent) {
				t.Cleanup(func() { _ = request.ID.Close() })
				if answer == nil {
					_ = request.ID.Reject([]byte("no"))
					return
				}
				g, _ := parseGreeting(request.Params.Private)
				_ = request.ID.Accept(verbs.ConnParams{QP: 77, ResponderResources: 1, InitiatorDepth: 1, Private: answer(g)})
			})
			_, err := w.client.tryDial(t, addr, nil, time.Second)
			wantReason(t, err, report.Incompatible, words)
		})
	}
}

// request sends the listener a request with this private data, and returns the answer.
func (w *world) request(private []byte) verbs.CMEvent {
	events := make(chan verbs.CMEvent, 8)
	id, err := w.client.createID(func(event verbs.CMEvent) { events <- event })
	check(w.t, err)
	defer w.client.closeID(id)
	check(w.t, id.ResolveAddr(netip.AddrPort{}, w.listener.Addr(), time.Second))
	<-events
	check(w.t, id.ResolveRoute(time.Second))
	<-events
	check(w.t, id.Connect(verbs.ConnParams{QP: 77, ResponderResources: 1, InitiatorDepth: 1, Private: private}))
	return <-events
}

func TestStrangeDialerIsRefused(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		answer := w.request([]byte("GET / HTTP/1.1"))
		if why, err := parseRefusal(answer.Params.Private); answer.Type != verbs.Rejected || err != nil || why != refusedGreeting {
			t.Errorf("the answer is %+v", answer)
		}
		if n := w.server.driver.Live().Devices; n != 0 {
			t.Error("a stranger made the listener open a device")
		}
		wantReason(t, w.server.events(report.EventRefused)[0].Err, report.Incompatible)
	})
}

func TestLaterReleaseIsAnsweredInVersion1(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		later := append(greeting{version: 9, receives: 200, mtu: 4096, features: 0xff, identity: 5}.encode(), "and more"...)
		later[5] = byte(len(later))
		g, err := parseGreeting(w.request(later).Params.Private)
		if err != nil || g.version != 1 || g.features != 0 || g.identity != 5 {
			t.Errorf("the answer is %+v, %v", g, err)
		}
	})
}
