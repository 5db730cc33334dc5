package immediate_test

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/immediate"
	"github.com/verbline/verbline/internal/rdma/rsocket"
	"github.com/verbline/verbline/internal/rdma/valkey"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/conntest"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/quota"
)

// eachProtocol runs test between two Go ends, in both protocols.
func eachProtocol(t *testing.T, test func(t *testing.T, closes bool)) {
	for name, p := range map[string]rdma.Protocol{"valkey": valkey.Protocol{}, "rsocket": rsocket.Protocol{}} {
		Protocols = []rdma.Protocol{p}
		t.Run(name, func(t *testing.T) { test(t, name == "rsocket") })
	}
}

func simulateEach(t *testing.T, o Options, test func(t *testing.T, w *World, closes bool)) {
	eachProtocol(t, func(t *testing.T, closes bool) {
		Simulate(t, o, func(t *testing.T, w *World) { test(t, w, closes) })
	})
}

func TestConformance(t *testing.T) {
	eachProtocol(t, func(t *testing.T, closes bool) {
		w, run := NewWorld(t, Options{Tune: Unhurried}), conntest.RunWithoutHalfClose
		if closes {
			run = conntest.Run
		}
		run(t, func(t *testing.T) (dialed, accepted net.Conn) {
			return w.Client.MustDial(t, w.Listener.Addr()), Accept(t, w.Listener)
		})
	})
}

func TestEveryKindOfDevice(t *testing.T) {
	eachProtocol(t, func(t *testing.T, _ bool) {
		EachProfile(t, func(t *testing.T, w *World) {
			if w.Options.Client.IWARP {
				_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0)
				WantReason(t, err, report.Unsupported, "WRITE WITH IMMEDIATE", "iWARP")
				return
			}
			a, b := w.Pair()
			for _, size := range []int{1, immediate.BufferSize - 1, immediate.BufferSize, 5*immediate.BufferSize + 3} {
				Transfer(t, a, b, size)
				Transfer(t, b, a, size)
			}
			Write(t, a, []byte("last"))
			Check(t, a.Close())
			Check(t, Read(b, []byte("last")))
			WantError(t, ReadError(b), io.EOF)
		})
	})
}

func TestLossyNetwork(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		w.Network.SetFaults(simnet.Faults{Loss: 0.02, Delay: time.Millisecond})
		back := StartWrite(b, Pattern()[:1<<20])
		Transfer(t, a, b, 1<<20)
		Check(t, errors.Join(Read(a, Pattern()[:1<<20]), back()))
	})
}

// The counts of messages have 16 bits.
func TestManySmallMessagesNeverFindThePeerWithoutAReceive(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		const burst = 50 // fewer than the send queue holds, so none are joined
		for sent := 0; sent < 1<<16+1000; sent += burst {
			for i := range burst {
				Write(t, a, Pattern()[sent+i:][:1])
			}
			Check(t, Read(b, Pattern()[sent:][:burst]))
			Pass(time.Microsecond)
		}
		if stats := w.Client.DeviceStats(); stats.WorkRequests < 1<<16 || stats.Counters["rcvd_rnr_err"] > 0 {
			t.Errorf("%d requests, of which %d met no receive", stats.WorkRequests, stats.Counters["rcvd_rnr_err"])
		}
	})
}

func TestSmallWritesAreJoinedBehindAFullQueue(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		Exchange(t, a, b)
		w.Network.SetFaults(simnet.Faults{Delay: time.Millisecond})
		before := w.Client.DeviceStats().WorkRequests
		for i := range 10_000 {
			Write(t, a, Pattern()[i:][:1])
		}
		Check(t, a.Close())
		if n := w.Client.DeviceStats().WorkRequests - before; n > 100 {
			t.Errorf("%d work requests for 10,000 writes", n)
		}
		Check(t, Read(b, Pattern()[:10_000]))
	})
}

func TestCloseDoesNotWaitForTheReader(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		Check(t, a.SetWriteDeadline(time.Now().Add(time.Minute)))
		n, _ := a.Write(Pattern())
		Check(t, a.Close())
		if n != 2*immediate.BufferSize {
			t.Errorf("%d bytes were taken with nobody reading", n)
		}
		if Pass(time.Minute); b.Link.Info().Stats().RecvQueue != n {
			t.Errorf("the reader's queues are %+v", b.Link.Info().Stats())
		}
		Check(t, Read(b, Pattern()[:n]))
		WantError(t, ReadError(b), io.EOF)
		_, err := b.Link.Reserve(1)
		WantError(t, err, syscall.EPIPE)
		if failed := append(w.Client.Events(report.EventConnFailed), w.Server.Events(report.EventConnFailed)...); len(failed) > 0 {
			t.Errorf("an orderly end is reported as %v", failed)
		}
	})
}

func TestPeerThatEndsWithoutClosing(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, closes bool) {
		a, b := w.Pair()
		Write(t, a, []byte("delivered"))
		Pass(0)
		a.Link.Reset()
		Check(t, Read(b, []byte("delivered")))
		if closes {
			WantError(t, ReadError(b), syscall.ECONNRESET)
		} else {
			WantError(t, ReadError(b), io.EOF)
		}
	})
}

func TestIdlePeerLivesAndSilentOneTimesOut(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		Pass(10 * PeerTimeout)
		Exchange(t, a, b)
		w.Network.Blackhole(w.Server.Addr, true)
		WantError(t, ReadError(a), syscall.ETIMEDOUT)
	})
}

func TestUndeliveredBytesAreReported(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		a, b := w.Pair()
		Exchange(t, a, b)
		w.Network.Blackhole(w.Server.Addr, true)
		Write(t, a, []byte("lost"))
		a.Link.Close()
		a.Link.Delivery()
		Pass(time.Second)
		if d := a.Link.Delivery(); d.Done || d.Pending < 4 || d.Silence != time.Second {
			t.Errorf("after a second of silence: %+v", d)
		}
		Pass(PeerTimeout)
		WantError(t, a.Link.Delivery().Err, syscall.ETIMEDOUT)
	})
}

func TestQuotaPaysForTheBuffers(t *testing.T) {
	simulateEach(t, Options{}, func(t *testing.T, w *World, _ bool) {
		w.Pair()
		before := Use(w.Client.Quota, quota.PinnedBytes)
		w.Pair()
		if each := Use(w.Client.Quota, quota.PinnedBytes) - before; each < 3*immediate.BufferSize || each > 4*immediate.BufferSize {
			t.Errorf("a connection is charged %d bytes", each)
		}
	})
}

func TestDataPathAllocatesNothing(t *testing.T) {
	eachProtocol(t, func(t *testing.T, _ bool) {
		a, b := NewWorld(t, Options{Tune: Unhurried}).Pair()
		buffer := make([]byte, immediate.BufferSize)
		move := func(from, to net.Conn, n int) {
			if _, err := from.Write(buffer[:n]); err != nil {
				t.Fatal(err)
			}
			if _, err := io.ReadFull(to, buffer[:n]); err != nil {
				t.Fatal(err)
			}
		}
		var near, far net.Conn = a, b
		if n := testing.AllocsPerRun(300, func() { move(near, far, 64); move(far, near, len(buffer)) }); n != 0 {
			t.Errorf("%v allocations for a round trip", n)
		}
	})
}
