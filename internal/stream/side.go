package stream

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// Why calls in one direction must stop.
const (
	stopClosed uint32 = 1 << iota
	stopShut
	stopDeadline
)

// A side is the state of one direction.
type side struct {
	guard *link.Guard
	// stop is set before link.Wake, and read after link.Wait and under guard.
	stop atomic.Uint32

	moved link.Counter // bytes

	mu       sync.Mutex
	deadline time.Time
	timer    *time.Timer

	_ [64]byte // keeps a reader and a writer off each other's cache line
}

// cause explains a stop that the caller has seen. Only a deadline can have
// been lifted since.
func (s *side) cause() error {
	switch stop := s.stop.Load(); {
	case stop&stopClosed != 0:
		return net.ErrClosed
	case stop&stopShut != 0:
		return syscall.EPIPE
	}
	return os.ErrDeadlineExceeded
}

// interrupt stops calls in one direction, and returns the earlier reasons.
func (c *Conn) interrupt(d link.Direction, reason uint32) uint32 {
	before := c.sides[d].stop.Or(reason)
	c.link.Wake(d)
	return before
}

// Moved returns the bytes that calls have read or written so far.
func (c *Conn) Moved(d link.Direction) uint64 { return c.sides[d].moved.Load() }
