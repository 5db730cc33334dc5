package rdma

import (
	"io"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

// A conn is one end of a connection: a link.Link and a link.Fabric.
type conn struct {
	link.NoShortcuts

	engine   *Engine
	tenant   *quota.Group
	listener *Listener          // nil for the dialer
	steps    chan verbs.CMEvent // the dialer's progress
	id       verbs.ID
	tag      uint64 // marks its work requests, since queue pair numbers are reused

	// chores counts the goroutines that allocate or free for the connection,
	// set-up first. None starts once fault is set, and teardown waits for all.
	chores   sync.WaitGroup
	stopping chan struct{} // closed when fault is set
	drained  chan struct{} // has a token when the completion queue holds no more for it
	done     chan struct{} // closed when the device holds nothing of it

	bells   [2]bell
	waiters [2]wait.Waiter

	// mu guards the rest. Completions are dispatched under it, so it is never
	// held across a wait, an allocation on the device, or a call of slot.
	mu sync.Mutex

	// Fixed by set-up.
	device  *device
	route   verbs.Route
	slot    *cqpool.Slot
	qp      verbs.QP
	inline  int
	frames  *area // receive and send buffers, then the two base rings
	charges []*quota.Charge
	peer    greeting
	retries uint8 // the dialer's, which governs both ends

	// unanswered marks an iWARP dial that was given up. The kernel destroys its
	// objects only once the provider gives up too.
	unanswered bool

	connected    bool   // the queue pair can receive
	disconnected bool   // by this side
	speaking     bool   // frames may go out: iWARP wants the dialer's first
	owned        bool   // by a user, who calls Free
	fault        *fault // why it stopped
	err          error  // what calls return, once all that arrived has been seen

	credits  credits
	filled   int // the receive buffer that the next frame arrives in
	queue    sendQueue
	batch    []verbs.SendRequest
	reposts  []verbs.RecvRequest
	tx       sender
	rx       receiver
	notes    notes
	remote   operations
	liveness liveness
	areas    map[*area]struct{} // the windows that are still mapped
	counts   counts
}

var (
	_ link.Link   = (*conn)(nil)
	_ link.Fabric = (*conn)(nil)
)

// sender is the state of the outgoing stream.
type sender struct {
	outflow
	ring      []byte
	staging   *area // of ring, unless that is the base one
	target    link.Key
	lent      bool
	delivered uint64 // the peer's device has acknowledged this much
	greet     bool   // a frame is due, whatever it says
	demand    demand
	growth    growth

	ending, ended     bool // CloseWrite was called; its frame was posted
	closing, closed   bool // the same for Close
	closeAcknowledged bool
}

// receiver is the state of the incoming stream.
type receiver struct {
	inflow
	ring, previousRing []byte
	area, previousArea *area // nil for the base ring
	offer              offer

	ended, closed bool // by the peer
}

// Bind implements link.Link.
func (c *conn) Bind(link.Owner) {}

// Info implements link.Link.
func (c *conn) Info() link.Info {
	return link.Info{Device: c.route.Device, Identity: c.peer.identity, Fabric: c}
}

// Reserve implements link.Link.
func (c *conn) Reserve(want int) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	tx := &c.tx
	if err := c.sendError(); err != nil {
		return nil, err // lent stays: whoever held a loan that is now void may still write to it
	}
	tx.lent = false
	offset, n := c.room()
	if n == 0 {
		tx.demand.starved = true
		tx.release()
		c.transmit()
		if offset, n = c.room(); n == 0 {
			c.bells[link.Send].seen()
			return nil, nil
		}
	}
	tx.lent = true
	end := offset + min(n, want)
	return tx.ring[offset:end:end], nil
}

func (c *conn) room() (offset, n int) {
	if c.fault != nil || c.tx.growth.stage == growthGranted {
		return 0, 0
	}
	return c.tx.room()
}

// sendError says why nothing more can be written.
func (c *conn) sendError() error {
	switch {
	case c.rx.closed:
		return c.describe(faultPeerClosed)
	case c.err != nil:
		return c.err
	case c.tx.ending:
		return c.describe(faultEnded)
	}
	return nil
}

// Commit implements link.Link.
func (c *conn) Commit(n int, more bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.sendError(); err != nil {
		return err
	}
	c.tx.lent = false
	if c.fault != nil && n > 0 {
		return c.describe(c.fault)
	}
	c.tx.commit(n, more)
	c.transmit()
	return nil
}

// CloseWrite implements link.Link.
func (c *conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil && !c.rx.closed {
		return c.err
	}
	c.tx.ending = true
	c.tx.release()
	c.transmit()
	return nil
}

// Peek implements link.Link.
func (c *conn) Peek() ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	rx := &c.rx
	offset, n := rx.unread()
	switch {
	case n > 0 && rx.behind():
		return rx.previousRing[offset : offset+n : offset+n], nil
	case n > 0:
		return rx.ring[offset : offset+n : offset+n], nil
	case rx.ended:
		return nil, io.EOF
	}
	c.bells[link.Recv].seen()
	return nil, c.err
}

// Release implements link.Link.
func (c *conn) Release(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rx.consumed += uint64(n)
	c.dropReadWindows()
	if c.rx.due() {
		c.transmit()
	}
}

// Wait implements link.Link.
func (c *conn) Wait(d link.Direction) {
	b := &c.bells[d]
	if !b.rung() && !c.slot.Spin(&c.waiters[d], b.rung) {
		c.slot.Park()
		b.park()
		c.slot.Unpark()
	}
	b.reset()
}

// Wake implements link.Link.
func (c *conn) Wake(d link.Direction) { c.bells[d].ring(bellWoken) }

// usable says why notes and operations can no longer be sent.
func (c *conn) usable() error {
	switch {
	case c.tx.closing:
		return net.ErrClosed
	case c.rx.closed:
		return c.describe(faultPeerClosed)
	case c.fault != nil:
		return c.describe(c.fault)
	}
	return nil
}

// signal leaves a token in a channel of capacity one.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
