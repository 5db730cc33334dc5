package rdma

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbline/verbline/internal/link"
)

const noteDepth = 8

// A noteRing is a queue of at most noteDepth notes.
type noteRing struct {
	first, count int
	lengths      [noteDepth]uint8
	bytes        [noteDepth][link.MaxControl]byte
}

func (r *noteRing) push(note []byte) {
	i := (r.first + r.count) % noteDepth
	r.lengths[i] = uint8(copy(r.bytes[i][:], note))
	r.count++
}

// pop returns the oldest note, which is valid until the next push.
func (r *noteRing) pop() []byte {
	i := r.first
	r.first, r.count = (i+1)%noteDepth, r.count-1
	return r.bytes[i][:r.lengths[i]]
}

// notes have flow control of their own, so that they and the stream never wait
// for each other's reader.
type notes struct {
	in, out noteRing
	away    int // queued or sent, and not yet reported taken
	taken   int // and not yet reported

	// A waiter that finds it can go on passes a token to the next.
	room, news chan struct{}
}

func (n *notes) due() bool { return n.taken >= noteDepth/2 }

func (n *notes) report() uint8 {
	taken := n.taken
	n.taken = 0
	return uint8(taken)
}

func (n *notes) returned(count uint8) error {
	if count == 0 {
		return nil
	}
	if sent := n.away - n.out.count; int(count) > sent {
		return fmt.Errorf("it took %d notes and had %d", count, sent)
	}
	n.away -= int(count)
	signal(n.room)
	return nil
}

func (n *notes) arrived(note []byte) error {
	if n.in.count+n.taken == noteDepth {
		return errors.New("it sent more notes than there is room for")
	}
	n.in.push(note)
	signal(n.news)
	return nil
}

func (n *notes) wake() {
	signal(n.room)
	signal(n.news)
}

// SendControl implements link.Fabric.
func (c *conn) SendControl(ctx context.Context, note []byte) error {
	if len(note) > link.MaxControl {
		return fmt.Errorf("a note of %d bytes exceeds the limit of %d", len(note), link.MaxControl)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.usable() == nil && c.notes.away == noteDepth {
		if err := c.awaitToken(ctx, c.notes.room); err != nil {
			return err
		}
	}
	signal(c.notes.room)
	if err := c.usable(); err != nil {
		return err
	}
	c.notes.away++
	c.notes.out.push(note)
	c.transmit()
	return nil
}

// ReceiveControl implements link.Fabric. After the peer's Close it gives io.EOF.
func (c *conn) ReceiveControl(ctx context.Context, into *[link.MaxControl]byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.notes.in.count == 0 && c.err == nil && !c.rx.closed && !c.tx.closing {
		if err := c.awaitToken(ctx, c.notes.news); err != nil {
			return 0, err
		}
	}
	signal(c.notes.news)
	switch {
	case c.tx.closing:
		return 0, c.usable()
	case c.notes.in.count > 0:
		n := copy(into[:], c.notes.in.pop())
		c.notes.taken++
		c.transmit()
		return n, nil
	case c.rx.closed:
		return 0, io.EOF
	}
	return 0, c.err
}

// awaitToken waits without mu. It does not Park: a goroutine that waits for
// notes all the time would keep the queue armed under every spinning reader.
func (c *conn) awaitToken(ctx context.Context, ch <-chan struct{}) error {
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-ch:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
