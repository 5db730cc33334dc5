//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
)

// ringSizes are the rings of one direction. The first always has its pages;
// the others get theirs while the writer needs them.
var ringSizes = [tiers]int{16 << 10, 128 << 10, 1 << 20}

const (
	tiers = 3

	controlSize = 4096
	// wordSpacing keeps words with different writers two cache lines apart,
	// since CPUs fetch lines in pairs.
	wordSpacing = 128
	// growthAlign is the largest page size, so that a grown ring's pages are its own.
	growthAlign = 64 << 10
)

// plan returns the size of a connection's segment, and how much of its start
// has pages from the outset.
func plan() (size, initial int) {
	initial = controlSize + 2*ringSizes[0]
	size = (initial + growthAlign - 1) / growthAlign * growthAlign
	for _, ring := range ringSizes[1:] {
		size += 2 * ring
	}
	return size, initial
}

// Bits of lane.reader and lane.writer.
const (
	flagParked uint32 = 1 << iota // its owner sets it; whoever clears it sends a notification
	flagClosed
)

// A lane is one direction's part of the segment.
type lane struct {
	consumed *atomic.Uint64 // stream position up to which the writer may reuse room
	reader   *atomic.Uint32
	writer   *atomic.Uint32
	rings    [tiers][]byte
}

// carve lays a segment out: the dialer writes the first lane.
func carve(segment *pool.Segment) (lanes [2]lane, err error) {
	control, err := segment.Alloc(controlSize, controlSize)
	if err != nil {
		return lanes, err
	}
	for tier, size := range ringSizes {
		align := growthAlign
		if tier == 0 {
			align = controlSize
		}
		for i := range lanes {
			if lanes[i].rings[tier], err = segment.Alloc(size, align); err != nil {
				return lanes, err
			}
		}
	}
	for i := range lanes {
		words := control[i*3*wordSpacing:]
		lanes[i].consumed = pool.Word64(words, 0)
		lanes[i].reader = pool.Word32(words, wordSpacing)
		lanes[i].writer = pool.Word32(words, 2*wordSpacing)
	}
	return lanes, nil
}
