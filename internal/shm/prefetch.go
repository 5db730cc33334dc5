//go:build linux

package shm

import "github.com/verbline/verbline/internal/wait"

// The lines that a writer is about to fill were last in the reader's cache, and
// winning them back is much of what a record costs. So it is done ahead of time.
const (
	cacheLine = 64
	// Once oneWayAfter bytes have gone out and few have come back, each small
	// record asks for the lines that lie prefetchLead further on.
	oneWayAfter  = 64 << 10
	prefetchLead = 512
	// After a record of minWarm to maxWarm bytes, the wait for the answer is used
	// to claim the lines of another like it.
	minWarm = 4 * cacheLine
	maxWarm = bulkPiece + recordAlign
	// warmDelay pauses let the peer begin on the last record undisturbed.
	warmDelay = 6
)

// expectAnother follows a record of minWarm bytes or more.
func (s *sender) expectAnother(size int) {
	if size > maxWarm {
		size = 0
	}
	if int(s.warm.Load()) != size {
		s.warm.Store(int32(size))
	}
}

// warmUp is called by this end's reader, when it is about to wait.
func (c *conn) warmUp() {
	s := &c.send
	if s.lock.Contended() {
		return // other goroutines write, and must not wait for this
	}
	wait.Pause(warmDelay)
	if c.receivable() || !s.lock.TryLock() {
		return
	}
	if size := int(s.warm.Swap(0)); !s.lent {
		// The reader polls the first two lines. A store, unlike a prefetch, is never dropped.
		free := s.ring[s.offset : s.offset+min(size, s.room)]
		for at := 2*cacheLine - s.offset%cacheLine; at < len(free); at += cacheLine {
			free[at] = 0
		}
	}
	s.lock.Unlock()
}
