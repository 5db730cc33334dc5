package native

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

const controlDepth = 8

// A controlRing is a queue of at most controlDepth messages.
type controlRing struct {
	first, count int
	lengths      [controlDepth]uint8
	bytes        [controlDepth][link.MaxControl]byte
}

func (r *controlRing) push(message []byte) {
	i := (r.first + r.count) % controlDepth
	r.lengths[i] = uint8(copy(r.bytes[i][:], message))
	r.count++
}

// pop returns the oldest message, which is valid until the next push.
func (r *controlRing) pop() []byte {
	i := r.first
	r.first, r.count = (i+1)%controlDepth, r.count-1
	return r.bytes[i][:r.lengths[i]]
}

// controlMessages have flow control of their own, so that they and the stream never wait
// for each other's reader.
type controlMessages struct {
	in    controlRing
	out   controlRing // until the peer reports them taken
	sent  int         // of those in out
	taken int         // from in, and not yet reported

	// Totals modulo 256, for a resume.
	received, returned uint8

	// A waiter that finds it can go on notifies the next.
	room, arrival wait.Signal
}

func (n *controlMessages) due() bool { return n.taken >= controlDepth/2 }

func (n *controlMessages) report() uint8 {
	taken := n.taken
	n.taken = 0
	return uint8(taken)
}

// unsent reports whether next has a message.
func (n *controlMessages) unsent() bool { return n.sent < n.out.count }

func (n *controlMessages) next() []byte {
	i := (n.out.first + n.sent) % controlDepth
	n.sent++
	return n.out.bytes[i][:n.out.lengths[i]]
}

// peerTook drops the messages that the peer reports taken.
func (n *controlMessages) peerTook(count uint8) error {
	if count == 0 {
		return nil
	}
	if int(count) > n.sent {
		return fmt.Errorf("it took %d control messages and had %d", count, n.sent)
	}
	for range count {
		n.out.pop()
	}
	n.sent, n.returned = n.sent-int(count), n.returned+count
	n.room.Notify()
	return nil
}

// rewind goes on from the peer's totals, after a resume.
func (n *controlMessages) rewind(received, taken uint8) error {
	if err := n.peerTook(taken - n.returned); err != nil {
		return err
	}
	if int(received-taken) > n.sent {
		return fmt.Errorf("it claims to hold %d control messages, of the %d sent", received-taken, n.sent)
	}
	n.sent = int(received - taken)
	return nil
}

func (n *controlMessages) arrived(message []byte) error {
	if n.in.count+n.taken == controlDepth {
		return errors.New("it sent more control messages than there is room for")
	}
	n.in.push(message)
	n.received++
	n.arrival.Notify()
	return nil
}

func (n *controlMessages) wake() {
	n.room.Notify()
	n.arrival.Notify()
}

// SendControl implements link.Fabric.
func (c *conn) SendControl(ctx context.Context, message []byte) error {
	if len(message) > link.MaxControl {
		return fmt.Errorf("a control message of %d bytes exceeds the limit of %d", len(message), link.MaxControl)
	}
	c.Lock()
	defer c.Unlock()
	for c.usable() == nil && c.control.out.count == controlDepth {
		if err := c.await(ctx, c.control.room); err != nil {
			return err
		}
	}
	c.control.room.Notify()
	if err := c.usable(); err != nil {
		return err
	}
	c.control.out.push(message)
	c.transmit()
	return nil
}

// ReceiveControl implements link.Fabric. After the peer's Close it gives io.EOF,
// but only once no stripe can bring a write that the peer had started before.
func (c *conn) ReceiveControl(ctx context.Context, into *[link.MaxControl]byte) (int, error) {
	c.Lock()
	defer c.Unlock()
	for c.control.in.count == 0 && c.Err() == nil && (!c.rx.closed || c.striped()) && !c.tx.closing {
		if err := c.await(ctx, c.control.arrival); err != nil {
			return 0, err
		}
	}
	c.control.arrival.Notify()
	switch {
	case c.tx.closing:
		return 0, c.usable()
	case c.control.in.count > 0:
		n := copy(into[:], c.control.in.pop())
		c.control.taken++
		c.transmit()
		return n, nil
	case c.rx.closed:
		return 0, io.EOF
	}
	return 0, c.Err()
}

// await waits without the lock. It does not Park: a goroutine that waits for control
// messages all the time would keep the queue armed under every spinning reader.
func (c *conn) await(ctx context.Context, signal wait.Signal) error {
	c.Unlock()
	defer c.Lock()
	return signal.Wait(ctx)
}
