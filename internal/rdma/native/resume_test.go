package native

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

func TestConnectionRidesOutSilence(t *testing.T) {
	for _, busy := range []bool{false, true} {
		simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			w.Listener.Close() // a connection outlives its listener
			grow(t, a, b, firstWindow)
			w.Network.Blackhole(w.Server.Addr, true)
			written := func() error { return nil }
			if busy {
				written = StartWrite(a, Pattern())
			}
			Check(t, b.SetReadDeadline(time.Now().Add(10*time.Second)))
			WantError(t, ReadError(b), os.ErrDeadlineExceeded)
			Check(t, b.SetReadDeadline(time.Time{}))
			Pass(5 * time.Second)
			w.Network.Blackhole(w.Server.Addr, false)
			if busy {
				Check(t, Read(b, Pattern()))
			}
			Check(t, written())
			Pass(time.Minute)
			Exchange(t, a, b)
			if failed := append(w.Client.Events(report.EventConnFailed), w.Server.Events(report.EventConnFailed)...); moves(a) != 1 || moves(b) != 1 || len(failed) > 0 {
				t.Errorf("%d and %d moves, and failures %v", moves(a), moves(b), failed)
			}
			grow(t, a, b, maxWindow)
		})
	}
}

func TestConnectionFailsWithItsFirstCause(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		w.tcp.cut(true)
		w.Network.Blackhole(w.Server.Addr, true)
		began := time.Now()
		Write(t, a, []byte("lost"))
		for _, e := range []End{a, b} {
			WantError(t, ReadError(e), syscall.ETIMEDOUT, "retry count exceeded", "soft0")
			if took := time.Since(began); took < PeerTimeout-2*time.Second || took > PeerTimeout+3*time.Second {
				t.Errorf("it failed after %v", took)
			}
		}
		if len(w.Client.Events(report.EventConnSuspended)) != 1 || len(w.Client.Events(report.EventConnFailed)) != 1 {
			t.Errorf("reported as %v and %v", w.Client.Events(report.EventConnSuspended), w.Client.Events(report.EventConnFailed))
		}
	})
}

func TestCloseDuringAnOutage(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		c, _ := w.pair()
		w.Network.Blackhole(w.Server.Addr, true)
		Write(t, a, Pattern()[:100<<10])
		failQPs(w.Client)
		Pass(time.Second)
		began := time.Now()
		if Check(t, c.Close()); time.Since(began) > 50*time.Millisecond {
			t.Errorf("with nothing to deliver, Close took %v", time.Since(began))
		}
		closed := Start(a.Close)
		Pass(time.Second)
		w.Network.Blackhole(w.Server.Addr, false)
		Check(t, closed())
		Check(t, Read(b, Pattern()[:100<<10]))
		WantError(t, ReadError(b), io.EOF)
	})
}

func TestDeviceGoesAndReturnsUnderAConnection(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side, func(t *testing.T) {
			simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
				a, b := w.pair()
				h := map[string]Host{"dialer": w.Client, "listener": w.Server}[side]
				written := StartWrite(a, Pattern())
				Check(t, Read(b, Pattern()[:1<<20]))
				h.Driver.Remove()
				if Pass(10 * time.Second); Use(h.Quota, quota.HCAObject) != 0 {
					t.Error("the device is still charged for")
				}
				h.Driver.Restore()
				Check(t, Read(b, Pattern()[1<<20:]))
				Check(t, written())
				RemoteAccess(t, a, b, 1<<20) // registered after the device that they began on has gone
			})
		})
	}
}

func TestEndOfAPeerIsReportedSoon(t *testing.T) {
	for _, told := range []bool{true, false} {
		for _, side := range []int{0, 1} {
			simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
				a, b := w.pair()
				ends, limit := [2]End{a, b}, time.Millisecond
				if !told { // as when a kernel disconnects for a process that has died
					w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return p.Opcode == wire.Datagram })
					limit = 2 * time.Second
				}
				began := time.Now()
				ends[side].Link.Reset()
				if WantError(t, ReadError(ends[1-side]), syscall.ECONNRESET, "without closing"); time.Since(began) > limit {
					t.Errorf("side %d, told %v: it took %v", side, told, time.Since(began))
				}
			})
		}
	}
}

func TestDialerFindsThatNobodyListens(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		a, _ := w.pair()
		w.Server.Protocols[0].(Protocol).Resumer.Close()
		began := time.Now()
		failQPs(w.Server)
		if WantError(t, ReadError(a), syscall.ECONNRESET); time.Since(began) > time.Second {
			t.Errorf("it took %v", time.Since(began))
		}
	})
}

