package call

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline"
)

const (
	// maxKept is the largest buffer that a reader keeps while it waits.
	maxKept = 4 << 20
	// maxSent allows for goroutines that have sent their answer and not yet run
	// again. Only a client that reuses slots without reading gets beyond it.
	maxSent = 1024
)

// A session is a Server's work on one Channel. One goroutine at a time is the
// reader. It runs the handler of each request that it reads, and the relay sees to
// it that another becomes the reader if that takes long.
type session struct {
	ch      *verbline.Channel
	handler Handler
	logger  *slog.Logger

	ctx  context.Context // the handlers' parent; its cause is the result of Serve
	stop context.CancelCauseFunc

	relay   relay
	workers sync.WaitGroup
	buffers sync.Pool     // of *buffers
	drained chan struct{} // closed once draining is set and running is 0
	closed  chan struct{}

	mu       sync.Mutex
	calls    []*callContext // by slot, while the handler runs
	busy     int            // calls whose answer has not been sent
	running  int            // those of them that were given to the handler
	draining bool
}

// buffers are what one goroutine needs for a call.
type buffers struct {
	header         [HeaderSize]byte
	message, reply []byte
}

func newSession(ch *verbline.Channel, handler Handler, limit int, logger *slog.Logger) *session {
	s := &session{
		ch: ch, handler: handler, logger: logger, calls: make([]*callContext, limit),
		drained: make(chan struct{}), closed: make(chan struct{}),
	}
	s.ctx, s.stop = context.WithCancelCause(context.Background())
	s.buffers.New = func() any { return new(buffers) }
	read := s.read // made once, so that starting a goroutine allocates nothing
	s.relay.init(func() {
		s.workers.Add(1)
		go read()
	})
	return s
}

func (s *session) run() error {
	if err := s.ch.Send(s.ctx, hello(len(s.calls)).bytes()); err != nil {
		s.stop(err)
	}
	s.relay.startReader()
	select {
	case <-s.drained:
		_ = s.ch.Send(s.ctx, header{kind: kindGoodbye}.bytes()) // a client that has gone needs none
		s.stop(ErrShutdown)
	case <-s.ctx.Done():
	}
	_ = s.ch.Close()
	s.workers.Wait()
	if err := context.Cause(s.ctx); !errors.Is(err, io.EOF) && !errors.Is(err, syscall.EPIPE) {
		return err
	}
	return nil
}

// drain refuses new calls.
func (s *session) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.draining && s.running == 0 {
		close(s.drained)
	}
	s.draining = true
}

// read is the body of a goroutine, which starts as the reader.
func (s *session) read() {
	defer s.workers.Done()
	b := s.buffers.Get().(*buffers)
	for reader := true; reader; {
		h, err := s.receive(b)
		var ctx *callContext
		if err == nil && h.kind == kindRequest {
			ctx, err = s.admit(h)
		}
		switch {
		case err != nil:
			s.stop(err)
			return
		case h.kind == kindCancel:
			s.cancel(h.slot)
		case ctx == nil:
			reader = s.refuse(h.slot, b)
		default:
			reader = s.answer(ctx, h.slot, b)
		}
	}
	s.buffers.Put(b)
}

// receive reads the next message into b.
func (s *session) receive(b *buffers) (h header, err error) {
	if cap(b.message) > maxKept || cap(b.reply) > maxKept {
		*b = buffers{}
	}
	if b.message, err = s.ch.Recv(s.ctx, b.message); err != nil {
		return h, err
	}
	if h, _, err = parse(b.message); err == nil && (h.slot >= len(s.calls) || h.kind != kindRequest && h.kind != kindCancel) {
		err = protocolError("a message has kind %d and slot %d", h.kind, h.slot)
	}
	return h, err
}

// admit begins a call and returns its context, or nil if the session is draining.
func (s *session) admit(h header) (*callContext, error) {
	ctx := &callContext{parent: s.ctx}
	if h.value != 0 {
		ctx.deadline = time.Now().Add(time.Duration(min(h.value, math.MaxInt64)))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.calls[h.slot] != nil, s.busy > 2*len(s.calls)+maxSent:
		return nil, protocolError("it does not wait for the answer to call %d", h.slot)
	case s.draining:
		ctx = nil
	default:
		s.running++
	}
	s.calls[h.slot] = ctx
	s.busy++
	return ctx, nil
}

// refuse answers a request that came while draining. It reports whether this
// goroutine is still the reader.
func (s *session) refuse(slot int, b *buffers) bool {
	turn := s.relay.begin()
	s.send(header{kind: kindFailure, slot: slot, value: causeShutdown}, nil, b)
	return s.relay.end(turn)
}

// cancel ends a call's context. A cancellation may cross the call's answer.
func (s *session) cancel(slot int) {
	s.mu.Lock()
	ctx := s.calls[slot]
	s.mu.Unlock()
	if ctx != nil {
		ctx.end()
	}
}

// answer runs the handler and sends its result. It reports whether this goroutine
// is still the reader.
func (s *session) answer(ctx *callContext, slot int, b *buffers) (reader bool) {
	turn, returned := s.relay.begin(), false
	h, body := header{kind: kindReply, slot: slot}, []byte(nil)
	defer func() {
		panicked := recover()
		s.relay.handled(&turn)
		if !returned {
			s.report(panicked)
			h, body = encodeError(slot, errPanic, s.room())
		}
		ctx.end()
		s.send(h, body, b)
		if reader = s.relay.end(turn); reader && !returned && panicked == nil {
			s.relay.startReader() // runtime.Goexit is ending this goroutine
		}
	}()
	reply, err := s.handler(ctx, b.message[HeaderSize:], b.reply[:0])
	if err == nil && len(reply) > s.room() {
		err = fmt.Errorf("the reply has %d bytes, and the channel allows %d: raise MaxMessageSize at both ends", len(reply), s.room())
	}
	if body = reply; err != nil {
		h, body = encodeError(slot, err, s.room())
	} else if len(reply) > cap(b.reply) && len(reply) <= maxKept {
		b.reply = make([]byte, 0, len(reply)) // for next time; reply may be the handler's own memory
	}
	returned = true
	return false
}

var errPanic = errors.New("the handler panicked")

func (s *session) report(panicked any) {
	if s.logger != nil {
		s.logger.Error("a call's handler panicked", "peer", s.ch.RemoteAddr(), "panic", panicked, "stack", string(debug.Stack()))
	}
}

// room returns the most bytes that an answer may have after its header.
func (s *session) room() int { return s.ch.MaxMessageSize() - HeaderSize }

// send answers a call that admit began.
func (s *session) send(h header, body []byte, b *buffers) {
	s.mu.Lock()
	ran := s.calls[h.slot] != nil
	s.calls[h.slot] = nil // the client may use the slot again as soon as it has the answer
	s.mu.Unlock()
	if err := s.ch.SendParts(s.ctx, h.put(&b.header), body); err != nil {
		s.stop(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.busy--; ran {
		if s.running--; s.running == 0 && s.draining {
			close(s.drained)
		}
	}
}
