package native

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
)

// IdlePinned is how many bytes an idle connection pins, before rounding to pages.
const IdlePinned = sendOffset + sendBuffers*smallFrame

// The layout of conn.base, whose first part is that of conn.frames. Only the buffers are pinned.
const (
	sendOffset    = receiveDepth * frameSize
	baseInOffset  = 16 << 10
	baseOutOffset = baseInOffset + baseWindow
	framesSize    = baseOutOffset + baseWindow
)

// Progress implements rdma.Session.
func (c *conn) Progress() {
	if c.Ready() {
		c.PostReceives(c.credits.repost())
		c.spill()
		c.transmit()
	}
}

// transmit posts all that is due and allowed, in one call of the driver. It is
// the only place that posts sends, and runs after every change that may let one
// go. The caller holds the lock.
//
// Data and operations leave one slot of the send queue free for other requests.
func (c *conn) transmit() {
	if !c.Ready() {
		return
	}
	c.refill()
	for c.operations.Waiting() && c.mayOperate() && !c.holdsOperations() && c.queue.Room() > 1 {
		if c.handOver() {
			continue
		}
		c.operations.Position = c.tx.posted
		piece, work, ok := c.operations.Next(c.keepalive.due)
		if !ok {
			break
		}
		c.queue.push(request{kind: requestPiece, piece: piece}, true, work)
	}
	if err := c.operations.Stuck(); err != nil {
		c.GiveUp(err)
		return
	}
	for more := true; more; {
		more = c.queueOther() || c.queueData()
	}
	if (c.ackDue || c.credits.due() || c.rx.due() || c.control.due()) && c.maySendOther() {
		c.queueAck()
	}
	c.queueProbe()
	c.post()
	c.committed = c.committed || c.dialer
	if !c.tx.unsent() || c.rx.closed {
		c.StopPolled()
	}
}

// mayOperate reports whether operations may be posted. Close ends that, but for a
// write that the stream waits for. None may follow the Close frame, which ends the leases.
func (c *conn) mayOperate() bool { return !c.tx.closing || !c.tx.closed && c.operations.HoldsStream() }

// maySendData reports whether a frame of the stream may be sent.
func (c *conn) maySendData() bool { return c.credits.allowData() && !c.operations.HoldsStream() }

func (c *conn) queueAck() {
	rx := &c.rx
	if !c.extended {
		c.queueFrame(header{kind: frameAck})
		return
	}
	rx.toldHeld, rx.toldUnread = rx.held(), rx.overflow.length
	var unread [unreadSize]byte
	order.PutUint32(unread[:], uint32(rx.toldUnread))
	c.queueFrame(header{kind: frameAck, length: uint32(rx.toldHeld)}, unread[:min(rx.toldUnread, 1)*unreadSize])
}

// maySendOther reports whether a frame that is not data may be sent.
func (c *conn) maySendOther() bool { return c.credits.allowOther() && c.queue.allowsFrame(0) }

// queueOther queues the most urgent frame that is not data, if there is one.
func (c *conn) queueOther() bool {
	tx := &c.tx
	if tx.closed || !c.maySendOther() {
		return false
	}
	a := &c.acceptance
	switch {
	case a.due && c.extended:
		a.due, tx.closed = false, a.answer == frameDeclined
		c.queueFrame(header{kind: a.answer})
		c.keepalive.due = c.keepalive.due || tx.closed && c.iwarp
	case c.heldDue(): // before another frame reports the same bytes consumed
		c.queueAck()
	case c.rx.closed && !tx.closing:
		return false
	case c.rx.closed, tx.closing && !tx.unsent() && !c.control.unsent():
		tx.ended, tx.closed = true, true
		c.queueFrame(header{kind: frameClose})
		// On iWARP a send completes when it has left. Only an answer proves arrival.
		c.keepalive.due = c.iwarp
	case c.queueMoving(), c.railsAgreed && (c.queueStriping() || c.queueReturn()):
	case tx.switchDue && tx.posted == tx.start:
		tx.switchDue = false
		h := header{kind: frameSwitch}
		if tx.size != baseWindow {
			h.length = uint32(tx.size)
		}
		c.queueFrame(h)
	case c.control.unsent():
		message := c.control.next()
		c.queueFrame(header{kind: frameControl, length: uint32(len(message))}, message)
	case c.rx.offer.stage == offerDue:
		c.queueOffer()
	case tx.ending && !tx.ended && !tx.unsent():
		tx.ended = true
		c.queueFrame(header{kind: frameEnd})
		c.dropEndedStaging()
	default:
		return !tx.finishing() && c.queueResize()
	}
	return true
}

