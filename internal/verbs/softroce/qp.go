package softroce

import (
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A qp is a reliable connection: a requester and a responder that have one
// peer and fail together.
type qp struct {
	d      *Driver
	pd     *pd
	cq     *cq
	number uint32
	inline int
	closed bool

	state  verbs.QPState
	access verbs.Access
	peer   *peer // set exactly while packets flow
	peerQP uint32
	mtu    int
	tos    uint8
	// awaitsFirstMessage is iWARP's rule for the side that accepted.
	awaitsFirstMessage bool

	sends      workQueue[send]
	receives   workQueue[verbs.RecvRequest]
	inlineData []byte // inline bytes for each slot of sends

	out requester
	in  responder
}

// A workQueue holds requests by their number since the QP was made.
type workQueue[T any] struct {
	slots      []T
	head, tail uint64        // the oldest unfinished request, and the next to be posted
	freed      atomic.Uint64 // cq.Poll stores it, and full loads it
}

func (w *workQueue[T]) slot(n uint64) int { return int(n % uint64(len(w.slots))) }
func (w *workQueue[T]) at(n uint64) *T    { return &w.slots[w.slot(n)] }
func (w *workQueue[T]) empty() bool       { return w.head == w.tail }
func (w *workQueue[T]) full() bool        { return w.tail-w.freed.Load() >= uint64(len(w.slots)) }

func (p *pd) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	d := p.dev.d
	c, _ := config.CQ.(*cq)
	switch {
	case c == nil || c.dev != p.dev:
		return nil, refuse(syscall.EINVAL, "create a QP without a CQ of the same device")
	case min(config.SendDepth, config.RecvDepth) < 0 || max(config.SendDepth, config.RecvDepth) > d.profile.MaxQPRequests:
		return nil, refuse(syscall.EINVAL, "create a QP of %d sends and %d receives: the limit is %d", config.SendDepth, config.RecvDepth, d.profile.MaxQPRequests)
	case config.Inline < 0 || config.Inline > d.profile.MaxInline && !d.profile.TrimInline:
		return nil, refuse(syscall.EINVAL, "create a QP with %d bytes inline: the limit is %d", config.Inline, d.profile.MaxInline)
	}
	q := &qp{d: d, pd: p, cq: c, inline: min(config.Inline, d.profile.MaxInline)}
	q.sends.slots = make([]send, config.SendDepth)
	q.receives.slots = make([]verbs.RecvRequest, config.RecvDepth)
	q.inlineData = make([]byte, config.SendDepth*q.inline)
	q.out.timer = timer{d: d, expired: q.timedOut}
	q.out.early.timer = timer{d: d, expired: q.resendEarly}
	q.in.pacer = timer{d: d, expired: q.respond}

	d.mu.Lock()
	defer d.mu.Unlock()
	if err := p.dev.allocate(q.object(), p.closed || c.closed); err != nil {
		return nil, err
	}
	q.number = unusedKey(d, d.qps, wire.Mask24)
	d.qps[q.number] = q
	p.users++
	c.users++
	return q, nil
}

func (q *qp) object() Object {
	return Object{Kind: QP, QP: verbs.QPConfig{SendDepth: len(q.sends.slots), RecvDepth: len(q.receives.slots), Inline: q.inline}}
}

func (q *qp) ECE() verbs.ECE         { return verbs.ECE{} }
func (q *qp) SetECE(verbs.ECE) error { return nil }

func (q *qp) Number() uint32 { return q.number }
func (q *qp) Inline() int    { return q.inline }

func (q *qp) Close() error {
	q.d.mu.Lock()
	defer q.d.unlock()
	if err := q.pd.dev.retire(q.object(), &q.closed, 0); err != nil {
		return err
	}
	q.reset()
	delete(q.d.qps, q.number)
	q.pd.users--
	q.cq.users--
	return nil
}

// transition returns the attributes that a change of state needs, and those
// that it allows besides.
func transition(from, to verbs.QPState) (needed, allowed verbs.AttrMask, ok bool) {
	const initial = verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrAccess
	switch {
	case to == verbs.StateReset, to == verbs.StateError && from != verbs.StateReset:
		return 0, 0, true
	case from == verbs.StateReset && to == verbs.StateInit:
		return initial, 0, true
	case from == verbs.StateInit && to == verbs.StateInit:
		return 0, initial, true
	case from == verbs.StateInit && to == verbs.StateRTR:
		return verbs.AttrPath | verbs.AttrPathMTU | verbs.AttrPeerQP | verbs.AttrRecvPSN | verbs.AttrResponderResources | verbs.AttrRNRTimer,
			verbs.AttrAccess | verbs.AttrPKeyIndex, true
	case from == verbs.StateRTR && to == verbs.StateRTS:
		return verbs.AttrAckTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetryCount | verbs.AttrSendPSN | verbs.AttrInitiatorDepth,
			verbs.AttrAccess | verbs.AttrRNRTimer, true
	case from == verbs.StateRTS && to == verbs.StateRTS:
		return 0, verbs.AttrAccess | verbs.AttrRNRTimer, true
	}
	return 0, 0, false
}

func (q *qp) Modify(attr *verbs.QPAttr) error {
	q.d.mu.Lock()
	defer q.d.unlock()
	return q.modify(attr)
}

