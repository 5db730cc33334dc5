//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
)

// Each direction has one small ring, one medium ring and some large ones. A ring's
// number is its tier. The small rings lie in the segment's head, which is always
// mapped and has its pages. The others are mapped only while they are in use.
const (
	smallRing  = 16 << 10
	mediumRing = 128 << 10
	largeRing  = 1 << 20

	firstLargeTier = 2
	basicTiers     = 3  // in a basic segment
	extendedTiers  = 24 // in an extended one, which can hold maxBuffer

	controlSize = 4096
	headSize    = controlSize + 2*smallRing
	// wordSpacing keeps words with different writers two cache lines apart,
	// since CPUs fetch lines in pairs.
	wordSpacing = 128
	// mediumOffset is the largest page size, so that a grown ring's pages are its own.
	mediumOffset = 64 << 10
)

func ringSize(tier int) int {
	return [...]int{smallRing, mediumRing, largeRing}[min(tier, firstLargeTier)]
}

// ringOffset returns where a ring lies in the segment. The dialer writes lane 0.
func ringOffset(tier, lane int) int {
	switch tier {
	case 0:
		return controlSize + lane*smallRing
	case 1:
		return mediumOffset + lane*mediumRing
	}
	return mediumOffset + 2*mediumRing + (2*(tier-firstLargeTier)+lane)*largeRing
}

func segmentSize(tiers int) int { return ringOffset(tiers, 0) }

// Bits of lane.reader and lane.writer.
const (
	flagParked uint32 = 1 << iota // its owner sets it; whoever clears it sends a notification
	flagClosed
)

// A lane is one direction's part of the segment's head.
type lane struct {
	consumed   *atomic.Uint64 // stream position up to which the writer may reuse room
	readBuffer *atomic.Uint32 // the size that the reader's program has set, or 0
	reader     *atomic.Uint32
	writer     *atomic.Uint32
	small      []byte
	index      int
	totals
}

func laneOf(head []byte, index int) lane {
	words := head[index*3*wordSpacing:]
	return lane{
		consumed: pool.Word64(words, 0), readBuffer: pool.Word32(words, 8),
		reader: pool.Word32(words, wordSpacing), writer: pool.Word32(words, 2*wordSpacing),
		small: head[ringOffset(0, index):][:smallRing:smallRing], index: index, totals: totalsOf(head, index),
	}
}

// The state word of an extended segment starts as zero. Whichever end changes it
// first decides whether the connection exists.
const (
	stateAbandoned  uint32 = 1 << iota // the dialer has stopped waiting
	stateAdmitted                      // the listener has queued the link; the upper half is the dialer's port
	stateAccepted                      // and its program has accepted it
	stateDialerDone                    // the dialer's link no longer touches the segment, and has left a spare
	stateListenerDone

	statePortShift = 16
	stateOffset    = 6 * wordSpacing
)

func stateWord(segment *pool.Segment) *atomic.Uint32 {
	return pool.Word32(segment.Bytes(), stateOffset)
}
