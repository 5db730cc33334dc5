package onesided_test

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/rdma/onesided"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/quota"
)

func TestRemoteAccess(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		RemoteAccess(t, a, b, 3<<20)
		RemoteAccess(t, b, a, 64<<10)
		want := min(deviceOf(a).Limits.InitiatorDepth, deviceOf(b).Limits.ResponderResources)
		if _, _, got := a.Link.(interface{ Depths() (_, _, _ int) }).Depths(); got != want {
			t.Errorf("READ depth %d, want %d", got, want)
		}
	})
}

func TestBadOperationsAreNotStarted(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		_, source := Register(t, a, 4096, 0)
		_, foreign := Register(t, b, 4096, link.Sink)
		_, closed := Register(t, a, 4096, link.Sink)
		Check(t, closed.Close())
		for _, test := range []struct {
			op   link.Operation
			word string
		}{
			{link.Operation{Local: source}, "unknown"},
			{link.Operation{Verb: link.Write}, "not registered"},
			{link.Operation{Verb: link.Write, Local: foreign}, "not registered"},
			{link.Operation{Verb: link.Write, Local: closed}, "not registered"},
			{link.Operation{Verb: link.Write, Local: source, LocalOffset: 1, Length: 4096}, "outside"},
			{link.Operation{Verb: link.Write, Local: source, LocalOffset: 1<<64 - 1, Length: 2}, "outside"},
			{link.Operation{Verb: link.Read, Local: source, Length: 1}, "destination"},
		} {
			WantError(t, Operate(a, test.op)(), nil, test.word)
		}
		Exchange(t, a, b)
	})
}

func TestCloseEndsOperationsAndTheirAccess(t *testing.T) {
	Simulate(t, Options{Tune: func(c *rdma.Config) { c.AckTimeout = time.Minute }}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		theirs, remote := Register(t, b, 4096, link.PeerRead)
		ours, local := Register(t, a, 4096, link.Sink)
		theirs[0] = 1
		w.Network.SetFaults(simnet.Faults{Delay: 2 * Linger})
		w.Client.Driver.WithholdFlushes(true)
		op := link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 4096}
		var waits []func() error
		for range 100 {
			waits = append(waits, Operate(a, op))
		}
		Check(t, a.Close())
		for _, wait := range append(waits, Operate(a, op)) {
			WantError(t, wait(), net.ErrClosed)
		}
		if Pass(10 * Linger); ours[0] != 0 {
			t.Error("a READ wrote to memory that had been given back")
		}
	})
}

func TestLongReadsDoNotStarveKeepalives(t *testing.T) {
	o := Profiles["different"]
	Simulate(t, o, func(t *testing.T, w *World) {
		a, b := w.Pair()
		_, remote := Register(t, b, 4096, link.PeerRead)
		_, local := Register(t, a, 4096, link.Sink)
		w.Network.SetFaults(simnet.Faults{Delay: 200 * time.Millisecond})
		var last func() error
		for range 200 { // one at a time, for far longer than the peer timeout
			last = Operate(a, link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 1})
		}
		Check(t, last())
		Exchange(t, a, b)
	})
}

func TestRegistrationIsChargedToTheNode(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, _ := w.Pair()
		before := Use(w.Client.Quota, quota.PinnedBytes)
		mem, _ := Register(t, a, 1<<20, link.Sink)
		if got := Use(w.Client.Quota, quota.PinnedBytes) - before; got != 1<<20 {
			t.Errorf("%d bytes are charged", got)
		}
		Check(t, w.Client.Quota.SetLimits("soft0 pinned_bytes=2M"))
		_, err := a.Fabric().Domain().Register(mem, link.Sink)
		if _, ok := errors.AsType[*quota.LimitError](err); !ok {
			t.Errorf("got %v, want a limit", err)
		}
	})
}

func TestOperationsDoNotAllocate(t *testing.T) {
	w := NewWorld(t, Options{Tune: Unhurried})
	a, b := w.Pair()
	_, remote := Register(t, b, 4096, link.PeerRead)
	_, local := Register(t, a, 4096, link.Sink)
	fabric := a.Fabric()
	done := make(chan error, 1)
	op := link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 4096, Done: func(err error) { done <- err }}
	if n := testing.AllocsPerRun(500, func() {
		Check(t, fabric.Start(&op))
		Check(t, <-done)
	}); n != 0 {
		t.Errorf("%v allocations for a READ", n)
	}
}
func TestIWARPWriteEndsOnAnAnswer(t *testing.T) {
	Simulate(t, Profiles["iWARP"], func(t *testing.T, w *World) {
		a, b := w.Pair()
		_, remote := Register(t, b, 4096, link.PeerWrite)
		_, local := Register(t, a, 4096, 0)
		// Only the answer to a READ has a payload.
		w.Network.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool { return !p.Opcode.IsResponse() || len(p.Payload) == 0 })
		done := make(chan error, 1)
		Check(t, a.Fabric().Start(&link.Operation{
			Verb: link.Write, Local: local, Remote: remote.Key(), Length: 4096, Done: func(err error) { done <- err },
		}))
		if Pass(0); len(done) > 0 {
			t.Error("the WRITE ended on its own completion")
		}
		w.Network.SetFilter(nil)
		Check(t, <-done)
	})
}

func init() { Protocols = []rdma.Protocol{native.Protocol{}} }

func deviceOf(e End) *rdma.Device { return e.Fabric().Domain().(onesided.Domain).Device }

// The queue is driven by hand here, and nothing is posted.
func TestQueueKeepsToItsLimits(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, _ := w.Pair()
		_, local := Register(t, a, 1<<20, link.Sink)
		q := onesided.Queue{Home: onesided.Domain{Device: deviceOf(a)}, Device: deviceOf(a), MaxPieces: 8, MaxFetches: 2}
		var outcomes []error
		for range 2 {
			Check(t, q.Start(&link.Operation{
				Verb: link.Read, Local: local, Length: 600 << 10, Done: func(err error) { outcomes = append(outcomes, err) },
			}))
		}
		next := func(offset uint64, length uint32) onesided.Piece {
			t.Helper()
			piece, work, ok := q.Next(false)
			if !ok || work.RemoteAddr != offset || work.Local.Length != length {
				t.Fatalf("got %+v, %v, want %d bytes at %d", work, ok, length, offset)
			}
			return piece
		}
		first, second := next(0, 256<<10), next(256<<10, 256<<10)
		_, _, third := q.Next(false)
		if _, probe := q.Probe(); third || probe {
			t.Error("a third READ is allowed")
		}
		q.Completed(first)
		if _, _, ok := q.Next(true); ok {
			t.Error("a READ takes the turn of a keepalive")
		}
		last := next(512<<10, 88<<10)
		if q.Completed(second); len(outcomes) != 0 {
			t.Error("the operation ended before its last piece")
		}
		q.Completed(last)
		if q.Fail(net.ErrClosed); !slices.Equal(outcomes, []error{nil, net.ErrClosed}) {
			t.Errorf("the outcomes are %v", outcomes)
		}
	})
}
