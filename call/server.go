package call

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/verbline/verbline"
)

const defaultLimit = 256

// A Handler answers one call. It may append its reply to buf, which is empty, or
// return any other bytes that stay unchanged until they have been sent, request
// among them. It must not keep request or buf.
//
// ctx has the caller's deadline. It ends when the caller gives up, when the Channel
// ends, and when the Handler returns. A panic fails only that call.
type Handler func(ctx context.Context, request, buf []byte) (reply []byte, err error)

// A Server runs handlers for the clients on any number of Channels. The zero
// value is ready, and its methods are safe for concurrent use.
type Server struct {
	// MaxCalls is the most handlers that run at once for each Channel, up to 4096;
	// 0 means 256. A client's further calls wait at its own end, so no client can
	// hold up another.
	MaxCalls int
	// Logger receives the panics of handlers, with their stacks. The default is silence.
	Logger *slog.Logger

	mu       sync.Mutex
	sessions map[*session]struct{}
	shutdown bool
}

// Serve takes over ch, and answers its calls with handler until the Channel ends.
// It closes ch, and returns when its last handler has. The error is nil if the
// client closed, and [ErrShutdown] after Shutdown.
func (s *Server) Serve(ch *verbline.Channel, handler Handler) error {
	defer ch.Close()
	if s.MaxCalls < 0 || s.MaxCalls > maxLimit {
		return fmt.Errorf("call.Server.MaxCalls is %d: give 1 to %d, or 0 for %d", s.MaxCalls, maxLimit, defaultLimit)
	}
	se := newSession(ch, handler, cmp.Or(s.MaxCalls, defaultLimit), s.Logger)
	s.mu.Lock()
	if s.sessions == nil {
		s.sessions = map[*session]struct{}{}
	}
	s.sessions[se] = struct{}{}
	if s.shutdown {
		se.drain()
	}
	s.mu.Unlock()
	defer func() {
		_ = ch.Close() // before Shutdown returns, as the process may then exit
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sessions, se)
		close(se.closed)
	}()
	return se.run()
}

// Shutdown fails new calls with [ErrShutdown], waits for the calls in progress to
// be answered, and closes every Channel. If ctx ends first, it cancels the handlers'
// contexts, has the Channels closed, and returns ctx's error without waiting more.
// It does not close listeners.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.shutdown = true
	sessions := slices.Collect(maps.Keys(s.sessions))
	s.mu.Unlock()
	for _, se := range sessions {
		se.drain()
	}
	var err error
	for _, se := range sessions {
		select {
		case <-se.closed:
		case <-ctx.Done():
			se.stop(ErrShutdown)
			err = ctx.Err()
		}
	}
	return err
}
