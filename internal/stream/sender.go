package stream

import "context"

// A Sender is the sending half of a connection. Unless a method says otherwise,
// its caller holds the Sender, by Lock or by Reclaim. Errors are bare: the caller
// names the operation with Conn.OpError.
type Sender struct {
	half
	more bool // the link may be holding the last Commit back
}

// TryPut sends the eight little-endian bytes of prefix and then p, if it can do
// that at once and in one piece. It takes the lock itself.
func (s *Sender) TryPut(prefix uint64, p []byte) bool {
	if !s.mu.TryLock() {
		return false
	}
	sent := s.ready() && s.link.PutPrefixed(prefix, p)
	if sent {
		s.position.Add(8 + len(p))
	}
	s.mu.Unlock()
	return sent
}

// Reserve waits for room in the link's memory, which may be less than want.
// Commit or Lend comes next.
func (s *Sender) Reserve(ctx context.Context, want int) ([]byte, error) {
	for {
		if err := s.Check(ctx); err != nil {
			s.flush()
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
	if s.more && s.state.Load()&(stateClosed|stateShut) == 0 {
		if room, _ := s.link.Reserve(1); room != nil {
			_ = s.Commit(0, false) // the next call meets a failure again
		}
	}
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
func (s *Sender) write(p []byte) (n int, _ error) {
	ctx := context.Background()
	if s.taken {
		if err := s.queue(ctx, true); err != nil {
			return 0, err
		}
	}
	defer s.mu.Unlock()
	if len(p) == 0 {
		return 0, s.failure(ctx)
	}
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
