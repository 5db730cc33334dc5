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
	// A Client has no goroutine of its own. One of the waiting callers reads for
	// all, so a lone caller never waits for another goroutine to be scheduled.
	ch     *verbline.Channel
	slots  []slot
	unused chan *slot
	reader chan struct{} // holds a token while nobody reads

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
	c := &Client{ch: ch, slots: make([]slot, h.code), unused: make(chan *slot, h.code), reader: make(chan struct{}, 1)}
	for i := range c.slots {
		c.slots[i].index, c.slots[i].answered = i, make(chan struct{}, 1)
		c.unused <- &c.slots[i]
	}
	c.reader <- struct{}{}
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
		s.answer(nil, err)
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
	ctx := context.Background()
	_ = c.ch.Send(ctx, header{kind: kindCancel, slot: s.index}.put(&s.header)) // await meets a failure again
	c.await(ctx, s)
	c.unused <- s
}

// answer ends the slot's call, and reports false if it has none.
func (s *slot) answer(reply []byte, err error) bool {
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
	s.answered <- struct{}{}
	return true
}

// await waits for the slot's answer, reading for all callers if nobody else does.
// It reports false if ctx ends first.
func (c *Client) await(ctx context.Context, s *slot) bool {
	select {
	case <-c.reader:
	default:
		select {
		case <-c.reader:
		case <-s.answered:
			return true
		case <-ctx.Done():
			return false
		}
	}
	for len(s.answered) == 0 && c.readOne(ctx) {
	}
	c.reader <- struct{}{}
	select {
	case <-s.answered:
		return true
	default:
		return false
	}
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
	if h.slot >= len(c.slots) || !c.slots[h.slot].answer(body, err) {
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
		c.slots[i].answer(nil, c.failure())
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
