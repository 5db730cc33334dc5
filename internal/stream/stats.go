package stream

import (
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// Counters are the words that a connection updates as it runs. They may lie in
// memory that another process reads, which must stay valid until Close returns.
type Counters struct {
	Read, Written *wait.Counter
	BlockedSince  *atomic.Int64 // in nanoseconds since 1970; 0 unless a writer waits for room
}

// ownCounters are for a connection that was given none, or has closed.
type ownCounters struct {
	read         wait.Counter
	_            [128]byte // keeps a reader and a writer off each other's cache line
	written      wait.Counter
	blockedSince atomic.Int64
}

// countIn makes the connection count in other words, which are zero.
func (c *Conn) countIn(next Counters) {
	if next.Read == nil {
		own := new(ownCounters)
		next = Counters{&own.read, &own.written, &own.blockedSince}
	}
	if last := c.counters.Load(); last != nil {
		next.Read.Add(int(last.Read.Load()))
		next.Written.Add(int(last.Written.Load()))
	}
	c.recv.position, c.send.position, c.send.blockedSince = next.Read, next.Written, next.BlockedSince
	c.counters.Store(&next)
}

// Position returns how many bytes have been consumed, over all links. It needs no lock.
func (r *Receiver) Position() uint64 { return r.conn.counters.Load().Read.Load() }

// Position returns how many bytes have been committed, over all links. It needs no lock.
func (s *Sender) Position() uint64 { return s.conn.counters.Load().Written.Load() }

// Stats is the state of a connection at one moment.
type Stats struct {
	link.Stats
	Read, Written uint64
	Blocked       time.Duration // for which a writer has been waiting for room
}

// Probe reports the delivery of an open connection's bytes, and probes the peer. On
// a link that cannot say, it reports nothing pending and no silence.
func (c *Conn) Probe() (d link.Delivery) {
	c.inspect(func(info link.Info) {
		if info.Probe != nil {
			d = info.Probe()
		}
	})
	return d
}

// inspect keeps the link from being freed while look runs. After Close it does nothing.
func (c *Conn) inspect(look func(link.Info)) {
	if l := c.send.held.Load(); !c.send.isClosed() && l.tryRetain() {
		look(l.Info())
		l.release()
	}
}

// Stats may be called at any time. After Close, the queues are empty.
func (c *Conn) Stats() Stats {
	s := Stats{Read: c.recv.Position(), Written: c.send.Position()}
	if since := c.counters.Load().BlockedSince.Load(); since != 0 {
		s.Blocked = max(time.Since(time.Unix(0, since)), 1)
	}
	c.inspect(func(info link.Info) {
		if info.Stats != nil {
			s.Stats = info.Stats()
		}
	})
	s.RecvQueue += int(c.recv.readAheadBytes.Load())
	s.Moves += int(c.moves.Load())
	return s
}
