package verbstest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// sizes fall on each side of every MTU, and of the padding to four bytes.
var sizes = []int{0, 1, 3, 4, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097, 200_001}

func testSend(t *testing.T, a, b *end) {
	connect(a, b)
	for i, size := range sizes {
		from, to := a, b
		if i%2 == 1 {
			from, to = b, a
		}
		want := fill(from.mem[1:1+size], i)
		clear(to.mem[:size+8])
		to.receive(1, to.buffer(3, size+4))
		from.send(2, from.buffer(1, size))
		from.complete(2, verbs.Success)
		if c := to.complete(1, verbs.Success); int(c.Length) != size || c.HasImmediate || !bytes.Equal(to.mem[3:3+size], want) {
			t.Fatalf("%d bytes arrived changed, as %d", size, c.Length)
		}
		if to.mem[2] != 0 || to.mem[3+size] != 0 {
			t.Fatalf("%d bytes spilled out of their place", size)
		}
	}
}

func testWriteAndRead(t *testing.T, a, b *end) {
	connect(a, b)
	const back = memorySize / 2
	for i, size := range sizes {
		want := fill(a.mem[:size], i)
		b.receive(1, b.buffer(back, 1))
		a.post(
			oneSided(2, verbs.Write, a.buffer(0, size), b.mr, 5),
			verbs.SendRequest{ID: 3, Opcode: verbs.Send, Local: a.buffer(0, 1)},
			oneSided(4, verbs.Read, a.buffer(back, size), b.mr, 5),
		)
		b.complete(1, verbs.Success) // a SEND does not overtake a WRITE
		if !bytes.Equal(b.mem[5:5+size], want) || b.mem[4] != 0 || b.mem[5+size] != 0 {
			t.Fatalf("a WRITE of %d bytes arrived changed", size)
		}
		a.complete(2, verbs.Success)
		a.complete(4, verbs.Success)
		if !bytes.Equal(a.mem[back:back+size], want) || a.mem[back+size] != 0 {
			t.Fatalf("a READ of %d bytes arrived changed", size)
		}
	}

	// READs beyond the agreed depth wait their turn.
	const count, size = 32, 1500
	want := fill(b.mem[:count*size], 9)
	for i := range count {
		a.post(oneSided(uint64(i), verbs.Read, a.buffer(i*size, size), b.mr, i*size))
	}
	for i := range count {
		a.complete(uint64(i), verbs.Success)
	}
	if !bytes.Equal(a.mem[:count*size], want) {
		t.Error("queued READs arrived changed")
	}
	b.expectEmpty()
}

func testWriteImmediate(t *testing.T, a, b *end) {
	connect(a, b)
	if a.iwarp() {
		t.Skip("iWARP has no immediate data")
	}
	const untouched = memorySize - 8
	for i, size := range sizes {
		want := fill(a.mem[:size], i)
		request := oneSided(2, verbs.WriteImmediate, a.buffer(0, size), b.mr, 5)
		request.Immediate = 0x01020304 * uint32(i)
		if size <= a.qp.Inline() {
			request.Flags |= verbs.Inline
		}
		late := i%4 == 1 // the WRITE must then wait for its receive
		if late {
			a.post(request)
			time.Sleep(time.Millisecond)
			a.expectEmpty()
		}
		b.receive(1, b.buffer(untouched, 8*(i%2)))
		if !late {
			a.post(request)
		}
		if c := b.complete(1, verbs.Success); !c.HasImmediate || c.Immediate != request.Immediate || int(c.Length) != size {
			t.Fatalf("a WRITE of %d bytes with immediate %#x completed as %+v", size, request.Immediate, c)
		}
		if !bytes.Equal(b.mem[5:5+size], want) || b.mem[5+size] != 0 || b.mem[untouched] != 0 {
			t.Fatalf("a WRITE of %d bytes arrived changed, or in the receive's buffer", size)
		}
		a.complete(2, verbs.Success)
	}
}

