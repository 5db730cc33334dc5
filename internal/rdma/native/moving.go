package native

import (
	"errors"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma/onesided"
)

// moving is the state, on one queue pair, of the two exchanges that moves need.
//
// Before a move that nothing forces, the dialer sends Hold. Both ends then start
// no more operations, and the listener answers Hold once its own have ended. So no
// write is in flight when the queue pair goes.
//
// After a move, the holder of a key sends Lookup, and the owner answers with Key:
// the key of the same memory on the device that it is on now.
type moving struct {
	holdLeft int // seconds for which operations are held back
	holdDue  bool
	peerIdle bool // the listener has answered

	lookup lookupStage
	key    link.Key
	answer onesided.Translation

	returning int // see returnToFirstRail: seconds since then, plus one
}

type lookupStage uint8

const (
	lookupNone lookupStage = iota
	lookupPinning
	lookupDue
)

const holdSeconds = 3

// holdsOperations reports whether the next operation must wait.
func (c *conn) holdsOperations() bool { return c.moving.holdLeft > 0 && !c.operations.Begun() }

func (c *conn) hold() {
	m := &c.moving
	m.holdLeft, m.holdDue, m.peerIdle = holdSeconds, true, false
}

// queueMoving queues a frame of either exchange, if one is due.
func (c *conn) queueMoving() bool {
	var payload [offerSize]byte
	switch m := &c.moving; {
	case m.holdDue && (c.dialer || c.idle()):
		m.holdDue = false
		c.queueFrame(header{kind: frameHold})
	case m.lookup == lookupDue:
		m.lookup = lookupNone
		c.queueFrame(header{kind: frameKey, length: uint32(m.answer)}, putKey(&payload, m.key))
	case c.operations.WantsKey():
		c.queueFrame(header{kind: frameLookup}, putKey(&payload, c.operations.Ask()))
	case c.rx.confirmDue:
		c.rx.confirmDue = false
		c.queueFrame(header{kind: frameSwitched})
	default:
		return false
	}
	return true
}

// receivedMoving handles the frames that only a resumable connection has.
func (c *conn) receivedMoving(h header, payload []byte) error {
	m := &c.moving
	switch {
	case c.resume.resumer == nil:
		return errors.New("it sent a frame for resuming, which was not agreed")
	case h.kind == frameReset:
		c.PeerReset()
	case h.kind == frameSwitched && c.tx.unconfirmed:
		c.tx.unconfirmed = false
	case h.kind == frameHold && c.dialer:
		m.peerIdle = true
		c.resume.changed.Notify()
	case h.kind == frameHold:
		c.hold()
	case h.kind == frameKey:
		return c.operations.Translated(parseKey(payload), onesided.Translation(h.length))
	case h.kind == frameLookup && m.lookup == lookupNone:
		var answer onesided.Translation
		domain, device, key := c.operations.Home, c.Device(), parseKey(payload)
		m.lookup = lookupPinning
		c.Background(func() { key, answer = domain.KeyOn(device, key) }, func() { m.lookup, m.key, m.answer = lookupDue, key, answer })
	case h.kind == frameParted && c.railsAgreed:
		c.parted(h.length)
	case h.kind == frameWish && c.railsAgreed && c.dialer && h.length == wishForStripes:
		c.wantStripes()
	case h.kind == frameWish && c.railsAgreed && c.dialer:
		c.returnToFirstRail()
	default:
		return errors.New("it sent a frame for resuming out of turn")
	}
	return nil
}

func putKey(b *[offerSize]byte, key link.Key) []byte {
	order.PutUint64(b[:], key.Addr)
	order.PutUint32(b[8:], key.RKey)
	return b[:]
}

func parseKey(b []byte) link.Key { return link.Key{Addr: order.Uint64(b), RKey: order.Uint32(b[8:])} }
