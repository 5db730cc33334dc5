package channel_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/verbline/verbline"
)

func testReadWrite(t *testing.T, p path) {
	const size = 512<<10 + 100
	ctx, pair := bounded(t), p.pair(t)
	region, local := newRegion(t, pair.nodeA, size, verbline.ReadWrite), newRegion(t, pair.nodeB, size, verbline.ReadOnly)
	handle, err := region.Handle(verbline.ReadWrite)
	check(t, err)
	check(t, pair.a.Send(ctx, handle))
	handle, err = pair.b.Recv(ctx, nil)
	check(t, err)
	remote, err := pair.b.Attach(ctx, handle)
	check(t, err)
	if remote.Size() != size || remote.Rights() != verbline.ReadWrite {
		t.Errorf("the remote has %d bytes and rights %d", remote.Size(), remote.Rights())
	}
	model, source := make([]byte, size), pattern(4, size+100)
	for which, buffer := range [][]byte{make([]byte, size), local.Bytes()} {
		for i, n := range []int{0, 1, 8, 4095, 4096, 4097, 65535, 65536, 65537, 256<<10 - 1, 256 << 10, 256<<10 + 1, size - 2} {
			what, offset := fmt.Sprint(n, " bytes in buffer ", which), (size-n)/(1+i%3)
			part, data := buffer[1:1+n], source[which*50+i:][:n]
			copy(part, data)
			copy(model[offset:], data)
			check(t, remote.Write(ctx, part, int64(offset)))
			wantBytes(t, "the region after writing "+what, region.Bytes(), model)
			clear(buffer[:n+2])
			check(t, remote.Read(ctx, part, int64(offset)))
			wantBytes(t, "reading "+what, part, data)
			if buffer[0] != 0 || buffer[n+1] != 0 {
				t.Fatalf("reading %s changed its neighbours", what)
			}
		}
	}
}

// testRanges has several callers each ask for more than fits in flight.
func testRanges(t *testing.T, p path) {
	const callers, count, stride = 3, 100, 5000
	ctx, pair := bounded(t), p.pair(t)
	region := newRegion(t, pair.nodeA, callers*count*stride, verbline.ReadWrite)
	local := newRegion(t, pair.nodeB, count*stride, verbline.ReadOnly)
	remote := pair.attach(t, region, verbline.ReadWrite)
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			source, sink := pattern(caller, count*stride), make([]byte, count*stride)
			if caller == 0 {
				sink = local.Bytes()
			}
			var writes, reads []verbline.Range
			for i := range count {
				offset, start, n := int64((caller*count+count-1-i)*stride), i*stride, i*stride/count
				writes = append(writes, verbline.Range{Offset: offset, Bytes: source[start : start+n]})
				reads = append(reads, verbline.Range{Offset: offset, Bytes: sink[start : start+n]})
			}
			wantError(t, "WriteRanges", remote.WriteRanges(ctx, writes), nil)
			wantError(t, "ReadRanges", remote.ReadRanges(ctx, reads), nil)
			for i, w := range writes {
				if !bytes.Equal(reads[i].Bytes, w.Bytes) || !bytes.HasPrefix(region.Bytes()[w.Offset:], w.Bytes) {
					t.Errorf("range %d of caller %d differs", i, caller)
				}
			}
		})
	}
	all.Wait()
}

func testAtomics(t *testing.T, p path) {
	const workers, count = 4, 25
	ctx, pair := bounded(t), p.nodes(t, verbline.Config{})
	region := newRegion(t, pair.nodeA, 24, verbline.ReadWrite)
	if p.noAtomics {
		pair.connect(t)
		_, err := pair.attach(t, region, verbline.ReadWrite).FetchAdd(ctx, 0, 1)
		wantError(t, "FetchAdd on a device without atomics", err, errors.ErrUnsupported)
		return
	}
	var all sync.WaitGroup
	var tickets [workers * count]atomic.Bool
	var remote *verbline.Remote
	for worker := range workers {
		if worker%2 == 0 {
			pair.connect(t)
			remote = pair.attach(t, region, verbline.ReadWrite)
		}
		remote := remote
		all.Go(func() {
			for range count {
				ticket, err := remote.FetchAdd(ctx, 0, 1)
				if err != nil || ticket >= workers*count || tickets[ticket].Swap(true) {
					t.Errorf("FetchAdd gives ticket %d, %v", ticket, err)
					return
				}
				for guess, old := uint64(1), uint64(0); guess != old && err == nil; {
					guess = old
					old, err = remote.CompareSwap(ctx, 8, guess, guess+1)
				}
				wantError(t, "CompareSwap", err, nil)
			}
		})
	}
	all.Wait()
	word := func(i int) uint64 { return binary.NativeEndian.Uint64(region.Bytes()[8*i:]) }
	if word(0) != workers*count || word(1) != workers*count {
		t.Errorf("the counters are %d and %d, want %d", word(0), word(1), workers*count)
	}
	const wide = 0x0102030405060708
	binary.NativeEndian.PutUint64(region.Bytes()[16:], wide)
	if old, err := remote.FetchAdd(ctx, 16, math.MaxUint64); err != nil || old != wide || word(2) != wide-1 {
		t.Errorf("adding -1 gives %#x, %v, and leaves %#x", old, err, word(2))
	}
}

