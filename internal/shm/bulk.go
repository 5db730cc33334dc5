//go:build linux

package shm

import "time"

// Where two cores share no cache, as on different dies or sockets, winning a
// line back from the reader costs more than a trip to memory. Bulk then moves
// more than twice as fast if the writer's stores bypass the caches; where the
// cores do share one, half as fast. Threads move, so the writer keeps finding
// out: now and then it times one piece each way.
const (
	bulkPiece = 8 << 10 // the shortest copy that may bypass

	trialGap   = 16 << 20 // bytes between trials
	retrialGap = 256 << 10
	// Bypassing must win winsNeeded trials in a row, each by a factor of winFactor.
	winsNeeded = 3
	winFactor  = 1.75
	// It then lasts for bypassBytes. A trial during that time would be unfair, since the
	// ring is not in any cache: it follows after settleGap of plain copies.
	bypassBytes = 128 << 20
	settleGap   = 3 << 19
)

// A bulkCopier chooses how to copy into the ring. The zero value starts with a trial.
type bulkCopier struct {
	left      int // bytes before the next step
	bypassing bool
	plainCost float64 // of a byte, between the two halves of a trial; else 0
	wins      int
}

// copy copies all of from.
func (b *bulkCopier) copy(to, from []byte) {
	var start time.Time
	if b.left <= 0 {
		start = time.Now()
	}
	if b.bypassing {
		copyPastCache(to, from)
	} else {
		copy(to, from)
	}
	if b.left > 0 {
		b.left -= len(from)
	} else {
		b.step(float64(time.Since(start)+1) / float64(len(from)))
	}
}

// step takes the cost of a byte in the last copy, and decides on the next.
func (b *bulkCopier) step(cost float64) {
	switch {
	case !b.bypassing:
		*b = bulkCopier{bypassing: true, plainCost: cost, wins: b.wins}
	case b.plainCost == 0: // bypassBytes have been copied, and one win renews the bypassing
		*b = bulkCopier{left: settleGap, wins: winsNeeded - 1}
	case b.plainCost < winFactor*cost:
		*b = bulkCopier{left: trialGap}
	case b.wins+1 < winsNeeded:
		*b = bulkCopier{left: retrialGap, wins: b.wins + 1}
	default:
		*b = bulkCopier{left: bypassBytes, bypassing: true}
	}
}
