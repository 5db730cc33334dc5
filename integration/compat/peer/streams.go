package main

import (
	"io"
	"net"
	"syscall"
	"time"

	"github.com/verbline/verbline"
)

var streamSteps = []step{
	{"bulk", sendBulk, receiveBulk},
	{"exchange and half-close", exchange, echo},
	{"close", writeAndClose, readToEnd},
}

// sizes lie around the limits of frames, rings, windows and fragments.
var sizes = []int{1, 7, 8, 63, 64, 65, 1007, 1008, 1009, 4095, 4096, 4097, 16 << 10, 32<<10 + 1, 64 << 10, 64<<10 + 1, 300_000, 1<<20 + 3}

const bulkSize, bulkWrites = 4 << 20, 8

// buffered returns the memory that the Node's connections hold on the path.
func (e *end) buffered() int64 {
	stats := e.node.Stats()
	total := stats.SharedBytes
	for _, device := range stats.Devices {
		total += device.PinnedBytes
	}
	return total
}

// bulk moves enough data to make the connection grow its buffers, stays idle
// until they shrink and keepalives have been needed, and moves it again. The
// writer owns a ring, and the reader a window, so that end checks the growth.
func (e *end) bulk(conn net.Conn, ownsBuffers bool, move func(p []byte)) {
	for round := range 2 {
		before, peak := e.buffered(), int64(0)
		for i := range bulkWrites {
			move(data(i, bulkSize))
			peak = max(peak, e.buffered())
		}
		if round == 0 && ownsBuffers {
			expect(peak > before, "the buffers did not grow from %d bytes", before)
			if e.path == verbline.PathRDMA {
				time.Sleep(peerTimeout + time.Second)
			}
			for e.buffered() >= peak {
				time.Sleep(50 * time.Millisecond)
			}
		}
		get(conn.Write([]byte{1}))
		get(io.ReadFull(conn, make([]byte, 1)))
	}
	must(conn.Close())
}

func sendBulk(e *end, conn net.Conn) {
	e.bulk(conn, e.path == verbline.PathSHM, func(p []byte) { get(conn.Write(p)) })
}

func receiveBulk(e *end, conn net.Conn) {
	buf := make([]byte, bulkSize)
	e.bulk(conn, e.path == verbline.PathRDMA, func(p []byte) {
		get(io.ReadFull(conn, buf))
		expectBytes(buf, p)
	})
}

func exchange(_ *end, conn net.Conn) {
	roundTrip := func(p []byte) {
		written := make(chan struct{})
		go func() { get(conn.Write(p)); close(written) }()
		got := make([]byte, len(p))
		get(io.ReadFull(conn, got))
		expectBytes(got, p)
		<-written
	}
	for i := range 1000 { // enough to use every credit, and to wrap the smallest ring
		roundTrip(data(i, 1+i%200))
	}
	for i, size := range sizes {
		time.Sleep(2 * time.Millisecond) // the peer parks, and must be woken
		roundTrip(data(i, size))
	}
	must(conn.(interface{ CloseWrite() error }).CloseWrite())
	expectBytes(get(io.ReadAll(conn)), data(1, 100_000))
	must(conn.Close())
}

// echo goes on writing after the peer has half-closed.
func echo(_ *end, conn net.Conn) {
	get(io.Copy(conn, conn))
	get(conn.Write(data(1, 100_000)))
	must(conn.Close())
}

// writeAndClose waits until the peer has the connection. The first release's listener
// could otherwise accept the next step's connection before this one.
func writeAndClose(_ *end, conn net.Conn) {
	get(io.ReadFull(conn, make([]byte, 1)))
	get(conn.Write(data(2, 500_000)))
	must(conn.Close())
}

func readToEnd(_ *end, conn net.Conn) {
	get(conn.Write([]byte{1}))
	expectBytes(get(io.ReadAll(conn)), data(2, 500_000))
	for {
		if _, err := conn.Write([]byte{0}); err != nil {
			expectError(err, syscall.EPIPE)
			break
		}
		time.Sleep(time.Millisecond)
	}
	must(conn.Close())
}

func exitWithoutClosing(_ *end, conn net.Conn) {
	get(conn.Write([]byte{1}))
	get(io.ReadFull(conn, make([]byte, 1)))
	time.AfterFunc(timeout, func() { _ = conn.Close() }) // until then, the collector cannot close it
}

// seeExit expects a reset on the fast paths, where TCP has an ordinary end.
func seeExit(e *end, conn net.Conn) {
	get(io.ReadFull(conn, make([]byte, 1)))
	get(conn.Write([]byte{1}))
	_, err := conn.Read(make([]byte, 1))
	if e.path == verbline.PathTCP {
		expectError(err, io.EOF)
	} else {
		expectError(err, syscall.ECONNRESET)
	}
}
