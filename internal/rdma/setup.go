package rdma

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	maxRetries = 7
	wantInline = 128 // mlx5 pins its send queue, whose entries double in size above 188
	minInline  = 32
	rnrTimer   = 12 // 0.64 ms, where the connection manager sets 655 ms
)

// newConn returns a connection that is in set-up, which is its first chore. The
// caller has begun a task for it. Only fail ends it.
func (e *Engine) newConn(tenant *quota.Group) *conn {
	token := func() chan struct{} { return make(chan struct{}, 1) }
	c := &conn{
		engine:   e,
		tenant:   e.payer(tenant),
		tag:      e.tags.Add(1) << tagShift,
		stopping: make(chan struct{}),
		drained:  token(),
		done:     make(chan struct{}),
		areas:    map[*area]struct{}{},
		notes:    notes{room: token(), news: token()},
		retries:  e.config.RetryCount,
	}
	for d := range c.bells {
		c.bells[d].token = token()
	}
	c.chores.Add(1)
	return c
}

// locate finds the device and addresses that the ID has settled on.
func (c *conn) locate() error {
	route, err := c.id.Route()
	if err != nil {
		return err
	}
	route.Local, route.Remote = unmap(route.Local), unmap(route.Remote)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.route = route
	return nil
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func (c *conn) addrs() link.Addrs { return link.Addrs{Local: c.route.Local, Remote: c.route.Remote} }

// build makes the queue pair, in INIT with its receives posted, and returns this
// side's greeting. After a failure, teardown frees what there is.
func (c *conn) build() (greeting, error) {
	d, err := c.engine.acquire(c.route.Device, c.route.Local.Addr())
	if err != nil {
		return greeting{}, err
	}
	receives, sends := min(receiveDepth, d.limits.MaxQPRequests), min(sendDepth, d.limits.MaxQPRequests)
	c.mu.Lock()
	c.device, c.credits.depth, c.queue.depth = d, receives, sends
	if d.iwarp() {
		c.retries = maxRetries // TCP retransmits there, so no failure is a count's fault
	}
	c.mu.Unlock()

	port, err := d.port(c.route.Port)
	if err != nil {
		return greeting{}, fmt.Errorf("query %s port %d: %w", d.name, c.route.Port, err)
	}
	if !port.Active {
		return greeting{}, portDown(d.name, c.route.Port)
	}
	if err := c.allocate(receives, sends); err != nil {
		return greeting{}, err
	}
	if err := d.enrol(c, c.qp.Number()); err != nil {
		return greeting{}, err
	}
	if err := c.modify(verbs.StateInit, nil); err != nil {
		return greeting{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.postReceives(receives)
	return greeting{
		version:   wireVersion,
		receives:  uint8(receives),
		mtu:       1 << (bits.Len(uint(min(max(port.MTU, minMTU), maxMTU))) - 1),
		beacon:    d.beacon.addr,
		beaconKey: d.beacon.rkey,
	}, nil
}

func (c *conn) allocate(receives, sends int) error {
	d := c.device
	if err := c.tenant.Register(d.name, resources...); err != nil {
		return err
	}
	for _, r := range [...]quota.Resource{quota.Conn, quota.QP} {
		charge, err := c.tenant.Charge(d.name, r, 1)
		if err != nil {
			return err
		}
		c.charges = append(c.charges, charge)
	}
	frames, err := d.newArea(c.tenant, framesSize, IdlePinned, verbs.LocalWrite)
	if err != nil {
		return err
	}
	c.mu.Lock()
	c.frames, c.areas[frames] = frames, struct{}{}
	c.rx.ring, c.rx.size = frames.mem[baseInOffset:][:baseWindow], baseWindow
	c.tx.ring, c.tx.size = frames.mem[baseOutOffset:][:baseWindow], baseWindow
	c.mu.Unlock()

	if c.slot, err = d.cqs.Reserve(receives+sends, c); err != nil {
		if errors.Is(err, syscall.ENOMEM) {
			err = d.explain(err, quota.CQ, 0)
		}
		return err
	}
	qp, err := d.createQP(verbs.QPConfig{CQ: c.slot.CQ(), SendDepth: sends, RecvDepth: receives})
	if err != nil {
		return fmt.Errorf("create a queue pair on %s: %w", d.name, d.explain(err, quota.QP, 0))
	}
	c.mu.Lock()
	c.qp, c.inline = qp, qp.Inline()
	c.mu.Unlock()
	c.slot.Attach(qp.Number())
	return nil
}

// createQP steps the inline size down until the device takes it: no query says
// what it would take.
func (d *device) createQP(config verbs.QPConfig) (verbs.QP, error) {
	config.Inline = int(d.inline.Load())
	for {
		qp, err := d.pd.CreateQP(config)
		if err == nil {
			d.inline.Store(int32(config.Inline))
		}
		if !errors.Is(err, syscall.EINVAL) || config.Inline == 0 {
			return qp, err
		}
		if config.Inline /= 2; config.Inline < minInline {
			config.Inline = 0
		}
	}
}

// terms returns this side's parameters, with the device's own READ depths.
func (c *conn) terms(g greeting) verbs.ConnParams {
	config, limits := &c.engine.config, c.device.limits
	return verbs.ConnParams{
		QP:                 c.qp.Number(),
		ResponderResources: uint8(min(limits.ResponderResources, 255)),
		InitiatorDepth:     uint8(min(limits.InitiatorDepth, 255)),
		RetryCount:         config.RetryCount,
		RNRRetryCount:      config.RNRRetryCount,
		Private:            g.encode(),
	}
}

// agree lowers own READ depths to those in the peer's event, and takes its greeting.
func (c *conn) agree(own *verbs.ConnParams, theirs verbs.ConnParams, peer greeting) error {
	own.ResponderResources = min(own.ResponderResources, theirs.ResponderResources)
	own.InitiatorDepth = min(own.InitiatorDepth, theirs.InitiatorDepth)
	if own.InitiatorDepth == 0 || own.ResponderResources == 0 {
		return unavailable(report.Incompatible, "the peer allows no RDMA READ, which keepalives need")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.peer, c.remote.depth = peer, int(own.InitiatorDepth)
	c.credits.have, c.credits.most = int(peer.receives), int(peer.receives)
	return nil
}

// activate takes the queue pair to RTS. The connection manager would use the
// dialer's MTU and READ depths even where the listener has less.
func (c *conn) activate(terms verbs.ConnParams, mtu int) error {
	adjust := func(attr *verbs.QPAttr) {
		attr.PathMTU = min(attr.PathMTU, mtu, c.peer.mtu)
		attr.ResponderResources = min(attr.ResponderResources, terms.ResponderResources)
		attr.InitiatorDepth = min(attr.InitiatorDepth, terms.InitiatorDepth)
		attr.RNRTimer = rnrTimer
	}
	if err := c.modify(verbs.StateRTR, adjust); err != nil {
		return err
	}
	return c.modify(verbs.StateRTS, adjust)
}

func (c *conn) modify(state verbs.QPState, adjust func(*verbs.QPAttr)) error {
	attr, err := c.id.QPAttr(state)
	if err == nil {
		if adjust != nil {
			adjust(&attr)
		}
		err = c.qp.Modify(&attr)
	}
	if err != nil {
		return fmt.Errorf("move a queue pair on %s to state %d: %w", c.route.Device, state, err)
	}
	return nil
}

// ackTimeoutCode returns the shortest timer, 4.096 µs << code, that lasts d. A
// hundredth is spared, so that 537ms means the timer of 536.9 ms.
func ackTimeoutCode(d time.Duration) uint8 {
	code := uint8(1)
	for code < 31 && 4096*time.Nanosecond<<code < d-d/100 {
		code++
	}
	return code
}
