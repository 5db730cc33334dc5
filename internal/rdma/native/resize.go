package native

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// The sender drives every change of window. To grow, it pins its staging ring,
// asks, and switches once the receiver has pinned and offered a window. To
// shrink it only switches. Pinning is slow, so it happens in the background while
// data goes on flowing. Everything here runs under the endpoint's lock.

type growthStage uint8

const (
	growthNone    growthStage = iota
	growthPinning             // the staging ring is being pinned
	growthPinned              // the Ask frame is due
	growthAsked
	growthGranted // the switch is due, and Reserve lends nothing until then
)

// growth is the sender's way to its next window.
type growth struct {
	stage   growthStage
	size    int
	staging *rdma.Memory
	target  link.Key
}

type offerStage uint8

const (
	offerNone offerStage = iota
	offerPinning
	offerDue
	offerMade
)

// offer is the receiver's answer to an Ask frame.
type offer struct {
	stage  offerStage
	pinned *rdma.Memory // nil refuses
	keyed  bool         // it is pinned for the present queue pair
}

func (c *conn) considerGrowth() {
	tx := &c.tx
	size := tx.demand.wants(tx.size)
	if tx.staging == nil {
		size = tx.demand.wants(baseWindow)
	}
	if size == 0 || size > tx.limit-tx.peerHeld || tx.growth.stage != growthNone || tx.finishing() || !tx.settled() || tx.unconfirmed {
		return
	}
	tx.growth = growth{stage: growthPinning, size: size}
	c.PinWindow(size, 0, func(a *rdma.Memory) {
		tx.growth.stage, tx.growth.staging = growthPinned, a
		if a == nil || tx.finishing() {
			c.abandonGrowth()
		}
	})
}

func (c *conn) abandonGrowth() {
	c.DropWindow(c.tx.growth.staging, false)
	c.tx.growth = growth{}
	c.tx.demand.rest = restPeriods
}

// queueResize queues the sender's next step to another window, if one is due.
func (c *conn) queueResize() bool {
	tx := &c.tx
	next, former := tx.growth, formerWindow{tx.window, tx.ring, tx.mapping}
	switch {
	case next.stage == growthPinned:
		tx.growth.stage = growthAsked
		c.queueFrame(header{kind: frameAsk, length: uint32(next.size)})
		return true
	case !tx.maySwitch() || !tx.drained():
		return false
	case next.stage == growthGranted:
		tx.ring = next.staging.Bytes
	case next.stage == growthNone && tx.mapping != nil && tx.demand.over() && tx.settled():
		tx.ring = c.base.Bytes[baseOutOffset:][:baseWindow]
	default:
		return false
	}
	resumable := c.resume.resumer != nil
	if c.DropWindow(tx.mapping, resumable); resumable {
		tx.former, tx.switches, tx.unconfirmed = former, tx.switches+1, true
	}
	tx.mapping, tx.staging, tx.target, tx.growth, tx.demand = next.staging, next.staging, next.target, growth{}, demand{}
	tx.switchTo(len(tx.ring))
	c.dropFormerWindow()
	c.queueFrame(header{kind: frameSwitch, length: uint32(next.size)})
	c.refill()
	c.Notify(link.Send)
	return true
}

func (c *conn) offered(size uint32, target link.Key) error {
	g := &c.tx.growth
	switch {
	case g.stage != growthAsked:
		return errors.New("it offered a window unasked")
	case size != 0 && uint64(size) != uint64(g.size):
		return fmt.Errorf("it offered a window of %d bytes when asked for %d", size, g.size)
	case size == 0 || c.tx.finishing():
		c.abandonGrowth()
	default:
		g.stage, g.target = growthGranted, target
	}
	return nil
}

// dropEndedStaging gives back the memory of a stream that has all been sent.
func (c *conn) dropEndedStaging() {
	tx := &c.tx
	if !tx.ended || tx.writes > 0 {
		return
	}
	c.DropWindow(tx.staging, tx.lent || c.resume.resumer != nil)
	c.DropWindow(tx.growth.staging, false)
	tx.staging, tx.growth.staging = nil, nil
}

func (c *conn) asked(size uint32) error {
	o := &c.rx.offer
	switch {
	case o.stage != offerNone:
		return errors.New("it asked for two windows at once")
	case size <= baseWindow || size&(size-1) != 0:
		return fmt.Errorf("it asked for a window of %d bytes", size)
	case size > maxWindow || int(size) > c.rx.limit:
		o.stage = offerDue
		return nil
	}
	o.stage = offerPinning
	c.PinWindow(int(size), verbs.LocalWrite|verbs.RemoteWrite, func(a *rdma.Memory) {
		*o = offer{offerDue, a, true}
		if c.rx.ended {
			c.withdrawOffer()
		}
	})
	return nil
}

func (c *conn) queueOffer() {
	var key [offerSize]byte
	h, o := header{kind: frameOffer}, &c.rx.offer
	o.stage = offerNone
	if o.pinned != nil {
		o.stage, h.length = offerMade, uint32(len(o.pinned.Bytes))
		putKey(&key, o.pinned.Key())
	}
	c.queueFrame(h, key[:])
}

func (c *conn) withdrawOffer() {
	c.DropWindow(c.rx.offer.pinned, false)
	c.rx.offer = offer{}
}

func (c *conn) switched(size uint32) error {
	rx := &c.rx
	ring, next := c.base.Bytes[baseInOffset:][:baseWindow], rx.offer.pinned
	switch {
	case size == 0 && rx.offer.stage == offerNone && rx.pinned != nil:
	case rx.offer.stage == offerMade && uint64(size) == uint64(len(next.Bytes)):
		ring = next.Bytes
	default:
		return fmt.Errorf("it switched to a window of %d bytes that was not on offer", size)
	}
	if err := rx.switchTo(len(ring)); err != nil {
		return err
	}
	rx.previousRing, rx.previousPinned = rx.ring, rx.pinned
	rx.ring, rx.pinned, rx.keyed, rx.offer = ring, next, rx.offer.keyed, offer{}
	rx.switches, rx.confirmDue = rx.switches+1, c.resume.resumer != nil
	if rx.behind() {
		c.DropWindow(rx.previousPinned, true) // every WRITE to it came before this frame
	}
	c.dropReadWindows()
	return nil
}

// dropReadWindows frees the windows that hold nothing unread and get no more.
func (c *conn) dropReadWindows() {
	rx := &c.rx
	if rx.previousPinned != nil && !rx.behind() {
		c.DropWindow(rx.previousPinned, false)
		rx.previousRing, rx.previousPinned = nil, nil
	}
	if rx.pinned != nil && rx.ended && rx.consumed == rx.visible {
		c.DropWindow(rx.pinned, false)
		rx.ring, rx.pinned = nil, nil
	}
}
