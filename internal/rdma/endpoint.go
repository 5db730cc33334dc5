package rdma

import (
	"cmp"
	"net/netip"
	"sync"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

// An Endpoint is one end of a connection, as every protocol needs it: a queue
// pair with its handshake, its room in a completion queue, its pinned memory and
// quota charges, its faults and its teardown. A Session supplies the protocol.
//
// One mutex guards the endpoint and its session. Completions are dispatched
// under it, so nobody holds it across a wait, an allocation on the device, or a
// call of Spin, Park or Unpark. The caller of a method holds it, unless the
// method's comment says otherwise or the result is fixed by set-up.
type Endpoint struct {
	*Shared

	engine    *Engine
	session   Session
	listener  *Listener          // nil for the dialer
	steps     chan verbs.CMEvent // the dialer's progress
	probe     bool               // it only tests whether the peer answers, and is no connection
	successor bool               // see Succeed
	id        verbs.ID
	tag       uint64 // marks its work requests, since queue pair numbers are reused

	// tasks counts the goroutines that allocate or free for the endpoint, of which
	// set-up is the first. None starts once fault is set, and teardown waits for all.
	tasks    sync.WaitGroup
	stopping chan struct{} // closed when fault is set
	drained  wait.Signal   // the completion queue holds no more messages for it
	done     chan struct{} // closed when the device holds nothing of it

	// The lock of Shared guards the rest.

	// Fixed by set-up.
	needs    Needs // with the depths that the device allows
	device   *Device
	route    verbs.Route
	mtu      int
	reads    int // how many READs and atomics may be outstanding
	peer     *peer
	slot     *cqpool.Slot
	qp       verbs.QP
	inline   int
	receives *Memory
	charges  []*quota.Charge
	ece      verbs.ECE // what this side tells the peer
	retries  uint8     // the dialer's, which governs both ends

	// unanswered marks an iWARP dial that was given up. Some providers destroy its
	// objects only once they give up too.
	unanswered bool

	connected    bool      // the queue pair can receive
	disconnected bool      // by this side
	established  bool      // the queue pair may send
	polled       bool      // see KeepPolled
	heard        bool      // see TakeHeard
	finished     bool      // the queue pair is destroyed or reset
	resumable    Resumable // see Carry
	principal    *Endpoint // see Accompany
	owned        bool      // by a user, who calls Free
	fault        *fault    // why it stopped
	err          error     // what calls return, once all that arrived has been seen
	silent       int       // clock ticks since the peer last gave a sign of life

	posted  int // receives that have not completed
	next    int // the receive buffer that the next message arrives in
	batch   []verbs.SendRequest
	reposts []verbs.RecvRequest
	dropped []*Memory // are unmapped once the queue pair is destroyed
	pool    *blockPool
	block   *Memory // borrowed from pool
	counts  counts
	order   readOrder
}

// newEndpoint returns an endpoint whose first task, set-up, has begun. The
// caller has called Engine.begin for it. Only a fault ends it.
func (e *Engine) newEndpoint(protocol Protocol, tenant *quota.Group, listener *Listener) *Endpoint {
	ep := &Endpoint{
		engine:   e,
		Shared:   e.newShared(tenant),
		listener: listener,
		tag:      e.tags.Add(1) << tagShift,
		stopping: make(chan struct{}),
		drained:  wait.NewSignal(),
		done:     make(chan struct{}),
		retries:  e.config.RetryCount,
	}
	ep.session, ep.needs = protocol.NewSession(ep)
	ep.tasks.Add(1)
	e.use(1)
	return ep
}

// Device returns the device that carries the connection.
func (ep *Endpoint) Device() *Device { return ep.device }

// Dialed reports whether this side dialed.
func (ep *Endpoint) Dialed() bool { return ep.listener == nil }

// Depths returns the sizes of the two queues, and how many READs and atomics
// may be outstanding. The last is known only once the endpoint is Ready.
func (ep *Endpoint) Depths() (sends, receives, reads int) {
	return ep.needs.Sends, ep.needs.Receives, ep.reads
}

// MTU returns the MTU of the local port.
func (ep *Endpoint) MTU() int { return ep.mtu }

// Inline returns the most bytes that a request may carry inline.
func (ep *Endpoint) Inline() int { return ep.inline }

// Ready reports whether requests may be posted.
func (ep *Endpoint) Ready() bool { return ep.established && ep.fault == nil }

// AssignedPort returns the port that a listener's user sees in place of the
// dialer's own, which another open link of the Node has. It is 0 as a rule.
func (ep *Endpoint) AssignedPort() uint16 {
	if ep.claimed == ep.route.Remote {
		return 0
	}
	return ep.claimed.Port()
}

// AssignPort gives a dialer the listener's AssignedPort, in Session.Agree.
func (ep *Endpoint) AssignPort(port uint16) {
	ep.route.Local = netip.AddrPortFrom(ep.route.Local.Addr(), port)
}

// PortActive reports whether no event has said that the local port lacks a link.
func (ep *Endpoint) PortActive() bool { return !ep.device.portsDown[ep.route.Port].Load() }

func (ep *Endpoint) addrs() link.Addrs {
	if ep.successor {
		return link.Addrs{} // the connection keeps those that it began with
	}
	return link.Addrs{Local: ep.route.Local, Remote: cmp.Or(ep.claimed, ep.route.Remote)}
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}
