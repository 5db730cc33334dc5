package rdma

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/quota"
)

func register(t testing.TB, e end, size int, rights link.Rights) ([]byte, link.Registration) {
	t.Helper()
	segment, err := pool.Private(size)
	check(t, err)
	r, err := e.link.Domain().Register(segment.Bytes(), rights)
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(r.Close(), segment.Close())) })
	return segment.Bytes(), r
}

// operate starts op, and returns a function that waits for its outcome.
func operate(e end, op link.Operation) (wait func() error) {
	done := make(chan error, 1)
	op.Done = func(err error) { done <- err }
	if err := e.link.Start(&op); err != nil {
		done <- err
	}
	return func() error { return <-done }
}

// remoteAccess checks 64 READs at once, a WRITE of many pieces, and atomics.
func remoteAccess(t *testing.T, a, b end, size int) {
	theirs, remote := register(t, b, size, link.PeerRead|link.PeerWrite)
	ours, local := register(t, a, size, link.Sink)
	copy(theirs, pattern())
	var waits []func() error
	for at := uint64(0); at < uint64(size); at += uint64(size / 64) {
		waits = append(waits, operate(a, link.Operation{
			Verb: link.Read, Local: local, LocalOffset: at, Remote: remote.Key(), RemoteOffset: at, Length: uint32(size / 64),
		}))
	}
	exchange(t, a, b)
	for _, wait := range waits {
		check(t, wait())
	}
	if !bytes.Equal(ours, theirs) {
		t.Error("the READs brought other bytes")
	}

	check(t, operate(a, link.Operation{Verb: link.Write, Local: local, LocalOffset: 1, Remote: remote.Key(), Length: uint32(size - 1)})())
	transfer(t, a, b, 1)
	if !bytes.Equal(theirs[:size-1], pattern()[1:size]) {
		t.Error("a later byte of the stream overtook the WRITE")
	}
	check(t, operate(a, link.Operation{Verb: link.Write, Local: local, Remote: remote.Key()})())

	clear(theirs[:8])
	err := operate(a, link.Operation{Verb: link.FetchAdd, Local: local, Remote: remote.Key(), Operand: 5})()
	if !a.link.Domain().Atomics() {
		wantError(t, err, errors.ErrUnsupported)
		return
	}
	check(t, err)
	check(t, operate(a, link.Operation{Verb: link.CompareSwap, Local: local, Remote: remote.Key(), Operand: 5, Swap: 9})())
	if old, now := binary.NativeEndian.Uint64(ours), binary.NativeEndian.Uint64(theirs); old != 5 || now != 9 {
		t.Errorf("the word was %d and is %d, want 5 and 9", old, now)
	}
}

func TestRemoteAccess(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		remoteAccess(t, a, b, 3<<20)
		remoteAccess(t, b, a, 64<<10)
		want := min(a.link.device.limits.InitiatorDepth, b.link.device.limits.ResponderResources)
		if a.link.remote.depth != want {
			t.Errorf("READ depth %d, want %d", a.link.remote.depth, want)
		}
	})
}

func TestBadOperationsAreNotStarted(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, b := w.pair()
		_, source := register(t, a, 4096, 0)
		_, foreign := register(t, b, 4096, link.Sink)
		_, closed := register(t, a, 4096, link.Sink)
		check(t, closed.Close())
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
			wantError(t, operate(a, test.op)(), nil, test.word)
		}
		exchange(t, a, b)
	})
}

func TestForbiddenAccessCostsOneConnection(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		c, d := w.pair()
		theirs, readOnly := register(t, b, 4096, link.PeerRead)
		ours, local := register(t, a, 4096, link.Sink)
		ours[0] = 1
		op := link.Operation{Verb: link.Write, Local: local, Remote: readOnly.Key(), Length: 1}
		wantError(t, operate(a, op)(), syscall.EACCES, "remote access error")
		wantError(t, readError(b), syscall.ECONNRESET)
		if theirs[0] != 0 {
			t.Error("read-only memory was written")
		}
		exchange(t, c, d)

		// The buffers of the stream, which hold other connections' bytes, cannot be read.
		grow(t, c, d, firstWindow)
		for _, a := range []*area{d.link.frames, d.link.rx.area} {
			e, _ := w.pair()
			op = link.Operation{Verb: link.Read, Local: local, Remote: link.Key{Addr: a.addr, RKey: a.rkey}, Length: 1}
			wantError(t, operate(e, op)(), syscall.EACCES)
		}
	})
}

