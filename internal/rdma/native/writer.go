package native

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
)

// sender is the state of the outgoing stream.
type sender struct {
	outflow
	ring         []byte
	mapping      *rdma.Memory // holds ring, unless that is the base one
	staging      *rdma.Memory // mapping, while it is pinned and the peer's window has a key
	target       link.Key
	lent         bool
	lentOverflow bool     // the loan is in overflow, and not in ring
	overflow     overflow // committed bytes that have not fitted in ring yet
	limit        int      // the most bytes that the peer's reader may be behind
	peerHeld     int      // the peer's last receiver.held
	delivered    uint64   // the peer's device has acknowledged this much
	peerUnread   int      // the bytes in the peer's overflow, as last reported
	run          run
	demand       demand
	growth       growth

	// For a resume.
	former      formerWindow
	switches    uint8 // how many have been made
	unconfirmed bool  // the peer is not known to have the last Switch frame
	switchDue   bool  // that frame is sent again, after the bytes before it

	ending, ended     bool // CloseWrite was called; its frame was posted
	closing, closed   bool // the same for Close
	closeAcknowledged bool
}

// unsent reports whether committed bytes have not been posted.
func (tx *sender) unsent() bool {
	return tx.posted != tx.committed || tx.overflow.length > 0 || tx.switchDue
}

// finishing reports whether the ring has the last bytes of the stream.
func (tx *sender) finishing() bool { return tx.ending && tx.overflow.length == 0 }

// maySwitch reports whether the next window could start after the bytes in the
// ring. It must keep the cells of the overflow where they are.
func (tx *sender) maySwitch() bool {
	return !tx.lent && !tx.unconfirmed && (tx.overflow.length == 0 || tx.offset(tx.committed)%cell == 0)
}

// Reserve implements link.Link.
func (c *conn) Reserve(want int) ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	tx := &c.tx
	if want > smallPayload || tx.unsent() {
		c.borrowBlock()
	}
	if err := c.sendError(); err != nil {
		return nil, err // lent stays: whoever held a loan that is now void may still write to it
	}
	tx.lent, tx.lentOverflow = false, false
	room := c.ringRoom()
	if len(room) == 0 {
		tx.demand.starved = true
		tx.release()
		c.transmit()
		room = c.ringRoom()
	}
	if len(room) == 0 {
		room, tx.lentOverflow = c.overflowRoom(), true
	}
	if len(room) == 0 {
		c.Seen(link.Send)
		return nil, nil
	}
	tx.lent = true
	n := min(len(room), want)
	return room[:n:n], nil
}

// ringRoom returns the part of the staging ring that the next bytes may go to.
func (c *conn) ringRoom() []byte {
	tx := &c.tx
	if !c.Ready() || tx.growth.stage == growthGranted || tx.overflow.length > 0 {
		return nil
	}
	offset, n := tx.room()
	return tx.ring[offset : offset+n]
}

// Commit implements link.Link. While the endpoint is stopping it takes the bytes
// without an error, since a Close from the peer may still be on its way here.
func (c *conn) Commit(n int, more bool) error {
	c.Lock()
	defer c.Unlock()
	tx := &c.tx
	if err := c.sendError(); err != nil {
		return err
	}
	if tx.lent = false; tx.lentOverflow {
		tx.overflow.add(n)
	} else {
		tx.commit(n, more)
	}
	if tx.lentOverflow = false; more {
		c.transmit()
	} else {
		c.flush()
	}
	return nil
}

// flush is transmit for a caller that may not wait in the link afterwards. What
// it leaves unsent then goes as soon as credits return.
func (c *conn) flush() {
	c.transmit()
	if c.tx.unsent() && !c.rx.closed {
		c.KeepPolled()
	}
}

// Put implements link.Link. It sends a small write under one hold of the lock. If that can
// leave at once, it goes straight into a frame. Otherwise it joins the bytes that wait in the ring.
func (c *conn) Put(f link.Framing, p []byte) bool {
	var prefix [8]byte
	order.PutUint64(prefix[:], f.Prefix(len(p)))
	head := prefix[:f.Size()]
	n := len(head) + len(p)
	if n == 0 || n > maxPayload {
		return false
	}
	c.Lock()
	defer c.Unlock()
	tx := &c.tx
	direct := !tx.unsent() && c.maySendData() && c.queue.allowsFrame(1)
	if c.queue.block == nil && (n > smallPayload || !direct) {
		return false // Reserve borrows one
	}
	room := c.ringRoom()
	if tx.ending || c.rx.closed || len(room) < n {
		return false
	}
	tx.commit(n, false)
	if !direct {
		copy(room[copy(room, head):], p)
		c.flush()
		return true
	}
	tx.next(tx.window, n)
	tx.post(n, false)
	buffer := c.queue.buffer
	payload := c.queueFrame(header{kind: frameData, length: uint32(n)}, head, p)
	c.queue.direct[buffer] = directFrame{tx.posted - uint64(n), payload}
	c.post()
	return true
}

// CloseWrite implements link.Link.
func (c *conn) CloseWrite() error {
	c.Lock()
	defer c.Unlock()
	if c.Err() != nil && !c.rx.closed {
		return c.Err()
	}
	c.tx.ending = true
	c.tx.release()
	c.flush()
	return nil
}
