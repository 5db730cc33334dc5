package channel_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// lease gives B a range of one of A's regions.
func (p *pair) lease(t testing.TB, region *verbline.Region, offset, length int64, rights verbline.Rights) (verbline.Lease, *verbline.Remote) {
	t.Helper()
	lease, err := p.a.Grant(region, offset, length, rights)
	check(t, err)
	remote, err := p.b.Attach(bounded(t), lease.AppendHandle(nil))
	check(t, err)
	return lease, remote
}

func testLeases(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	region, got := newRegion(t, pair.nodeA, 200_000, verbline.ReadWrite), make([]byte, 100_000)
	copy(region.Bytes(), pattern(1, 200_000))
	first, reader := pair.lease(t, region, 1000, 100_000, verbline.ReadOnly)
	second, writer := pair.lease(t, region, 150_000, 64, verbline.ReadWrite)
	if reader.Size() != 100_000 || reader.Rights() != verbline.ReadOnly {
		t.Errorf("the lease has %d bytes and rights %d", reader.Size(), reader.Rights())
	}
	check(t, reader.Read(ctx, got, 0))
	wantBytes(t, "the leased range", got, pattern(1, 200_000)[1000:101_000])
	check(t, repeating(func() error { return writer.Write(ctx, make([]byte, 64), 0) }))
	err := repeating(func() error { _, err := writer.FetchAdd(ctx, 8, 1); return err })
	atomics := !p.noAtomics || !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, verbline.ErrAtomicsUnavailable)
	if !atomics {
		err = writer.Write(ctx, []byte{1}, 8)
	}
	check(t, err)
	check(t, second.End(ctx))
	if changed := region.Bytes()[150_000:150_064]; bytes.Count(changed, []byte{0}) != 63 {
		t.Errorf("the range holds %x", changed)
	}

	// The next lease has the slot of the one that ended, which stays ended.
	third, next := pair.lease(t, region, 0, 8, verbline.ReadWrite)
	check(t, second.End(ctx))
	check(t, repeating(func() error { return next.Write(ctx, got[:8], 0) }))
	wantError(t, "a late write", writer.Write(ctx, got[:1], 0), verbline.ErrRevoked)
	if _, err = writer.FetchAdd(ctx, 0, 1); atomics {
		wantError(t, "a late atomic", err, verbline.ErrRevoked)
	}
	check(t, reader.Read(ctx, got[:1], 0))

	// Once its leases have ended, the region can go without harm to their holder.
	unused, err := pair.a.Grant(region, 0, 8, verbline.ReadOnly)
	check(t, errors.Join(err, first.End(ctx), third.End(ctx), unused.End(ctx), verbline.Lease{}.End(ctx)))
	late, err := pair.b.Attach(ctx, unused.AppendHandle(nil))
	if err == nil {
		err = late.Read(ctx, got[:1], 0)
	}
	wantError(t, "a lease that ended before its first use", err, verbline.ErrRevoked)
	check(t, region.Close())
	wantError(t, "a late read", reader.Read(ctx, got, 0), verbline.ErrRevoked)
	pair.exchange(t)

	// Closing either end completes the end of a lease.
	for _, closer := range []func(){func() { _ = pair.a.Close() }, func() { _ = pair.b.Close() }} {
		region = newRegion(t, pair.nodeA, 8, verbline.ReadOnly)
		lease, remote := pair.lease(t, region, 0, 8, verbline.ReadOnly)
		pair.stopMoving()
		closer()
		check(t, lease.End(ctx))
		if remote.Read(ctx, got[:8], 0) == nil {
			t.Error("a lease outlives its Channel")
		}
		pair.connect(t)
	}
}