func TestConnectionMovesToTCPAndBack(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		for round, limit := range []time.Duration{20 * time.Second, 30 * time.Second, time.Minute, time.Minute} {
			w.Network.Blackhole(w.Server.Addr, true)
			began := time.Now()
			Transfer(t, b, a, 100) // the dialer only waits, and has nothing unacknowledged
			if took := time.Since(began); took > 1500*time.Millisecond {
				t.Errorf("it moved after %v", took)
			}
			wantDevice(t, "tcp", a, b)
			Transfer(t, a, b, 2<<20)
			for _, u := range w.Client.Quota.Usage() {
				if u.Resource == quota.Conn && (u.Use == 1) != (u.Device == "tcp") {
					t.Errorf("%+v is charged", u)
				}
			}
			w.tcp.cut(false)
			Exchange(t, a, b)

			w.Network.Blackhole(w.Server.Addr, false)
			Pass(firstHoldDown<<min(round, maxRelapses) - time.Second)
			wantDevice(t, "tcp", a, b)
			Pass(limit - firstHoldDown<<min(round, maxRelapses))
			wantDevice(t, "soft0", a, b)
			Exchange(t, a, b)
		}
		Check(t, errors.Join(a.Close(), b.Close()))
		if Pass(3 * time.Second); len(w.tcp.listeners) != 0 || w.Server.Driver.Listeners() != 2 {
			t.Errorf("%d TCP ports and %d RDMA ports stay open", len(w.tcp.listeners), w.Server.Driver.Listeners())
		}
	})
}

func TestEitherEndKeepsAConnectionOffTCP(t *testing.T) {
	for side := range 2 {
		simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			[2]End{a, b}[side].Link.Info().StayDirect()
			w.Network.Blackhole(w.Server.Addr, true)
			Pass(15 * time.Second)
			wantDevice(t, "soft0", a, b)
			w.Network.Blackhole(w.Server.Addr, false)
			Exchange(t, a, b)
		})
	}
}

func TestPortEventMovesAtOnce(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true, rails: true}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		w.Client.Driver.SetPort(false)
		began := time.Now()
		if Exchange(t, a, b); time.Since(began) > 100*time.Millisecond {
			t.Errorf("it moved after %v", time.Since(began))
		}
		wantDevice(t, "soft1", a, b)
		w.Client.Driver.SetPort(true)
		Pass(time.Minute)
		wantDevice(t, "soft0", a, b)
	})
}

func TestManyConnectionsMove(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
		var ends []End
		for range *cutCount / 10 { // 1,000 in a long run
			a, b := w.Pair()
			ends = append(ends, a, b)
		}
		Pass(0)
		w.Network.Blackhole(w.Server.Addr, true)
		Pass(5 * time.Second)
		wantDevice(t, "tcp", ends...)
		if n := len(w.tcp.sockets); n != 1 {
			t.Errorf("they use %d sockets", n)
		}
	})
}

func TestOperationsAcrossAMove(t *testing.T) {
	for _, o := range []resumeOptions{{tcp: true}, {rails: true}} {
		simulateResuming(t, o, func(t *testing.T, w *resuming) {
			a, b := w.pair()
			theirs, remote := Register(t, b, 1<<20, link.PeerRead|link.PeerWrite)
			ours, local := Register(t, a, 1<<20, link.Sink)
			op := func(verb link.Verb, offset uint64, length uint32) link.Operation {
				return link.Operation{Verb: verb, Local: local, LocalOffset: offset, Remote: remote.Key(), RemoteOffset: offset, Length: length, Operand: 1}
			}
			copy(theirs[4096:], Pattern())
			// The requests arrive, and only their answers are lost.
			w.Network.SetFilter(func(from, _ netip.Addr, _ *wire.Packet) bool { return from != w.Server.Addr })
			repeatable := op(link.Write, 16, 8)
			repeatable.Repeatable = true
			add, write := Operate(a, op(link.FetchAdd, 0, 0)), Operate(a, op(link.Write, 8, 8))
			again, read := Operate(a, repeatable), Operate(a, op(link.Read, 4096, 600<<10))
			WantError(t, add(), link.ErrOutcomeUnknown)
			WantError(t, write(), link.ErrOutcomeUnknown)
			Check(t, errors.Join(again(), read()))
			if !bytes.Equal(ours[4096:][:600<<10], Pattern()[:600<<10]) || binary.NativeEndian.Uint64(theirs) != 1 {
				t.Error("the read brought other bytes, or the addition was not made exactly once")
			}
			WantError(t, Operate(a, op(link.FetchAdd, 0, 0))(), link.ErrAtomicsUnavailable)
			ours[100] = 7
			Check(t, Operate(a, op(link.Write, 100, 1))())

			_, revoked := Register(t, b, 4096, link.PeerRead)
			Check(t, revoked.Close())
			WantError(t, Operate(a, link.Operation{Verb: link.Read, Local: local, Remote: revoked.Key(), Length: 1})(), syscall.EACCES)

			// A return is planned, so it leaves no write in doubt.
			w.Network.SetFilter(nil)
			w.Network.SetFaults(simnet.Faults{Delay: 10 * time.Millisecond})
			for began := time.Now(); a.Link.Info().Device != "soft0"; time.Sleep(time.Millisecond) {
				if Check(t, Operate(a, op(link.Write, 100, 1))()); time.Since(began) > time.Minute {
					t.Fatal("the connection does not return")
				}
			}
			Check(t, Operate(a, op(link.FetchAdd, 0, 0))())
			if Exchange(t, a, b); theirs[100] != 7 || binary.NativeEndian.Uint64(theirs) != 2 {
				t.Errorf("the owner has %d and %d", theirs[100], binary.NativeEndian.Uint64(theirs))
			}
		})
	}
}

