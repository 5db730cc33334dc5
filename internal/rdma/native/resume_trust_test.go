package native

import (
	"bytes"
	"net/netip"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// takeover sends a request to the port for resuming, and returns the answer.
func takeover(t *testing.T, w *resuming, victim End, private []byte) verbs.CMEvent {
	return sendRequestTo(t, w.World, netip.AddrPortFrom(w.Server.Addr, inner(victim).resume.ticket.port), private)
}

func TestNobodyElseCanResume(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		var seen []byte // the dialer's own request, as an eavesdropper has it
		w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
			if i := bytes.Index(p.Payload, []byte(resumeMagic)); i >= 0 && seen == nil {
				seen = bytes.Clone(p.Payload[i:][:requestSize])
			}
			return true
		})
		failQueuePairs(w.Client)
		Exchange(t, a, b)
		w.Network.SetFilter(nil)
		Pass(0) // the old queue pair is destroyed after the move
		ticket, live := inner(a).resume.ticket, w.Server.Driver.Live()
		fresh := resumeGreeting{receives: minDepth, mtu: 1024, number: ticket.number, epoch: 100}
		guess, unknown := ticket, fresh
		guess.secret[0]++
		unknown.number++
		for name, request := range map[string][]byte{
			"a replay": seen, "a wrong secret": fresh.encode(&guess, macRequest), "a reply": fresh.encode(&ticket, macReply),
			"another number": unknown.encode(&ticket, macRequest), "a greeting": goldenGreeting, "nothing": nil,
		} {
			w.Server.Driver.FailAllocation(1, syscall.ENOMEM, softroce.QP, softroce.MR)
			if answer := takeover(t, w, a, request); answer.Type != verbs.Rejected || !w.Server.Driver.FailAllocation(0, nil) {
				t.Errorf("%s is answered with %+v, or allocates", name, answer)
			}
			hello := append(request, make([]byte, requestSize)...)[:requestSize]
			_, err := tunnel.Network{Dial: w.tcp.dial}.Open(t.Context(), netip.AddrPortFrom(w.Server.Addr, ticket.tcpPort), hello, w.Client.Config)
			WantError(t, err, tunnel.ErrRefused)
		}
		if Pass(0); w.Server.Driver.Live() != live {
			t.Errorf("%+v are open, and were %+v", w.Server.Driver.Live(), live)
		}
		// Even a good request leaves the connection alone, until a signed frame follows.
		if answer := takeover(t, w, a, fresh.encode(&ticket, macRequest)); answer.Type != verbs.ConnectResponse {
			t.Errorf("a good request is answered with %+v", answer)
		}
		if Exchange(t, a, b); moves(b) != 1 {
			t.Errorf("the connection has moved %d times", moves(b))
		}
	})
}

func TestFalsePositionsAreRefused(t *testing.T) {
	for words, lie := range map[string]func(*conn){
		"claims to have received": func(c *conn) { c.rx.received++ },
		"changes of window":       func(c *conn) { c.rx.switches++ },
		"an end that was not":     func(c *conn) { c.rx.ended = true },
		"control messages":        func(c *conn) { c.control.received++ },
	} {
		simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			inner(a).Lock()
			lie(inner(a))
			inner(a).Unlock()
			failQueuePairs(w.Client)
			WantError(t, ReadError(b), syscall.EPROTO, words)
		})
	}
}

func TestListenerCannotAimTheDialer(t *testing.T) {
	origin := rail{Route: Route{Remote: netip.MustParseAddr("192.0.2.2")}, port: 1}
	offer := ticket{tcpPort: 2, rails: []netip.AddrPort{netip.MustParseAddrPort("198.51.100.1:22")}}
	rails, _ := NewResumer(ResumeConfig{}).railsFor(origin, &offer)
	if len(rails) != 2 || rails[0].Remote != origin.Remote || rails[1].Remote != origin.Remote {
		t.Errorf("the dialer would try %+v", rails)
	}
}

func TestPeerThatDoesNotResume(t *testing.T) {
	for _, peer := range []Protocol{{}, {Version1: true}} {
		for side := range 2 {
			simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
				[2]Host{w.Client, w.Server}[side].Protocols = []rdma.Protocol{peer}
				w.Listener = w.Server.ListenAnywhere(t)
				ports := w.Server.Driver.Listeners()
				a, b := w.pair()
				Transfer(t, a, b, 1<<20)
				failQueuePairs(w.Client)
				if WantError(t, ReadError(b), syscall.ECONNRESET); w.Server.Driver.Listeners() != ports || len(w.tcp.listeners) > 0 {
					t.Error("a port for resuming was opened")
				}
			})
		}
	}
}

func FuzzResume(f *testing.F) {
	key := ticket{number: 1, rails: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:1")}}
	f.Add(resumeGreeting{receives: minDepth, mtu: 1024, number: 1, epoch: 1}.encode(&key, macRequest))
	f.Add(positions{received: 1}.encode(&key))
	f.Add(key.append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, err := parseResumeGreeting(b); err == nil {
			again := g.encode(&key, macRequest)
			if body := requestSize - macSize; !bytes.Equal(again[:body], b[:body]) || key.signed(macRequest, b[:requestSize]) != bytes.Equal(again, b[:requestSize]) {
				t.Errorf("%x reads as %+v", b, g)
			}
		}
		if ticket, err := parseTicket(b); err == nil && !bytes.HasPrefix(b, ticket.append(nil)) {
			t.Errorf("%x reads as %+v", b, ticket)
		}
		if len(b) >= positionsSize && !bytes.Equal(parsePositions(b).encode(&key)[:positionsBody], b[:positionsBody]) {
			t.Errorf("%x reads as %+v", b, parsePositions(b))
		}
	})
}