func testLeaseChecks(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	region, b := newRegion(t, pair.nodeA, 100, verbline.ReadWrite), make([]byte, 11)
	for _, r := range [][2]int64{{-1, 1}, {0, -1}, {0, 101}, {100, 1}, {1 << 62, 1 << 62}} {
		_, err := pair.a.Grant(region, r[0], r[1], verbline.ReadOnly)
		wantError(t, fmt.Sprint("granting ", r), err, verbline.ErrOutOfRange)
	}
	_, err := pair.a.Grant(newRegion(t, pair.nodeA, 1, verbline.ReadOnly), 0, 1, verbline.ReadWrite)
	wantError(t, "more rights than the region has", err, verbline.ErrReadOnly)
	if _, err := pair.b.Grant(region, 0, 1, verbline.ReadOnly); err == nil {
		t.Error("a Channel leases another Node's region")
	}

	lease, remote := pair.lease(t, region, 20, 10, verbline.ReadOnly)
	wantError(t, "before the range", remote.Read(ctx, b[:1], -1), verbline.ErrOutOfRange)
	wantError(t, "past the range", remote.Read(ctx, b, 0), verbline.ErrOutOfRange)
	wantError(t, "a write", remote.Write(ctx, b[:1], 0), verbline.ErrReadOnly)
	check(t, remote.Close())
	wantError(t, "after Close", remote.Read(ctx, b[:1], 0), net.ErrClosed)
	_, odd := pair.lease(t, region, 4, 20, verbline.ReadWrite)
	if _, err := odd.FetchAdd(ctx, 0, 1); err == nil {
		t.Error("an atomic works on a word that is not aligned in the region")
	}

	handle := lease.AppendHandle(nil)
	for cut := range handle {
		if _, err := pair.b.Attach(ctx, handle[:cut]); err == nil {
			t.Errorf("%d bytes of a handle attach", cut)
		}
	}
	pair.connect(t)
	pair.lease(t, region, 50, 10, verbline.ReadOnly)
	_, err = pair.b.Attach(ctx, handle)
	wantError(t, "the handle on another Channel", err, verbline.ErrRevoked)
}

// Readers and writers use a range as fast as they can. Once End has returned, the
// owner's new bytes are neither overwritten nor seen.
func testEndFencesAccess(t *testing.T, p path) {
	size, rounds := 100_000, 5
	if p.direct && !p.slow {
		size, rounds = 1<<20, 10
	}
	ctx, pair := bounded(t), p.pair(t)
	region, reused := newRegion(t, pair.nodeA, size, verbline.ReadWrite), bytes.Repeat([]byte{2}, size)
	for round := range rounds {
		clear(region.Bytes())
		lease, remote := pair.lease(t, region, 0, int64(size), verbline.ReadWrite)
		var users, begun sync.WaitGroup
		for _, access := range []func([]byte) error{
			func(b []byte) error { return remote.Read(ctx, b, 0) },
			func(b []byte) error { return remote.StartWrite(b, 0).Wait(ctx) },
			func(b []byte) error { // some are left in flight
				if err := remote.Write(cancelAfter(t, round), b, 0); !errors.Is(err, context.Canceled) {
					return err
				}
				return remote.Write(ctx, b[:1], 0)
			},
		} {
			begun.Add(1)
			users.Go(func() {
				b := bytes.Repeat([]byte{1}, size)
				once := func() error { return access(b) }
				err := repeating(once)
				for begun.Done(); err == nil; err = repeating(once) {
					if bytes.IndexByte(b, 2) >= 0 {
						t.Error("a read returned bytes from after the end")
					}
				}
				wantError(t, "the last access", err, verbline.ErrRevoked)
			})
		}
		begun.Wait()
		check(t, lease.End(ctx))
		copy(region.Bytes(), reused)
		users.Wait()
		pair.exchange(t)
		wantBytes(t, "the reused range", region.Bytes(), reused)
	}
}

