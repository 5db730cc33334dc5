package main

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbline/verbline"
)

var remoteSteps = []step{
	{"a Region", own, hold},
	{"a file", ownFile, holdFile},
}

const (
	regionSize = 3 << 20
	writeAt    = 2 << 20
	wordAt     = regionSize - 8
	adders     = 100 // more than a Channel has in flight
)

func own(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	region := get(e.node.NewRegion(regionSize, verbline.ReadWrite))
	memory := region.Bytes()
	copy(memory, data(1, writeAt))
	must(ch.Send(ctx, get(region.Handle(verbline.ReadWrite))))
	must(ch.Send(ctx, get(region.Handle(verbline.ReadOnly))))

	receive(ch, 0, []byte("written"))
	expectBytes(memory[writeAt:][:700_000], data(2, 700_000))
	word := binary.NativeEndian.Uint64(memory[wordAt:])
	expect(word == 77, "the word is %d after the atomics", word)
	must(region.Revoke())
	must(ch.Send(ctx, []byte("revoked")))
	expectEOF(ch)
	must(region.Close())
}

func hold(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	handle := get(ch.Recv(ctx, nil))
	remote, readOnly := get(ch.Attach(ctx, handle)), get(ch.Attach(ctx, get(ch.Recv(ctx, nil))))
	expect(remote.Size() == regionSize && remote.Rights() == verbline.ReadWrite && readOnly.Rights() == verbline.ReadOnly,
		"attached %d bytes with rights %v and %v", remote.Size(), remote.Rights(), readOnly.Rights())

	local := get(e.node.NewRegion(writeAt, verbline.ReadOnly))
	for _, buf := range [][]byte{make([]byte, writeAt), local.Bytes()} {
		for i, size := range sizes {
			must(readOnly.Read(ctx, buf[:size], int64(i)))
			expectBytes(buf[:size], data(1, writeAt)[i:][:size])
		}
	}
	must(local.Close())
	ranges := []verbline.Range{{Offset: 5, Bytes: make([]byte, 10)}, {Offset: 1 << 20, Bytes: make([]byte, 100_000)}}
	must(remote.ReadRanges(ctx, ranges))
	for _, r := range ranges {
		expectBytes(r.Bytes, data(1, writeAt)[r.Offset:][:len(r.Bytes)])
	}

	p := data(2, 700_000)
	must(remote.Write(ctx, p[:500_000], writeAt))
	must(remote.WriteRanges(ctx, []verbline.Range{{Offset: writeAt + 500_000, Bytes: p[500_000:500_001]}, {Offset: writeAt + 500_001, Bytes: p[500_001:]}}))
	expectError(readOnly.Write(ctx, p[:1], 0), verbline.ErrReadOnly)
	expectError(remote.Read(ctx, make([]byte, 2), regionSize-1), verbline.ErrOutOfRange)

	var adding sync.WaitGroup
	for range adders {
		adding.Go(func() { get(remote.FetchAdd(ctx, wordAt, 3)) })
	}
	adding.Wait()
	for _, expected := range []uint64{1, 3 * adders} {
		old := get(remote.CompareSwap(ctx, wordAt, expected, 77))
		expect(old == 3*adders, "CompareSwap found %d", old)
	}
	must(ch.Send(ctx, []byte("written")))

	// The owner answers an Attach after its notice of the revocation.
	receive(ch, 0, []byte("revoked"))
	_, err := ch.Attach(ctx, handle)
	expectError(err, verbline.ErrRevoked)
	for remote.Read(ctx, nil, 0) == nil { // an empty read asks nothing of the device
		time.Sleep(time.Millisecond)
	}
	expectError(remote.Read(ctx, make([]byte, 1), 0), verbline.ErrRevoked)
	must(ch.Close())
}

// ownFile shares a file that a holder on shm cannot map, so the owner serves it.
func ownFile(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	file := get(os.CreateTemp("", "compat"))
	get(file.Write(data(3, 200_000)))
	region := get(e.node.MapRegion(file, verbline.ReadOnly))
	must(errors.Join(file.Close(), os.Remove(file.Name())))
	must(ch.Send(ctx, get(region.Handle(verbline.ReadOnly))))
	expectEOF(ch)
	must(region.Close())
}

func holdFile(e *end, conn net.Conn) {
	ch := e.channel(conn, verbline.ChannelConfig{})
	got := make([]byte, 200_000)
	must(get(ch.Attach(ctx, get(ch.Recv(ctx, nil)))).Read(ctx, got, 0))
	expectBytes(got, data(3, 200_000))
	must(ch.Close())
}