func TestLateWriteOfAnOldLinkLandsNowhere(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		theirs, remote := Register(t, b, 4096, link.PeerWrite)
		ours, local := Register(t, a, 4096, 0)
		ours[0] = 1
		w.Network.SetFaults(simnet.Faults{Delay: 3 * time.Second})
		write := Operate(a, link.Operation{Verb: link.Write, Local: local, Remote: remote.Key(), Length: 1})
		w.Network.SetFaults(simnet.Faults{})
		failQPs(w.Client)
		WantError(t, write(), link.ErrOutcomeUnknown)
		Pass(5 * time.Second)
		if Exchange(t, a, b); theirs[0] != 0 {
			t.Error("the write landed after its call had returned")
		}
	})
}

// A cutter loses everything after a random number of packets, in one direction or
// both, and then fails the queue pairs of one host.
type cutter struct {
	mu     sync.Mutex
	left   int
	lossy  netip.Addr // loses its packets; the zero value is everybody
	armed  bool
	struck wait.Signal
	after  map[frameKind]int // cuts that directly followed each kind of frame
	target frameKind         // if set, cuts after the next of these
}

func (c *cutter) filter(from, _ netip.Addr, p *wire.Packet) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !c.armed:
		return true
	case c.left < 0:
		return p.Opcode == wire.Datagram || c.lossy.IsValid() && from != c.lossy
	}
	var kind frameKind
	if p.Opcode == wire.SendOnly {
		kind = frameKind(p.Payload[0])
	}
	if c.left--; c.left >= 0 && (kind == 0 || kind != c.target) {
		return true
	}
	c.left = -1
	c.after[kind]++
	c.struck.Notify()
	return c.after[kind]%2 == 0 // the frame itself is lost half of the time
}

func (c *cutter) run(ctx context.Context, w *resuming, seed uint64, cuts *atomic.Int32) {
	random := rand.New(rand.NewPCG(seed, 3))
	hosts := []Host{w.Client, w.Server}
	for ctx.Err() == nil {
		c.mu.Lock()
		c.armed, c.left, c.target, c.lossy = true, random.IntN(2<<random.IntN(8)), frameKind(random.IntN(int(frameKey))), netip.Addr{}
		if random.IntN(2) == 0 {
			c.lossy = hosts[random.IntN(2)].Addr // so that only acknowledgements are lost, too
		}
		c.mu.Unlock()
		if c.struck.Wait(ctx) == nil {
			time.Sleep(time.Duration(random.IntN(300)) * time.Microsecond)
			failQPs(hosts[random.IntN(2)])
			cuts.Add(1)
		}
		c.mu.Lock()
		c.armed = false
		c.mu.Unlock()
	}
}

var cutCount = flag.Int("cuts", 1000, "how often the resume tests cut the link")

