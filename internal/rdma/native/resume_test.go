package native

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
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
		failQueuePairs(w.Client)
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
		failQueuePairs(w.Server)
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

// slowToDestroy is a driver whose queue pairs take 3 s to destroy, as Soft-RoCE's
// do while the kernel holds their packets for a neighbour that does not answer.
type (
	slowToDestroy struct{ verbs.Driver }
	slowDevice    struct{ verbs.Device }
	slowPD        struct{ verbs.PD }
	slowQP        struct{ verbs.QP }
)

func (d slowToDestroy) Open(name string) (verbs.Device, error) {
	device, err := d.Driver.Open(name)
	return slowDevice{device}, err
}

func (d slowDevice) AllocPD() (verbs.PD, error) {
	pd, err := d.Device.AllocPD()
	return slowPD{pd}, err
}

func (p slowPD) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.PD.CreateQP(config)
	return slowQP{qp}, err
}

func (q slowQP) Close() error {
	time.Sleep(3 * time.Second)
	return q.QP.Close()
}

func TestMoveDoesNotWaitForTheOldQueuePairsDestruction(t *testing.T) {
	slow := Options{Tune: func(c *rdma.Config) { c.Driver = slowToDestroy{c.Driver} }}
	simulateResuming(t, resumeOptions{Options: slow, rails: true}, func(t *testing.T, w *resuming) {
		var ends [10][2]End
		for i := range ends {
			ends[i][0], ends[i][1] = w.pair()
		}
		w.Client.Driver.SetPort(false)
		began := time.Now()
		for _, pair := range ends {
			Exchange(t, pair[0], pair[1])
		}
		if took := time.Since(began); took > 100*time.Millisecond {
			t.Errorf("they moved after %v", took)
		}
		if Pass(time.Minute); len(w.Client.Driver.QPs()) != 0 {
			t.Error("an old queue pair is left")
		}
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

func TestContextEndsAnOperationOnAPausedLink(t *testing.T) {
	for _, verb := range []link.Verb{link.Read, link.Write} {
		simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
			p := w.channels(t, 4<<20)
			copy(p[1].bytes, Pattern())
			w.Network.Blackhole(w.Server.Addr, true)
			time.AfterFunc(2*time.Second, func() { failQueuePairs(w.Client) })
			for _, want := range []time.Duration{2 * time.Second, time.Second} { // in flight, and then never posted
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				began := time.Now()
				WantError(t, p[0].move(ctx, verb, 4<<20), context.DeadlineExceeded)
				if took := time.Since(began); took < want || took > want+100*time.Millisecond {
					t.Errorf("the call took %v, want %v", took, want)
				}
			}
			w.Network.Blackhole(w.Server.Addr, false)
			Check(t, p[0].add(t.Context(), 4<<20-8))
			if p[0].bytes[1000] != 0 || p[1].bytes[1000] != Pattern()[1000] {
				t.Error("the operation went on after its call had returned")
			}
		})
	}
}

func TestReturnWaitsForASlowWrite(t *testing.T) {
	simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
		a, b := w.pair()
		_, remote := Register(t, b, 8<<20, link.PeerWrite)
		_, local := Register(t, a, 8<<20, 0)
		w.Client.Driver.SetPort(false)
		Exchange(t, a, b)
		w.Client.Driver.SetPort(true)
		Pass(firstHoldDown)
		w.Network.SetFaults(simnet.Faults{Rate: 800 << 10}) // so that the write lasts for 10 s
		Check(t, Operate(a, link.Operation{Verb: link.Write, Local: local, Remote: remote.Key(), Length: 8 << 20})())
		Pass(time.Minute)
		wantDevice(t, "soft0", a, b)
	})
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
		failQueuePairs(w.Client)
		WantError(t, write(), link.ErrOutcomeUnknown)
		Pass(5 * time.Second)
		if Exchange(t, a, b); theirs[0] != 0 {
			t.Error("the write landed after its call had returned")
		}
	})
}