func testAtomics(t *testing.T, a, b *end) {
	connect(a, b)
	if !a.device.Limits().Atomics || !b.device.Limits().Atomics {
		t.Skip("the device has no atomics")
	}
	const start = 0x01020304050607ff
	binary.NativeEndian.PutUint64(b.mem[8:], start)
	for i, step := range []struct {
		opcode                 verbs.Opcode
		compareAdd, swap, want uint64
	}{
		{verbs.FetchAdd, 2, 0, start},
		{verbs.CompareSwap, start, 7, start + 2}, // does not match
		{verbs.CompareSwap, start + 2, 7, start + 2},
		{verbs.FetchAdd, 1<<64 - 1, 0, 7},
		{verbs.FetchAdd, 0, 0, 6},
	} {
		request := oneSided(1, step.opcode, a.buffer(0, 8), b.mr, 8)
		request.CompareAdd, request.Swap = step.compareAdd, step.swap
		a.post(request)
		a.complete(1, verbs.Success)
		if got := binary.NativeEndian.Uint64(a.mem); got != step.want {
			t.Fatalf("step %d found %#x, want %#x", i, got, step.want)
		}
	}
}

func testInline(t *testing.T, a, b *end) {
	connect(a, b)
	size := a.qp.Inline()
	if size < 1 {
		t.Fatal("no inline size was granted, and none refused")
	}
	want := bytes.Clone(fill(a.mem[:size], 4))
	request := verbs.SendRequest{ID: 1, Opcode: verbs.Send, Flags: verbs.Signaled | verbs.Inline, Local: a.buffer(0, size)}
	if a.iwarp() {
		b.receive(2, b.buffer(0, size))
	}
	a.post(request)
	clear(a.mem[:size])
	if !a.iwarp() { // so that the bytes are certain to travel after the clear
		b.receive(2, b.buffer(0, size))
	}
	a.complete(1, verbs.Success)
	b.complete(2, verbs.Success)
	if !bytes.Equal(b.mem[:size], want) {
		t.Error("inline bytes were not copied when posted")
	}

	request.Local.Length = 64 << 10
	if n, err := a.qp.PostSend([]verbs.SendRequest{request}); n != 0 || err == nil {
		t.Errorf("posted %d oversized inline sends: %v", n, err)
	}
	if _, err := a.pd.CreateQP(verbs.QPConfig{CQ: a.cq, SendDepth: 1, RecvDepth: 1, Inline: 1 << 20}); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("an inline size of 1 MiB: %v, want EINVAL", err)
	}
}

// Only the last of a full batch is signalled, and that frees every slot.
func testSignalling(t *testing.T, a, b *end) {
	connect(a, b)
	sends, receives := make([]verbs.SendRequest, depth), make([]verbs.RecvRequest, depth)
	for i := range depth {
		sends[i] = verbs.SendRequest{ID: uint64(i), Opcode: verbs.Send, Local: a.buffer(i, 1)}
		receives[i] = verbs.RecvRequest{ID: 1<<63 | uint64(i), Local: b.buffer(i, 1)}
	}
	sends[depth-1].Flags = verbs.Signaled
	for round := range 3 {
		want := fill(a.mem[:depth], round)
		if n := must(b.qp.PostRecv(receives))(t); n != depth {
			t.Fatalf("posted %d of %d receives", n, depth)
		}
		a.post(sends...)
		a.complete(depth-1, verbs.Success)
		for i, c := range b.completions(depth) {
			if c.ID != receives[i].ID || c.Status != verbs.Success || c.Length != 1 {
				t.Fatalf("receive %d ended as %+v", i, c)
			}
		}
		if !bytes.Equal(b.mem[:depth], want) {
			t.Fatal("the batch arrived changed")
		}
	}
	a.expectEmpty()
}

func testAllocations(t *testing.T, a, b *end) {
	connect(a, b)
	sends := []verbs.SendRequest{oneSided(1, verbs.Write, a.buffer(0, 8), b.mr, 0)}
	receives := []verbs.RecvRequest{{ID: 2, Local: a.buffer(8, 8)}}
	into := make([]verbs.Completion, 16)
	allocations := testing.AllocsPerRun(depth/2, func() {
		_, sendErr := a.qp.PostSend(sends)
		_, recvErr := a.qp.PostRecv(receives)
		_, pollErr := a.cq.Poll(into)
		check(t, errors.Join(sendErr, recvErr, pollErr))
	})
	if allocations != 0 {
		t.Errorf("posting and polling allocate %v times", allocations)
	}
}