// testChecks shows that a refused call costs nothing.
func testChecks(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	region := newRegion(t, pair.nodeA, 100, verbline.ReadWrite)
	reader, writer := pair.attach(t, region, verbline.ReadOnly), pair.attach(t, region, verbline.ReadWrite)
	ones := []byte{1, 1}
	for _, offset := range []int64{-1, 99, 100, math.MaxInt64, math.MinInt64} {
		wantError(t, "Read", writer.Read(ctx, make([]byte, 2), offset), verbline.ErrOutOfRange)
		wantError(t, "WriteRanges", writer.WriteRanges(ctx, []verbline.Range{{Bytes: ones}, {Offset: offset, Bytes: ones}}), verbline.ErrOutOfRange)
	}
	_, err := writer.FetchAdd(ctx, 96, 1)
	wantError(t, "a word that crosses the end", err, verbline.ErrOutOfRange)
	if _, err := writer.FetchAdd(ctx, 4, 1); err == nil {
		t.Error("an unaligned atomic was accepted")
	}
	wantError(t, "Write", reader.Write(ctx, ones, 0), verbline.ErrReadOnly)
	_, err = reader.CompareSwap(ctx, 0, 0, 1)
	wantError(t, "CompareSwap", err, verbline.ErrReadOnly)

	handle, err := region.Handle(verbline.ReadOnly)
	check(t, err)
	_, err = pair.a.Attach(ctx, handle)
	wantError(t, "a handle of this end's own Node", err, verbline.ErrRevoked)
	handle[len(handle)-1]++
	_, err = pair.b.Attach(ctx, handle)
	wantError(t, "a changed handle", err, verbline.ErrRevoked)
	if _, err := pair.b.Attach(ctx, handle[:9]); err == nil {
		t.Error("half a handle was accepted")
	}

	check(t, writer.Close())
	wantError(t, "Write after Close", writer.Write(ctx, ones, 0), net.ErrClosed)
	got := make([]byte, 100)
	check(t, reader.Read(ctx, got, 0))
	wantBytes(t, "the region", got, make([]byte, 100))
	check(t, pair.b.Close())
	wantError(t, "Read after the Channel's Close", reader.Read(ctx, got, 0), net.ErrClosed)
}

func testRevoke(t *testing.T, p path) {
	ctx, pair := bounded(t), p.nodes(t, verbline.Config{})
	region, other := newRegion(t, pair.nodeA, 64, verbline.ReadWrite), newRegion(t, pair.nodeA, 64, verbline.ReadOnly)
	handle, err := region.Handle(verbline.ReadOnly)
	check(t, err)
	pair.connect(t)
	hasty := pair.attach(t, region, verbline.ReadWrite)
	pair.connect(t)
	patient := pair.attach(t, region, verbline.ReadOnly)
	check(t, region.Revoke())

	// On rdma this can outrun the owner's notice, and then costs the connection.
	if err := hasty.Write(ctx, []byte{1}, 0); err == nil || p.via != verbline.PathRDMA && !errors.Is(err, verbline.ErrRevoked) {
		t.Errorf("a Write straight after Revoke gives %v", err)
	}
	wantBytes(t, "the revoked region", region.Bytes(), make([]byte, 64))

	// Two round trips bring the notice in.
	_, err = pair.b.Attach(ctx, handle)
	wantError(t, "Attach", err, verbline.ErrRevoked)
	unaffected := pair.attach(t, other, verbline.ReadOnly)
	wantError(t, "Read", patient.Read(ctx, make([]byte, 1), 0), verbline.ErrRevoked)
	_, err = region.Handle(verbline.ReadOnly)
	wantError(t, "Handle", err, verbline.ErrRevoked)
	check(t, unaffected.Read(ctx, make([]byte, 1), 0))
	pair.exchange(t)
}

func testCancelledAccess(t *testing.T, p path) {
	const size = 600_000
	ctx, pair := bounded(t), p.pair(t)
	region, local := newRegion(t, pair.nodeA, size, verbline.ReadOnly), newRegion(t, pair.nodeB, size, verbline.ReadOnly)
	copy(region.Bytes(), pattern(5, size))
	handle, err := region.Handle(verbline.ReadOnly)
	check(t, err)
	remote := pair.attach(t, region, verbline.ReadOnly)
	for _, buffer := range [][]byte{make([]byte, size), local.Bytes()} {
		for steps := range 5 {
			if err := remote.Read(cancelAfter(t, steps), buffer, 0); err != nil || steps == 0 {
				wantError(t, "Read", err, context.Canceled)
			}
			clear(buffer)
			check(t, remote.Read(ctx, make([]byte, 1), 0)) // queues behind what was abandoned
			wantBytes(t, "the buffer of a cancelled Read", buffer, make([]byte, size))
		}
		check(t, remote.Read(ctx, buffer, 0))
		wantBytes(t, "a later Read", buffer, region.Bytes())
	}
	// More attachments are abandoned than fit in flight.
	for range 70 {
		racing, cancel := context.WithCancel(ctx)
		go cancel()
		if _, err := pair.b.Attach(racing, handle); err != nil {
			wantError(t, "Attach", err, context.Canceled)
		}
	}
	check(t, pair.attach(t, region, verbline.ReadOnly).Read(ctx, make([]byte, 1), 0))
}