func TestCloseEndsOperationsAndTheirAccess(t *testing.T) {
	simulate(t, options{tune: func(c *Config) { c.AckTimeout = time.Minute }}, func(t *testing.T, w *world) {
		a, b := w.pair()
		theirs, remote := register(t, b, 4096, link.PeerRead)
		ours, local := register(t, a, 4096, link.Sink)
		theirs[0] = 1
		w.network.SetFaults(simnet.Faults{Delay: 2 * linger})
		w.client.driver.WithholdFlushes(true)
		op := link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 4096}
		var waits []func() error
		for range 100 {
			waits = append(waits, operate(a, op))
		}
		check(t, a.Close())
		for _, wait := range append(waits, operate(a, op)) {
			wantError(t, wait(), net.ErrClosed)
		}
		if pass(10 * linger); ours[0] != 0 {
			t.Error("a READ wrote to memory that had been given back")
		}
	})
}

func TestLongReadsDoNotStarveKeepalives(t *testing.T) {
	o := profiles["different"]
	simulate(t, o, func(t *testing.T, w *world) {
		a, b := w.pair()
		_, remote := register(t, b, 4096, link.PeerRead)
		_, local := register(t, a, 4096, link.Sink)
		w.network.SetFaults(simnet.Faults{Delay: 200 * time.Millisecond})
		var last func() error
		for range 200 { // one at a time, for far longer than the peer timeout
			last = operate(a, link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 1})
		}
		check(t, last())
		exchange(t, a, b)
	})
}

func TestRegistrationIsChargedToTheNode(t *testing.T) {
	simulate(t, options{}, func(t *testing.T, w *world) {
		a, _ := w.pair()
		before := use(w.client.quota, quota.PinnedBytes)
		mem, _ := register(t, a, 1<<20, link.Sink)
		if got := use(w.client.quota, quota.PinnedBytes) - before; got != 1<<20 {
			t.Errorf("%d bytes are charged", got)
		}
		check(t, w.client.quota.SetLimits("soft0 pinned_bytes=2M"))
		_, err := a.link.Domain().Register(mem, link.Sink)
		if _, ok := errors.AsType[*quota.LimitError](err); !ok {
			t.Errorf("got %v, want a limit", err)
		}
	})
}

func TestNotes(t *testing.T) {
	eachProfile(t, func(t *testing.T, w *world) {
		a, b := w.pair()
		ctx := t.Context()
		write(t, a, pattern()[:baseWindow]) // the stream is full, and nobody reads it
		const count = 200
		sent := start(func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = a.link.SendControl(ctx, pattern()[i:][:i%(link.MaxControl+1)])
			}
			return err
		})
		pass(0)
		check(t, read(b, pattern()[:baseWindow])) // nor do notes that nobody takes hold up the stream
		write(t, a, pattern()[:baseWindow])
		var note [link.MaxControl]byte
		for i := range count {
			n, err := b.link.ReceiveControl(ctx, &note)
			if check(t, err); !bytes.Equal(note[:n], pattern()[i:][:i%(link.MaxControl+1)]) {
				t.Fatalf("note %d arrived changed", i)
			}
		}
		check(t, sent())
		wantError(t, a.link.SendControl(ctx, pattern()[:link.MaxControl+1]), nil, "exceeds")

		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := b.link.ReceiveControl(brief, &note)
		wantError(t, err, context.DeadlineExceeded)

		receive := func(e end) func() error {
			return start(func() error {
				_, err := e.link.ReceiveControl(ctx, new([link.MaxControl]byte))
				return err
			})
		}
		first, second := receive(a), receive(a)
		check(t, a.link.SendControl(ctx, []byte("last")))
		pass(0)
		check(t, a.Close())
		wantError(t, first(), net.ErrClosed)
		wantError(t, second(), net.ErrClosed)
		check(t, receive(b)())
		wantError(t, receive(b)(), io.EOF)
		wantError(t, b.link.SendControl(ctx, nil), syscall.EPIPE)
	})
}

func TestOperationsDoNotAllocate(t *testing.T) {
	w := newWorld(t, options{tune: unhurried})
	a, b := w.pair()
	_, remote := register(t, b, 4096, link.PeerRead)
	_, local := register(t, a, 4096, link.Sink)
	done := make(chan error, 1)
	op := link.Operation{Verb: link.Read, Local: local, Remote: remote.Key(), Length: 4096, Done: func(err error) { done <- err }}
	if n := testing.AllocsPerRun(500, func() {
		check(t, a.link.Start(&op))
		check(t, <-done)
	}); n != 0 {
		t.Errorf("%v allocations for a READ", n)
	}
}