// Each round carries both streams and both kinds of control traffic from the
// accept to the close, while the link is cut again and again.
func TestStreamsSurviveCuts(t *testing.T) {
	var cuts atomic.Int32
	after := map[frameKind]int{}
	for seed := uint64(0); int(cuts.Load()) < *cutCount && !t.Failed(); seed++ {
		o := resumeOptions{Options: Profiles[[]string{"best", "best", "depth 4", "different"}[seed%4]]}
		simulateResuming(t, o, func(t *testing.T, w *resuming) {
			a := w.Client.MustDial(t, w.Listener.Addr())
			taken := <-w.Listener.Accepted()
			w.Network.SetFaults(simnet.Faults{Delay: 50 * time.Microsecond})
			c := &cutter{struck: wait.NewSignal(), after: after}
			w.Network.SetFilter(c.filter)
			ctx, stop := context.WithCancel(t.Context())
			var cutting, traffic sync.WaitGroup
			cutting.Go(func() { c.run(ctx, w, seed, &cuts) })
			Pass(0)
			b := NewEnd(t, taken.Link, taken.Addrs)
			data := Pattern()[seed:][:600<<10]
			for i, ends := range [][2]End{{a, b}, {b, a}} {
				var boundaries sync.Map
				traffic.Go(func() {
					commitAtRandom(t, inner(ends[0]), data, 2*seed+uint64(i), &boundaries)
					if err := ends[0].Link.CloseWrite(); err != nil {
						t.Error(err)
					}
				})
				traffic.Go(func() {
					peekAtRandom(t, inner(ends[1]), data, 2*seed+uint64(i), &boundaries)
					if err := ReadError(ends[1]); !errors.Is(err, io.EOF) {
						t.Errorf("the stream ends with %v", err)
					}
				})
				traffic.Go(func() { sendControls(t, ends[0]) })
				traffic.Go(func() { receiveControls(t, ends[1]) })
			}
			traffic.Wait()
			if err := a.Close(); err != nil || !a.Link.Accepted() || t.Failed() {
				t.Errorf("seed %d: Close gives %v, and Accepted %v", seed, err, a.Link.Accepted())
			}
			stop()
			cutting.Wait()
		})
	}
	for kind := frameAck; kind <= frameSwitched; kind++ {
		if after[kind] == 0 && kind != frameDeclined && *cutCount >= 10000 {
			t.Errorf("no cut followed a frame of kind %d: %v", kind, after)
		}
	}
}

func TestChannelSurvivesCuts(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		ctx, stop := context.WithCancel(t.Context())
		var channels [2]*channel.Channel
		var registries [2]region.Registry
		var both, cutting sync.WaitGroup
		for i, e := range []End{a, b} {
			both.Go(func() {
				var err error
				config := channel.Config{MaxMessageSize: 1 << 20, EagerLimit: 4096, MaxFragSize: 64 << 10, Linger: Linger, Bare: e.Conn, Regions: &registries[i]}
				if channels[i], err = channel.New(ctx, e.Conn, config); err != nil {
					t.Error(err)
				}
			})
		}
		both.Wait()
		var cuts atomic.Int32
		c := &cutter{struck: wait.NewSignal(), after: map[frameKind]int{}}
		w.Network.SetFaults(simnet.Faults{Delay: 50 * time.Microsecond})
		w.Network.SetFilter(c.filter)
		cutting.Go(func() { c.run(ctx, w, 1, &cuts) })
		defer cutting.Wait()
		defer stop()
		random := rand.New(rand.NewPCG(1, 4))
		for i := 0; int(cuts.Load()) < *cutCount; i++ {
			message := Pattern()[i%1000:][:random.IntN(1<<random.IntN(18))]
			sent := Start(func() error { return channels[i%2].Send(ctx, message) })
			got, err := channels[1-i%2].Recv(ctx, nil)
			if Check(t, errors.Join(err, sent())); !bytes.Equal(got, message) {
				t.Fatalf("message %d has %d bytes that are not the %d sent", i, len(got), len(message))
			}
		}
	})
}

const controlCount = 300 // more than the totals in a Resume frame count to

func sendControls(t *testing.T, e End) {
	for i := range controlCount {
		if err := e.Fabric().SendControl(t.Context(), []byte(strconv.Itoa(i))); err != nil {
			t.Error(err)
			return
		}
	}
}

func receiveControls(t *testing.T, e End) {
	var message [link.MaxControl]byte
	for i := range controlCount {
		if n, err := e.Fabric().ReceiveControl(t.Context(), &message); err != nil || string(message[:n]) != strconv.Itoa(i) {
			t.Errorf("control message %d is %q, %v", i, message[:n], err)
			return
		}
	}
}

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
		failQPs(w.Client)
		Exchange(t, a, b)
		w.Network.SetFilter(nil)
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
			failQPs(w.Client)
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
				failQPs(w.Client)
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
