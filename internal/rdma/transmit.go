package rdma

import (
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
)

// IdlePinned is how many bytes an idle connection pins, before rounding to pages.
const IdlePinned = sendOffset + sendBuffers*frameSize

// The layout of conn.frames. Only the buffers are pinned.
const (
	sendOffset    = receiveDepth * frameSize
	baseInOffset  = 32 << 10
	baseOutOffset = baseInOffset + baseWindow
	framesSize    = baseOutOffset + baseWindow
)

// A work request's ID is the connection's tag, this bit, and for a send its
// sequence number.
const (
	idReceive = 1 << 32
	tagShift  = 33
)

// transmit posts all that is due and allowed, in one call of the driver. It is
// the only place that posts sends, and runs after every change that may let one
// go. The caller holds mu.
func (c *conn) transmit() {
	if c.fault != nil || !c.speaking {
		return
	}
	c.queueOperations()
	for more := true; more; {
		more = c.queueControl() || c.queueData()
	}
	if c.ackDue() && c.mayControl() {
		c.queueFrame(header{kind: frameAck}, nil)
	}
	c.queueProbe()
	if len(c.batch) == 0 {
		return
	}
	c.counts.posts++
	c.counts.requests += uint64(len(c.batch))
	_, err := c.qp.PostSend(c.batch)
	c.batch = c.batch[:0]
	if err != nil {
		c.failLocked(driverFault("post a send", err))
	}
}

func (c *conn) ackDue() bool {
	return c.tx.greet || c.credits.due() || c.rx.due() || c.notes.due()
}

func (c *conn) mayControl() bool { return c.credits.allowControl() && c.queue.allowsFrame(1, true) }

// queueControl queues the most urgent frame that is not data, if there is one.
func (c *conn) queueControl() bool {
	tx := &c.tx
	if tx.closed || !c.mayControl() {
		return false
	}
	switch {
	case c.rx.closed && !tx.closing:
		return false
	case c.rx.closed, tx.closing && tx.posted == tx.committed && c.notes.out.count == 0:
		tx.ended, tx.closed = true, true
		c.queueFrame(header{kind: frameClose}, nil)
		// On iWARP a send completes when it has left. Only an answer proves arrival.
		c.liveness.probeDue = c.device.iwarp()
	case c.notes.out.count > 0:
		note := c.notes.out.pop()
		c.queueFrame(header{kind: frameNote, length: uint32(len(note))}, note)
	case c.rx.offer.stage == offerDue:
		c.queueOffer()
	case tx.ending && !tx.ended && tx.posted == tx.committed:
		tx.ended = true
		c.queueFrame(header{kind: frameEnd}, nil)
		c.dropEndedStaging()
	default:
		return !tx.ending && c.queueResize()
	}
	return true
}

// queueData queues the stream's next frame: with the bytes if they fit or the
// window is the base one, and otherwise behind a WRITE of them.
func (c *conn) queueData() bool {
	tx := &c.tx
	if tx.posted == tx.released || c.rx.closed || !c.credits.allowData() {
		return false
	}
	limit := maxPayload
	if tx.staging != nil {
		limit = min(tx.piece(), c.device.maxMessage)
	}
	offset, n := tx.next(limit)
	write := n > maxPayload
	if !c.queue.allowsFrame(1, false) || write && !c.queue.allows(2, false) {
		return false
	}
	h := header{kind: frameData, length: uint32(n), partial: tx.post(n, write)}
	if write || h.partial {
		tx.demand.bulk += n
		c.considerGrowth()
	}
	if !write {
		c.queueFrame(h, tx.ring[offset:offset+n])
		return true
	}
	c.queueRequest(request{kind: requestWrite}, false, verbs.SendRequest{
		Opcode:     verbs.Write,
		Local:      tx.staging.buffer(offset, n),
		RemoteAddr: tx.target.Addr + uint64(offset),
		RKey:       tx.target.RKey,
	})
	h.kind = frameWritten
	c.queueFrame(h, nil)
	return true
}

// queueFrame completes h with all that the peer is owed, and queues the SEND.
func (c *conn) queueFrame(h header, payload []byte) {
	h.credits, h.notes, h.consumed = c.credits.spend(), c.notes.report(), c.rx.consumed
	c.rx.reported, c.tx.greet = c.rx.consumed, false

	offset := sendOffset + c.queue.takeBuffer()*frameSize
	buffer := c.frames.mem[offset : offset+frameSize]
	h.put(buffer)
	size := headerSize + copy(buffer[headerSize:], payload)

	work := verbs.SendRequest{Opcode: verbs.Send, Local: c.frames.buffer(offset, size)}
	if size <= c.inline {
		work.Flags = verbs.Inline
	}
	r := request{kind: requestFrame, through: c.tx.posted, last: h.kind == frameClose}
	if h.kind == frameWritten {
		r.kind = requestWritten
	}
	c.queueRequest(r, r.last || h.kind == frameWritten || h.kind == frameEnd, work)
}

func (c *conn) queueRequest(r request, signal bool, work verbs.SendRequest) {
	sequence, signaled := c.queue.push(r, signal)
	work.ID = c.tag | uint64(sequence)
	if signaled {
		work.Flags |= verbs.Signaled
	}
	c.batch = append(c.batch, work)
}

// sent retires the request with this sequence number, and those before it.
func (c *conn) sent(sequence uint32) {
	for c.queue.outstanding(sequence) {
		r := c.queue.pop()
		switch r.kind {
		case requestWrite:
		case requestFrame, requestWritten:
			if r.kind == requestWritten {
				c.tx.wrote(r.through)
				c.dropEndedStaging()
			}
			if !c.device.iwarp() {
				c.arrived(r)
			}
		case requestProbe:
			c.liveness.probing = false
			c.remote.fetches--
			c.arrived(r)
		case requestRemote, requestFetch:
			c.operated(r)
		}
	}
}

// arrived notes that the peer's device has all that was posted up to r.
func (c *conn) arrived(r request) {
	c.liveness.silent = 0
	c.tx.delivered = r.through
	if r.last {
		c.tx.closeAcknowledged = true
		c.bells[link.Send].ring(bellNews)
	}
}
