// Package conntable publishes a Node's listeners, connections, fallbacks and
// limits in a memory file, which "verbline ss" reads through /proc. Connections
// keep their byte counts in the table itself, so the process does nothing for a
// reader, and the table is right even while the process is stopped.
//
// The table holds no payload and no secret. docs/wire/table.md has the layout.
package conntable

import (
	"bytes"
	"sync/atomic"
	"unsafe"

	"github.com/verbline/verbline/internal/wait"
)

const (
	fileName = "verbline-table"
	magic    = "VLTABLE1"

	headerSize = 64 << 10 // the largest page size, so that rows can be mapped apart
	rowSize    = 512
	maxRows    = 1 << 20
	fileSize   = headerSize + maxRows*rowSize
)

// header is the start of the file.
type header struct {
	magic     [8]byte
	rows      atomic.Uint64 // how many have ever been used
	fallbacks [32]fallbackSlot
	limits    [4096]byte // lines of text
}

// A fallbackSlot is the latest of the fallbacks with one path and reason.
type fallbackSlot struct {
	time   int64 // in nanoseconds since 1970, like all times here
	count  uint64
	path   [8]byte
	reason [24]byte
	addr   [112]byte
	detail [352]byte
}

// A Row is the place of one connection or listener. The sender's words and the
// receiver's are two cache lines apart, so that neither slows the other.
type Row struct {
	// first and last hold the same number, which is not 0, while the row is in use.
	// So a reader can tell a row that was reused while it was being copied.
	first atomic.Uint64

	Written      wait.Counter
	BlockedSince atomic.Int64 // 0 unless a writer waits for room
	local        [112]byte
	opened       int64

	Read   wait.Counter
	remote [112]byte

	identity             atomic.Uint64
	sendQueue, recvQueue atomic.Int64
	moves                atomic.Uint64
	state                [16]byte
	path                 [8]byte
	device               [64]byte
	_                    [120]byte
	last                 atomic.Uint64
}

// These lines do not compile unless the types have the sizes of the layout.
var (
	_ [rowSize]byte = [unsafe.Sizeof(Row{})]byte{}
	_ [headerSize - unsafe.Sizeof(header{})]byte
)

// The states of a row.
const (
	Dialed    = "dialed"
	Accepted  = "accepted"
	Listening = "listening"
	Down      = "down" // a listener that dialers cannot reach on this path
)

// A Sample is the part of a row that is refreshed now and then.
type Sample struct {
	State, Path, Device  string
	Local                string
	Identity             uint64 // the same at both ends of a link
	SendQueue, RecvQueue int64
	Moves                uint64
}

// put stores text in a field, cut to its size and padded with zeros.
func put(field []byte, text string) { clear(field[copy(field, text):]) }

func get(field []byte) string {
	text, _, _ := bytes.Cut(field, []byte{0})
	return string(text)
}