func (q *qp) modify(a *verbs.QPAttr) error {
	if q.closed {
		return os.ErrClosed
	}
	from, to, mask := q.state, q.state, a.Mask&^verbs.AttrState
	if a.Mask&verbs.AttrState != 0 {
		to = a.State
	}
	needed, allowed, ok := transition(from, to)
	if !ok || mask&^allowed != needed {
		return refuse(syscall.EINVAL, "move a QP from state %d to %d with attributes %#x", from, to, uint32(a.Mask))
	}
	if q.pd.dev.removed && to != verbs.StateError && to != verbs.StateReset {
		return refuse(syscall.EIO, "modify a QP: the device is gone")
	}
	if err := q.d.checkAttr(a); err != nil {
		return err
	}
	if mask&verbs.AttrAccess != 0 {
		q.access = a.Access
	}
	if mask&verbs.AttrRNRTimer != 0 {
		q.in.rnrTimer = a.RNRTimer
	}
	q.state = to
	switch {
	case to == verbs.StateReset:
		q.reset()
	case to == verbs.StateError:
		q.fail()
	case to == verbs.StateRTR:
		q.peerQP, q.mtu, q.tos = a.PeerQP&wire.Mask24, a.PathMTU, a.Path.TrafficClass
		q.peer = q.d.joinPeer(gidAddr(a.Path.GID))
		q.in.start(a)
	case to == verbs.StateRTS && from == verbs.StateRTR:
		q.startRequester(a)
	}
	return nil
}

func gidAddr(gid [16]byte) netip.Addr { return netip.AddrFrom16(gid).Unmap() }

func (d *Driver) checkAttr(a *verbs.QPAttr) error {
	has := func(field verbs.AttrMask) bool { return a.Mask&field != 0 }
	p, peer := &d.profile, gidAddr(a.Path.GID)
	switch {
	case has(verbs.AttrPort) && a.Port != portNumber:
		return refuse(syscall.EINVAL, "no port %d", a.Port)
	case has(verbs.AttrPKeyIndex) && a.PKeyIndex != 0:
		return refuse(syscall.EINVAL, "no partition key %d", a.PKeyIndex)
	case has(verbs.AttrPath) && (!isUnicast(peer) || peer.Is4() != d.addr.Is4()):
		return refuse(syscall.EINVAL, "no path from %v to %v", d.addr, peer)
	case has(verbs.AttrPathMTU) && (wire.MTUCode(a.PathMTU) == 0 || a.PathMTU > p.MTU):
		return refuse(syscall.EINVAL, "path MTU %d on a port whose MTU is %d", a.PathMTU, p.MTU)
	case has(verbs.AttrResponderResources) && int(a.ResponderResources) > p.ResponderResources:
		return refuse(syscall.EINVAL, "%d responder resources: the limit is %d", a.ResponderResources, p.ResponderResources)
	case has(verbs.AttrInitiatorDepth) && int(a.InitiatorDepth) > p.InitiatorDepth:
		return refuse(syscall.EINVAL, "initiator depth %d: the limit is %d", a.InitiatorDepth, p.InitiatorDepth)
	case has(verbs.AttrRetryCount) && a.RetryCount > 7, has(verbs.AttrRNRRetryCount) && a.RNRRetryCount > 7:
		return refuse(syscall.EINVAL, "retry counts go up to 7")
	case has(verbs.AttrAckTimeout) && a.AckTimeout > 31, has(verbs.AttrRNRTimer) && a.RNRTimer > 31:
		return refuse(syscall.EINVAL, "timer codes go up to 31")
	}
	return nil
}

func (q *qp) transmit(p *wire.Packet) {
	p.QP = q.peerQP
	q.d.transmit(q.peer.addr, q.tos, p)
}

func (q *qp) raise(t verbs.AsyncType) { q.pd.dev.raise(verbs.AsyncEvent{Type: t, QP: q.number}) }

// disconnect stops all traffic, and completes nothing.
func (q *qp) disconnect() {
	if q.peer == nil {
		return
	}
	q.out.timer.stop()
	q.out.early.timer.stop()
	q.in.pacer.stop()
	q.in.replies.truncate(0)
	q.peer.leave(q)
	q.peer = nil
}

// reset forgets the connection and its requests.
func (q *qp) reset() {
	q.disconnect()
	q.state, q.awaitsFirstMessage = verbs.StateReset, false
	q.sends.head, q.receives.head = q.sends.tail, q.receives.tail
	// Completions that are still in the CQ must not take these slots back.
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	q.sends.freed.Store(q.sends.tail)
	q.receives.freed.Store(q.receives.tail)
	for i := range q.cq.entries.len() {
		if e := q.cq.entries.at(i); e.freed == &q.sends.freed || e.freed == &q.receives.freed {
			e.upTo = e.freed.Load()
		}
	}
}

// fail moves the QP to the error state.
func (q *qp) fail() {
	q.disconnect()
	q.state = verbs.StateError
	q.flush()
}

func (q *qp) flush() {
	if q.state != verbs.StateError || q.d.hooks.WithholdsFlushes() {
		return
	}
	for !q.sends.empty() {
		q.completeSend(verbs.Flushed)
	}
	for !q.receives.empty() {
		q.completeRecv(verbs.Completion{Status: verbs.Flushed})
	}
}

// completeSend ends the oldest request of the send queue.
func (q *qp) completeSend(status verbs.Status) {
	s := q.sends.at(q.sends.head)
	q.sends.head++
	if status != verbs.Success || s.Flags&verbs.Signaled != 0 {
		q.cq.add(entry{verbs.Completion{ID: s.ID, QP: q.number, Status: status}, &q.sends.freed, q.sends.head})
	}
}

// completeRecv ends the oldest request of the receive queue, and fills in its ID and QP.
func (q *qp) completeRecv(c verbs.Completion) {
	c.ID, c.QP = q.receives.at(q.receives.head).ID, q.number
	q.receives.head++
	q.cq.add(entry{c, &q.receives.freed, q.receives.head})
}
