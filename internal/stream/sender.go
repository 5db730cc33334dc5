package stream

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// A Sender is the sending half of a connection. Unless a method says otherwise,
// its caller holds the Sender, by Lock or by Reclaim. Errors are bare: the caller
// names the operation with Conn.OpError.
type Sender struct {
	half
	more bool // the link may be holding the last Commit back
	// timedOut is one more than the position at which a write last timed out.
	timedOut     atomic.Uint64
	blockedSince *atomic.Int64
	discarded    discards
}

// TryPut is the link's Put, if the Sender is free and ready. It takes the lock itself.
func (s *Sender) TryPut(f link.Framing, p []byte) bool {
	if !s.mu.TryLock() {
		return false
	}
	sent := s.ready() && s.link.Put(f, p)
	if sent {
		s.position.Add(f.Size() + len(p))
	}
	s.mu.Unlock()
	return sent
}

// TryReserve is Lock and Reserve without waiting. If it returns nil, it has not
// taken the lock.
func (s *Sender) TryReserve(want int) (room []byte) {
	if !s.mu.TryLock() {
		return nil
	}
	if s.ready() {
		room, _ = s.link.Reserve(want) // the caller's next Reserve meets a failure again
	}
	if room == nil {
		s.mu.Unlock()
	}
	return room
}

// Reserve waits for room in the link's memory, which may be less than want.
// Commit or Lend comes next.
func (s *Sender) Reserve(ctx context.Context, want int) ([]byte, error) {
	if s.state.Load() == 0 && ctx.Err() == nil {
		if room, err := s.link.Reserve(want); room != nil || err != nil {
			return room, err
		}
	}
	return s.awaitRoom(ctx, want)
}

func (s *Sender) awaitRoom(ctx context.Context, want int) ([]byte, error) {
	s.blockedSince.Store(time.Now().UnixNano())
	defer func() { s.blockedSince.Store(0) }() // Close may have moved the word
	for {
		if err := s.Check(ctx); err != nil {
			if s.flush(); !errors.Is(err, net.ErrClosed) && !errors.Is(err, syscall.EPIPE) {
				s.timedOut.Store(s.Position() + 1)
			}
			return nil, err
		}
		if room, err := s.link.Reserve(want); room != nil || err != nil {
			return room, err
		}
		s.wait(ctx)
	}
}

// flush releases what the link has held back for a Commit that will not come.
func (s *Sender) flush() {
	if s.more && s.state.Load()&(stateClosed|stateShut|stateSuspended) == 0 {
		_ = s.commitNothing() // the next call meets a failure again
	}
}

// commitNothing returns the error that a write would meet, without waiting for room.
func (s *Sender) commitNothing() error {
	room, err := s.link.Reserve(1)
	if room != nil {
		return s.Commit(0, false)
	}
	return err
}

// Fill copies p into reserved room, in the way that is fastest for the link.
func (s *Sender) Fill(room, p []byte) int { return s.link.Fill(room, p) }

// Commit sends the first n bytes of the reserved room. With more, the caller
// promises to call Reserve again, and the link may hold the bytes back until then.
func (s *Sender) Commit(n int, more bool) error {
	s.more = more
	err := s.link.Commit(n, more)
	if err == nil {
		s.position.Add(n)
	}
	return err
}

// write is Conn.Write without the shortcut. The caller has taken mu, and write releases it.
func (s *Sender) write(p []byte) (int, error) {
	ctx := context.Background()
	if s.taken {
		if err := s.queue(ctx, true); err != nil {
			return 0, err
		}
	}
	defer s.mu.Unlock()
	if s.state.Load()&stateRawWrites != 0 {
		if err := s.conn.raw.Load().forward(ctx, s); err != nil {
			return 0, err
		}
	}
	n, err := s.send(ctx, p)
	if len(p) == 0 {
		if err = s.Check(ctx); err == nil {
			err = s.commitNothing()
		}
	}
	if n == 0 && errors.Is(err, syscall.EPIPE) && s.failure(ctx) == nil && s.conn.config.Network != "unix" && s.discarded.allow(len(p)) {
		return len(p), nil
	}
	return n, err
}

// send copies all of p into the link.
func (s *Sender) send(ctx context.Context, p []byte) (n int, _ error) {
	for n < len(p) {
		room, err := s.Reserve(ctx, len(p)-n)
		if err != nil {
			return n, err
		}
		copied := s.Fill(room, p[n:])
		if err := s.Commit(copied, n+copied < len(p)); err != nil {
			return n, err
		}
		n += copied
	}
	return n, nil
}

// On TCP, the first writes to a peer that has closed succeed, and EPIPE comes
// only once the peer's reset has arrived. Programs depend on that: a TLS server
// writes its session ticket before it reads the client's last message. So a few
// writes are discarded, within about a round trip of the first. A Unix socket
// fails at once, and so does a connection that stands for one.
const (
	maxDiscardedWrites = 8
	maxDiscardedBytes  = 1 << 20
	discardTime        = 10 * time.Millisecond
)

// discards counts the writes that were discarded because the peer had closed.
type discards struct {
	writes, bytes int
	first         time.Time
}

func (d *discards) allow(n int) bool {
	if n == 0 {
		return d.writes == 0 // an empty write draws no reset
	}
	if d.writes++; d.writes == 1 {
		d.first = time.Now()
	}
	d.bytes += n
	return d.writes <= maxDiscardedWrites && d.bytes <= maxDiscardedBytes && (d.writes == 1 || time.Since(d.first) < discardTime)
}
