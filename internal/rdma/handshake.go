package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/hostaddr"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

const (
	maxRetries = 7
	minMTU     = 256
	// assumedReadDepth is within what every iWARP driver in Linux accepts.
	assumedReadDepth = 16
	rnrTimer         = 12 // 0.64 ms, where the connection manager sets 655 ms
)

// locate finds the device and addresses that the ID has settled on.
func (ep *Endpoint) locate() error {
	route, err := ep.id.Route()
	if err != nil {
		return err
	}
	route.Local, route.Remote = unmap(route.Local), unmap(route.Remote)
	route.Local, route.Remote = withZone(route.Local, route.Local), withZone(route.Remote, route.Local)
	ep.Lock()
	defer ep.Unlock()
	ep.route = route
	if ep.listener != nil && !ep.successor {
		claimed, ok := ep.engine.config.Remotes.Claim(route.Remote)
		if !ok {
			return unavailable(report.Resources, "every port of %v has a connection here", route.Remote.Addr())
		}
		ep.claimed = claimed
	}
	return nil
}

// withZone gives a link-local IPv6 address the zone that TCP would give it, which
// is the name of the interface that has local.
func withZone(addr, local netip.AddrPort) netip.AddrPort {
	if ip := addr.Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
		if nic, ok := hostaddr.InterfaceOf(local.Addr()); ok {
			return netip.AddrPortFrom(ip.WithZone(nic.Name), addr.Port())
		}
	}
	return addr
}

// build makes the queue pair, in INIT with its receives posted. After a failure,
// teardown frees what there is. offer is the dialer's, at a listener.
func (ep *Endpoint) build(offer verbs.ECE) error {
	d, err := ep.engine.acquire(ep.route.Device, ep.route.Local.Addr())
	if err != nil {
		return err
	}
	ep.Lock()
	ep.device = d
	ep.needs.Receives, ep.needs.Sends = min(ep.needs.Receives, d.Limits.MaxQPRequests), min(ep.needs.Sends, d.maxSends)
	if d.IWARP() {
		ep.retries = maxRetries // TCP retransmits there, so a low count is never to blame
		ep.needs.DialerSendsFirst = true
	}
	ep.Unlock()

	port, err := d.port(ep.route.Port)
	if err != nil {
		return fmt.Errorf("query %s port %d: %w", d.Name, ep.route.Port, err)
	}
	if !port.Active {
		return portDown(d.Name, ep.route.Port)
	}
	if err := ep.allocate(); err != nil {
		return err
	}
	if err := d.add(ep, ep.qp.Number()); err != nil {
		return err
	}
	if err := ep.initialize(offer); err != nil {
		return err
	}
	d.works.Store(true)
	ep.Lock()
	defer ep.Unlock()
	ep.mtu = port.MTU
	ep.PostReceives(ep.needs.Receives)
	return nil
}

// initialize takes the queue pair to INIT, and settles the options to tell the
// peer, in the same order of calls as librdmacm.
func (ep *Endpoint) initialize(offer verbs.ECE) error {
	if ep.listener == nil {
		ep.ece = ep.qp.ECE()
	} else if offer.Vendor != 0 {
		if err := ep.qp.SetECE(offer); err != nil {
			return err
		}
	}
	err := ep.modify(verbs.StateInit, nil)
	if offer.Vendor != 0 {
		ep.ece = verbs.ECE{Vendor: offer.Vendor, Options: ep.qp.ECE().Options}
	}
	return err
}

func (ep *Endpoint) allocate() error {
	d, sends, receives := ep.device, ep.needs.Sends, ep.needs.Receives
	if err := ep.tenant.Register(d.Name, resources...); err != nil {
		return err
	}
	for _, r := range [...]quota.Resource{quota.Conn, quota.QP} {
		if r == quota.Conn && (ep.probe || ep.needs.Auxiliary) {
			continue
		}
		charge, err := ep.tenant.Charge(d.Name, r, 1)
		if err != nil {
			return err
		}
		ep.charges = append(ep.charges, charge)
	}
	buffers, err := ep.session.Prepare()
	if err != nil {
		return err
	}
	if ep.slot, err = d.cqs.Reserve(receives+sends, dispatcher{ep}); err != nil {
		if errors.Is(err, syscall.ENOMEM) {
			err = d.explain(err, quota.CQ, 0)
		}
		return err
	}
	if ep.needs.Auxiliary {
		ep.slot.Park() // until destroy
	}
	qp, err := d.createQP(verbs.QPConfig{CQ: ep.slot.CQ(), SendDepth: sends, RecvDepth: receives})
	if err != nil {
		return fmt.Errorf("create a queue pair on %s: %w", d.Name, d.explain(err, quota.QP, 0))
	}
	ep.Lock()
	ep.qp, ep.inline, ep.receives = qp, qp.Inline(), buffers
	ep.Unlock()
	ep.active.CompareAndSwap(nil, ep.slot)
	ep.slot.Attach(qp.Number())
	return nil
}