// queueData queues the stream's next frame: with the bytes if they fit or the
// window is the base one, and otherwise behind a WRITE of them.
func (c *conn) queueData() bool {
	tx := &c.tx
	if tx.posted == tx.released || tx.switchDue && tx.posted == tx.start || c.rx.closed || !c.maySendData() {
		return false
	}
	limit := c.queue.payloadLimit()
	if tx.staging != nil {
		limit = min(tx.piece(), c.Device().MaxMessage())
	}
	w, ring := tx.ringAt(tx.posted)
	offset, n := tx.next(w, limit)
	write := n > c.queue.payloadLimit()
	if !c.queue.allowsFrame(1) || write && c.queue.Room() < 3 {
		return false
	}
	h := header{kind: frameData, length: uint32(n), partial: tx.post(n, write)}
	if write || h.partial {
		tx.demand.bulk += n
		c.considerGrowth()
	}
	if !write {
		c.queueFrame(h, ring[offset:offset+n])
		return true
	}
	c.queue.push(request{kind: requestWrite}, false, verbs.SendRequest{
		Opcode:     verbs.Write,
		Local:      tx.staging.Buffer(offset, n),
		RemoteAddr: tx.target.Addr + uint64(offset),
		RKey:       tx.target.RKey,
	})
	h.kind = frameWritten
	c.queueFrame(h)
	return true
}

// queueFrame completes h with all that the peer is owed, and queues the SEND of it
// and of the parts of its payload. It returns the payload in the send buffer.
func (c *conn) queueFrame(h header, payload ...[]byte) []byte {
	h.credits, h.taken, h.consumed = c.credits.spend(), c.control.report(), c.rx.consumed
	c.rx.reported, c.ackDue = c.rx.consumed, false

	size := headerSize
	for _, part := range payload {
		size += len(part)
	}
	memory, offset := c.takeBuffer(size)
	buffer := memory.Bytes[offset : offset+size]
	h.put(buffer)
	buffer = buffer[headerSize:]
	for _, part := range payload {
		buffer = buffer[copy(buffer, part):]
	}

	work := verbs.SendRequest{Opcode: verbs.Send, Local: memory.Buffer(offset, size)}
	if size <= c.Inline() {
		work.Flags = verbs.Inline
	}
	r := request{kind: requestFrame, through: c.tx.posted, last: h.kind == frameClose || h.kind == frameDeclined, large: size > smallFrame}
	switch h.kind {
	case frameWritten:
		r.kind = requestWritten
	case frameResume:
		r.through = 0 // what was posted before it went on another queue pair
	}
	signal := h.kind != frameData // so that the loss of a lone one shows: see tail.go
	if (h.kind == frameData || h.kind == frameWritten) && !h.partial {
		signal = c.signalWrite() || signal
	}
	c.queue.push(r, signal, work)
	return memory.Bytes[offset+headerSize : offset+size]
}

// Sent implements rdma.Session.
func (c *conn) Sent(sequence uint32) {
	c.tail.completed(sequence)
	for r, ok := c.queue.Pop(sequence); ok; r, ok = c.queue.Pop(sequence) {
		switch r.kind {
		case requestWrite:
		case requestFrame, requestWritten:
			c.queue.frameCompleted(r)
			if r.kind == requestWritten {
				c.tx.wrote(r.through)
				c.Notify(link.Send)
				c.dropEndedStaging()
			}
			if !c.iwarp {
				c.arrived(r)
			}
		case requestProbe:
			c.keepalive.posted = false
			c.operations.Probed()
			c.arrived(r)
		case requestPiece:
			if c.operations.Completed(r.piece) {
				c.Heard()
			}
		}
	}
}
