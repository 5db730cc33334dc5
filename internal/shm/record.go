//go:build linux

package shm

import (
	"sync/atomic"
	"unsafe"
)

// A record is a header and a payload, padded to recordAlign. It never wraps
// around the end of its ring. The reader polls the header, which the writer
// stores last, so a small record costs no cache line but its own.
const (
	headerSize  = 8
	recordAlign = 16
	// maxPayload cuts a large write so that both cores copy at once. It leaves
	// room for a header of the layer above on 64 KiB.
	maxPayload = 64<<10 + 64 - headerSize
)

// The kinds of record. A wrap, a switch and the end have no payload.
const (
	kindData   = 0 // the value is the payload's length
	kindWrap   = 1 // the next record is at the start of this ring
	kindSwitch = 2 // the next record is at the start of the ring that the value names
	kindEnd    = 3 // no record follows
	kindOpen   = 4 // like kindData, but the writer may still lengthen it; see pack.go
	kindLast   = 5 // an open record that has ended the stream

	kindShift = 28
	valueMask = 1<<kindShift - 1
)

// tag is the upper half of the header of a record at a stream position. It is
// never zero.
func tag(position uint64) uint64 { return position/recordAlign&(1<<31-1) | 1<<31 }

func header(position uint64, kind, value int) uint64 {
	return tag(position)<<32 | uint64(kind)<<kindShift | uint64(value)
}

func recordSize(payload int) int {
	return (headerSize + payload + recordAlign - 1) &^ (recordAlign - 1)
}

// A cursor is one end's place in a lane. It never comes from shared memory.
type cursor struct {
	ring     []byte
	offset   int    // in ring; a multiple of recordAlign below len(ring)
	position uint64 // in the stream of records, over all rings
}

func (c *cursor) headerWord() *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&c.ring[c.offset]))
}

func (c *cursor) advance(size int) {
	c.position += uint64(size)
	c.offset = (c.offset + size) & (len(c.ring) - 1)
}