// createQP steps the inline size down until the device takes it: no query says
// what it would take.
func (d *Device) createQP(config verbs.QPConfig) (verbs.QP, error) {
	config.Inline = int(d.inline.Load())
	for {
		qp, err := d.pd.CreateQP(config)
		if err == nil {
			d.inline.Store(int32(config.Inline))
		}
		if !errors.Is(err, syscall.EINVAL) || config.Inline == 0 {
			return qp, err
		}
		config.Inline = inlineSizes[slices.IndexFunc(inlineSizes[:], func(size int) bool { return size < config.Inline })]
	}
}

// params returns this side's parameters, with the device's own READ depths.
func (ep *Endpoint) params() verbs.ConnParams {
	config, limits := &ep.engine.config, ep.device.Limits
	own := verbs.ConnParams{QP: ep.qp.Number(), RetryCount: config.RetryCount, RNRRetryCount: config.RNRRetryCount, ECE: ep.ece}
	if ep.needs.EndlessRNRRetry {
		own.RNRRetryCount = maxRetries
	}
	if ep.needs.Reads {
		own.ResponderResources, own.InitiatorDepth = uint8(min(limits.ResponderResources, 255)), uint8(min(limits.InitiatorDepth, 255))
	}
	return own
}

func (ep *Endpoint) greeting() []byte {
	ep.Lock()
	defer ep.Unlock()
	return ep.session.Greeting()
}

// agree lowers this side's READ depths to those in the peer's event, and gives
// the session the peer's private data. It returns the MTU that both ports allow.
func (ep *Endpoint) agree(own *verbs.ConnParams, theirs verbs.ConnParams) (mtu int, err error) {
	if ep.device.IWARP() { // irdma and erdma report 0 for a depth that they do not state
		theirs.ResponderResources = cmp.Or(theirs.ResponderResources, own.ResponderResources)
		theirs.InitiatorDepth = cmp.Or(theirs.InitiatorDepth, assumedReadDepth)
	}
	own.ResponderResources = min(own.ResponderResources, theirs.ResponderResources)
	own.InitiatorDepth = min(own.InitiatorDepth, theirs.InitiatorDepth)
	ep.Lock()
	defer ep.Unlock()
	ep.reads = int(own.InitiatorDepth)
	if mtu, err = ep.session.Agree(theirs.Private); err != nil {
		return 0, &report.Unavailable{Reason: report.Incompatible, Err: err}
	}
	if ep.needs.Reads && (own.InitiatorDepth == 0 || own.ResponderResources == 0) {
		return 0, unavailable(report.Incompatible, "the peer allows no RDMA READ, which keepalives need")
	}
	return min(max(ep.mtu, minMTU), cmp.Or(mtu, math.MaxInt)), nil
}

// activate takes the queue pair to RTS. The connection manager would use the
// dialer's MTU and READ depths even where the listener has less.
func (ep *Endpoint) activate(params verbs.ConnParams, mtu int) error {
	adjust := func(attr *verbs.QPAttr) {
		attr.PathMTU = min(attr.PathMTU, mtu)
		attr.ResponderResources = min(attr.ResponderResources, params.ResponderResources)
		attr.InitiatorDepth = min(attr.InitiatorDepth, params.InitiatorDepth)
		attr.RNRTimer = rnrTimer
		if code := ackTimeoutCode(ep.engine.config.AckTimeout); code > attr.AckTimeout || !ep.keepsSubnetTimeout(ep.device.info.Transport) {
			attr.AckTimeout = code
		}
		if ep.needs.EndlessRNRRetry {
			attr.RNRRetryCount = maxRetries
		}
	}
	if err := ep.modify(verbs.StateRTR, adjust); err != nil {
		return err
	}
	return ep.modify(verbs.StateRTS, adjust)
}

func (ep *Endpoint) modify(state verbs.QPState, adjust func(*verbs.QPAttr)) error {
	attr, err := ep.id.QPAttr(state)
	if err == nil {
		if adjust != nil {
			adjust(&attr)
		}
		err = ep.qp.Modify(&attr)
	}
	if err != nil {
		return fmt.Errorf("move a queue pair on %s to state %d: %w", ep.route.Device, state, err)
	}
	return nil
}

// keepsSubnetTimeout reports whether the ACK timeout may not fall below the one
// that a subnet manager derives from the path.
func (ep *Endpoint) keepsSubnetTimeout(t verbs.Transport) bool {
	return t == verbs.InfiniBand && ep.engine.config.AckTimeoutIsDefault
}

// setAckTimeout tells the connection manager the ACK timeout, from which it
// derives its own timers. The queue pair gets the timeout in activate.
func (ep *Endpoint) setAckTimeout(t verbs.Transport) error {
	if ep.keepsSubnetTimeout(t) {
		return nil
	}
	err := ep.id.SetAckTimeout(ackTimeoutCode(ep.engine.config.AckTimeout))
	if errors.Is(err, errors.ErrUnsupported) { // an old kernel lacks the option
		return nil
	}
	return err
}

// ackTimeoutCode returns the shortest timer, 4.096 µs << code, that lasts d. It
// may be 1% shorter, so that 537ms means the timer of 536.9 ms.
func ackTimeoutCode(d time.Duration) uint8 {
	code := uint8(1)
	for code < 31 && 4096*time.Nanosecond<<code < d-d/100 {
		code++
	}
	return code
}
