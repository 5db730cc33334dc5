package call

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline"
)

// A Client makes calls to the Server at the other end of a Channel. Its methods
// are safe for concurrent use.
type Client struct {
	ch     *verbline.Channel
	slots  []slot
	unused chan *slot

	// While any call is unanswered, somebody reads. A lone caller does that itself,
	// so it never waits for another goroutine to be scheduled. For several callers,
	// a goroutine reads until they all have their answers.
	unanswered atomic.Int32
	reading    atomic.Bool

	err atomic.Pointer[error] // why no more answers will come
}

// A slot is the place of one call, from its request until the server's answer.
type slot struct {
	index    int
	header   [HeaderSize]byte
	answered chan struct{} // takes one token for each call

	mu      sync.Mutex
	waiting bool
	wanted  bool // the caller is still there, and reply is its buffer
	reply   []byte
	err     error
}

// NewClient takes over ch, and waits for the peer to call [Server.Serve]. It closes
// ch if it fails. ctx bounds only this call.
func NewClient(ctx context.Context, ch *verbline.Channel) (*Client, error) {
	message, err := ch.Recv(ctx, nil)
	h, _, _ := parse(message)
	switch {
	case errors.Is(err, io.EOF):
		err = fmt.Errorf("the peer closed the channel without serving calls: %w", io.ErrUnexpectedEOF)
	case err != nil:
	case h.kind == kindGoodbye:
		err = ErrShutdown
	case h != hello(int(h.code)) || h.code == 0 || h.code > maxLimit:
		err = protocolError("its first message is not that of call.Server.Serve")
	}
	if err != nil {
		_ = ch.Close()
		return nil, err
	}
	c := &Client{ch: ch, slots: make([]slot, h.code), unused: make(chan *slot, h.code)}
	for i := range c.slots {
		c.slots[i].index, c.slots[i].answered = i, make(chan struct{}, 1)
		c.unused <- &c.slots[i]
	}
	return c, nil
}

// Call sends request to the server's handler, and returns its reply: in buf if
// that has the capacity, and otherwise in a new slice. request and buf may be the
// same memory, and Call keeps neither. Calls beyond the server's limit wait.
//
// The error is an [*Error] if the handler failed, and ctx's error if ctx ended
// first; the Client stays usable. After [ErrShutdown] or an error of the Channel,
// a new connection is needed. After the latter the handler may or may not have run.
func (c *Client) Call(ctx context.Context, request, buf []byte) ([]byte, error) {
	s, err := c.takeSlot(ctx)
	if err != nil {
		return nil, err
	}
	c.unanswered.Add(1)
	s.mu.Lock()
	s.waiting, s.wanted, s.reply = true, true, buf
	s.mu.Unlock()
	if err = c.failure(); err == nil { // from here on, fail finds the slot
		h := header{kind: kindRequest, slot: s.index, value: timeout(ctx.Deadline())}
		// If the peer has gone, its last messages tell whether the server has shut down in order.
		if err = c.ch.SendParts(ctx, h.put(&s.header), request); errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
			err = nil
		}
	}
	if err != nil {
		c.answer(s, nil, err)
		<-s.answered
	} else if !c.await(ctx, s) {
		s.mu.Lock()
		s.wanted, s.reply = false, nil
		s.mu.Unlock()
		go c.abandon(s)
		return nil, ctx.Err()
	}
	reply, err := s.reply, s.err
	s.reply = nil
	c.unused <- s
	return reply, err
}

func (c *Client) takeSlot(ctx context.Context) (*slot, error) {
	select {
	case s := <-c.unused:
		return s, nil
	default:
	}
	select {
	case s := <-c.unused:
		return s, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// abandon stands in for a caller that has gone, until the server frees the slot.
func (c *Client) abandon(s *slot) {
	_ = c.ch.Send(context.Background(), header{kind: kindCancel, slot: s.index}.put(&s.header)) // the reader meets a failure too
	<-s.answered
	c.unused <- s
}

// answer ends the slot's call, and reports false if it has none.
func (c *Client) answer(s *slot, reply []byte, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.waiting {
		return false
	}
	if s.waiting, s.err = false, err; err != nil {
		s.reply = nil
	} else if s.wanted {
		s.reply = append(s.reply[:0], reply...)
	}
	c.unanswered.Add(-1)
	s.answered <- struct{}{}
	return true
}

// await waits for the slot's answer, and reads if nobody else does. It reports
// false if ctx ends first.
func (c *Client) await(ctx context.Context, s *slot) bool {
	if c.reading.CompareAndSwap(false, true) {
		for more := true; more && len(s.answered) == 0; {
			more = c.readOne(ctx)
		}
		if c.mustRead() {
			go c.readForAll()
		}
	}
	select {
	case <-s.answered:
		return true
	default:
	}
	select {
	case <-s.answered:
		return true
	case <-ctx.Done():
		return false
	}
}

func (c *Client) readForAll() {
	for more := true; more; more = c.mustRead() {
		c.readOne(context.Background())
	}
}

// mustRead reports whether the reader is still needed, and otherwise resigns. A
// caller raises unanswered before it tries to read, so one of the two sees the other.
func (c *Client) mustRead() bool {
	if c.unanswered.Load() > 0 {
		return true
	}
	c.reading.Store(false)
	return c.unanswered.Load() > 0 && c.reading.CompareAndSwap(false, true)
}

// readOne hands the next message to its caller. It reports false if ctx has ended.
func (c *Client) readOne(ctx context.Context) bool {
	in, err := c.ch.Borrow(ctx)
	switch {
	case err == nil:
		err = c.deliver(in.Bytes())
		in.Release()
	case ctx.Err() != nil:
		return false
	case errors.Is(err, io.EOF):
		err = fmt.Errorf("the server closed the channel during the call: %w", io.ErrUnexpectedEOF)
	}
	if err != nil {
		c.fail(err)
	}
	return true
}

func (c *Client) deliver(message []byte) error {
	h, body, err := parse(message)
	switch {
	case err != nil:
		return err
	case h.kind == kindGoodbye:
		return ErrShutdown
	case h.kind == kindFailure:
		err = decodeError(h, body)
	case h.kind != kindReply:
		return protocolError("a message has kind %d", h.kind)
	}
	if h.slot >= len(c.slots) || !c.answer(&c.slots[h.slot], body, err) {
		return protocolError("it answers call %d, which was not made", h.slot)
	}
	return nil
}

// fail ends every call, now and later. The first cause stands.
func (c *Client) fail(cause error) {
	if c.err.CompareAndSwap(nil, &cause) && errors.Is(cause, syscall.EPROTO) {
		go c.ch.Close()
	}
	for i := range c.slots {
		c.answer(&c.slots[i], nil, c.failure())
	}
}

func (c *Client) failure() error {
	if cause := c.err.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Close closes the Channel. Calls in progress fail with net.ErrClosed, and their
// handlers' contexts end.
func (c *Client) Close() error {
	c.fail(net.ErrClosed)
	return c.ch.Close()
}