func testWriteNotify(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	region := newRegion(t, pair.nodeA, 400_000, verbline.ReadWrite)
	remote := pair.attach(t, region, verbline.ReadWrite)
	for i := range 60 {
		want, note := pattern(i, []int{8, 0, 5000, 8, 8, 390_000}[i%6]/(1+i/6*i/6)), pattern(i, []int{4, 0, 70_000, 4, 4}[i%5]/(1+i/5))
		write := func() error { return remote.WriteNotify(ctx, want, int64(i), note) }
		wait := background(t, func() error { return repeating(write) })
		got, err := pair.a.Recv(ctx, nil)
		check(t, err)
		wantBytes(t, "the write, when its message arrives", region.Bytes()[i:][:len(want)], want)
		wantBytes(t, "the message", got, note)
		wait()
	}
	wantError(t, "a write out of range", remote.WriteNotify(ctx, []byte{1}, 400_000, []byte("never")), verbline.ErrOutOfRange)
	pair.exchange(t)
}

func testStarted(t *testing.T, p path) {
	const count, size = 300, 1000 // more than a Channel has in flight
	ctx, pair, want := bounded(t), p.pair(t), pattern(1, count*size)
	region := newRegion(t, pair.nodeA, len(want), verbline.ReadWrite)
	remote := pair.attach(t, region, verbline.ReadWrite)
	startAll := func(start func([]byte, int64) *verbline.Operation, b []byte) (ops []*verbline.Operation) {
		for i := range count {
			ops = append(ops, start(b[i*size:][:size], int64(i*size)))
		}
		return ops
	}
	writes := startAll(remote.StartWrite, want)
	check(t, remote.Read(ctx, make([]byte, 1), 0)) // those that nobody waits for hold nothing up
	for i, op := range writes {
		err := op.Wait(ctx)
		if errors.Is(err, verbline.ErrOutcomeUnknown) {
			err = repeating(func() error { return remote.Write(ctx, want[i*size:][:size], int64(i*size)) })
		}
		check(t, err)
	}
	local, whole := newRegion(t, pair.nodeB, len(want), verbline.ReadOnly), make([]byte, len(want))
	for _, op := range append(startAll(remote.StartRead, local.Bytes()), remote.StartRead(whole, 0), remote.StartRead(nil, 0)) {
		<-op.Done()
		check(t, op.Wait(ctx))
	}
	wantBytes(t, "the small reads", local.Bytes(), want)
	wantBytes(t, "the large read", whole, want)
	wantError(t, "out of range", remote.StartRead(whole, 1).Wait(ctx), verbline.ErrOutOfRange)

	pair.stopMoving()
	reads := startAll(remote.StartRead, whole)
	check(t, pair.b.Close())
	for _, op := range reads {
		<-op.Done()
	}
	wantError(t, "after Close", remote.StartRead(whole, 0).Wait(ctx), net.ErrClosed)
}

// testCalls is a short form of package call's own tests, for every path.
func testCalls(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	server, entered := call.Server{MaxCalls: 4}, make(chan context.Context)
	served := background(t, func() error {
		return server.Serve(pair.a, func(ctx context.Context, request, buf []byte) ([]byte, error) {
			if len(request) == 0 {
				entered <- ctx
				<-ctx.Done()
			}
			return append(buf, request...), ctx.Err()
		})
	})
	client, err := call.NewClient(ctx, pair.b)
	check(t, err)
	slow, cancel := context.WithCancel(ctx)
	var callers sync.WaitGroup
	callers.Go(func() {
		_, err := client.Call(slow, nil, nil)
		wantError(t, "the cancelled call", err, context.Canceled)
	})
	handlerCtx := <-entered
	var quick sync.WaitGroup
	for caller := range 8 {
		quick.Go(func() {
			for i := range 20 {
				want := pattern(caller*100+i, 1+i*i*i*caller)
				if got, err := client.Call(ctx, want, nil); err != nil || !bytes.Equal(got, want) {
					t.Errorf("a call of %d bytes gives %d bytes and %v", len(want), len(got), err)
				}
			}
		})
	}
	quick.Wait()
	cancel()
	<-handlerCtx.Done()
	callers.Wait()
	pair.stopMoving()
	check(t, client.Close())
	served()
}
