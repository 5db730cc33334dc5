//go:build linux

package shm

import (
	"unsafe"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/wait"
)

// totals count a direction's payload bytes, for statistics only. Each has its own
// cache lines in the segment, which the other end reads only when it is asked.
type totals struct {
	sent, read *wait.Counter
}

func totalsOf(head []byte, lane int) totals {
	counter := func(i int) *wait.Counter {
		return (*wait.Counter)(unsafe.Pointer(pool.Word64(head, (8+2*lane+i)*wordSpacing)))
	}
	return totals{counter(0), counter(1)}
}

// queued returns the bytes that are unread, or as many as can be if the peer has stored nonsense.
func (t totals) queued() int {
	read := t.read.Load() // first, so that it is not ahead of the other
	return int(min(t.sent.Load()-read, extendedTiers*largeRing))
}

// stats reports nothing with a version 1 peer, which keeps no totals.
func (c *conn) stats() link.Stats {
	if !c.extended {
		return link.Stats{}
	}
	return link.Stats{SendQueue: c.send.queued(), RecvQueue: c.recv.queued()}
}
