package rdma

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/watch"
	"github.com/verbline/verbline/quota"
)

const (
	// MinDepth is the least depth of a device's queues.
	MinDepth = 4
	// beaconSink is where keepalives land in the beacon, whose first byte peers read.
	beaconSink = 64
)

var resources = []quota.Resource{
	quota.HCAHandle, quota.HCAObject, quota.PD, quota.CQ, quota.QP, quota.MR, quota.PinnedBytes, quota.Conn,
}

// A Device is one opening of an adapter, from first use until it goes away or
// the engine closes.
type Device struct {
	engine *Engine
	Name   string

	// Fixed by open.
	info     verbs.DeviceInfo
	Limits   verbs.Limits
	maxSends int
	sentinel verbs.ID // bound to the device only to hear of its removal
	handle   verbs.Device
	watched  *watch.Entry
	pd       verbs.PD
	cqs      *cqpool.Pool
	beacon   *Memory
	charges  [2]*quota.Charge

	inline  atomic.Int32 // the size to ask for; it steps down when refused
	pinned  atomic.Int64
	users   sync.WaitGroup // none is added once gone is set
	pinning sync.Mutex     // held while pinning a block of send buffers
	works   atomic.Bool    // it has made a queue pair
	freed   chan struct{}

	portsDown [256]atomic.Bool // by the last event
	events    atomic.Uint64    // counts asynchronous events
	portMu    sync.Mutex
	ports     map[uint8]portState

	// Guarded by Engine.mu.
	gone          *fault
	endpoints     map[*Endpoint]uint32 // with the number of the queue pair
	peers         map[netip.Addr]*peer
	pools         map[*quota.Group]*blockPool
	registrations map[*Memory]struct{}
	past          counts // of the connections that have left
}

// IWARP reports whether the device speaks iWARP, where a send completes once it
// has left, and not once the peer has acknowledged it.
func (d *Device) IWARP() bool { return d.info.Transport == verbs.IWARP }

// MaxMessage returns the most bytes that one work request may move.
func (d *Device) MaxMessage() int { return int(min(max(d.Limits.MaxMessage, 1<<10), 1<<30)) }

// Beacon returns a byte that peers may READ as a keepalive, and the buffer into
// which this side READs theirs.
func (d *Device) Beacon() (link.Key, verbs.Buffer) {
	return d.beacon.Key(), d.beacon.Buffer(beaconSink, 1)
}

// ReadSink returns the rights that the destination of a READ needs. On iWARP the
// answer arrives as a remote write.
func (d *Device) ReadSink() verbs.Access {
	if d.IWARP() {
		return verbs.LocalWrite | verbs.RemoteWrite
	}
	return verbs.LocalWrite
}

// acquire returns the device, open and held. at is one of its addresses, if
// one is known.
func (e *Engine) acquire(name string, at netip.Addr) (*Device, error) {
	e.opening.Lock()
	defer e.opening.Unlock()
	e.mu.Lock()
	d := e.devices[name]
	e.mu.Unlock()
	if d != nil && d.hold() {
		return d, nil
	}
	if !e.begin() {
		return nil, errEngineClosed
	}
	d = &Device{
		engine:        e,
		Name:          name,
		freed:         make(chan struct{}),
		ports:         map[uint8]portState{},
		endpoints:     map[*Endpoint]uint32{},
		peers:         map[netip.Addr]*peer{},
		pools:         map[*quota.Group]*blockPool{},
		registrations: map[*Memory]struct{}{},
	}
	d.users.Add(1)
	err := d.open(at)
	if err == nil {
		err = d.publish()
	}
	if err != nil {
		d.lose(faultClosed)
		d.users.Done()
		<-d.freed
		return nil, err
	}
	e.emit(report.Event{Kind: report.EventDeviceUp, Device: name})
	return d, nil
}

func (d *Device) open(at netip.Addr) (err error) {
	e := d.engine
	node := e.config.Quota
	if d.info, err = e.lookUp(d.Name); err != nil {
		return err
	}
	if err := node.Register(d.Name, resources...); err != nil {
		return err
	}
	if d.charges[0], err = node.Charge(d.Name, quota.HCAHandle, 1); err != nil {
		return err
	}
	// The kernel does not let a device go while it is open, and Soft-RoCE tells
	// only bound IDs that it is going.
	if at.IsValid() {
		if err := d.bindSentinel(at); err != nil && !d.info.UserSpace {
			return fmt.Errorf("bind to %s at %v: %w", d.Name, at, err)
		}
	}
	handle, err := e.config.Driver.Open(d.Name)
	if err != nil {
		return d.explain(err, quota.HCAHandle, 0)
	}
	d.handle, d.Limits = handle, handle.Limits()
	if l := d.Limits; l.MaxQPRequests < MinDepth || l.InitiatorDepth < 1 || l.ResponderResources < 1 {
		return unavailable(report.Unsupported, "%s lacks RDMA READ, or queues of %d requests", d.Name, MinDepth)
	}
	if d.charges[1], err = node.Charge(d.Name, quota.PD, 1); err != nil {
		return err
	}
	pd, err := handle.AllocPD()
	if err != nil {
		return fmt.Errorf("allocate a protection domain on %s: %w", d.Name, d.explain(err, quota.PD, 0))
	}
	d.pd = pd
	page := os.Getpagesize()
	if d.beacon, err = d.newMemory(node, page, page, d.ReadSink()|verbs.RemoteRead); err != nil {
		return err
	}
	memlock, limited := d.memlockLimit()
	if !limited {
		memlock = 0
	}
	inline, sends := queuePairLimits(d.info, memlock)
	d.inline.Store(int32(inline))
	d.maxSends = min(sends, d.Limits.MaxQPRequests)
	queues := poolConfig(d.info, memlock, e.config.CQSize)
	queues.Quota = node
	d.cqs = cqpool.New(handle, queues)
	d.watched, err = e.watcher.Add(handle, d.nextEvent)
	return err
}

func (d *Device) bindSentinel(at netip.Addr) (err error) {
	d.sentinel, err = d.engine.createID(func(event verbs.CMEvent) {
		if event.Type == verbs.DeviceRemoval {
			d.lose(faultRemoved)
		}
	})
	if err != nil {
		return err
	}
	return d.sentinel.Bind(netip.AddrPortFrom(at, 0), false)
}

func (d *Device) publish() error {
	e := d.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return errEngineClosed
	case d.gone != nil:
		return d.goneError()
	}
	e.devices[d.Name] = d
	return nil
}

func (d *Device) goneError() error {
	return unavailable(report.NoDevice, "%s has just gone: %w", d.Name, syscall.ENODEV)
}

// port returns the state of a port. Asking is slow, so the answer for an active
// one serves until the device's next event, or for portLife.
func (d *Device) port(number uint8) (verbs.Port, error) {
	d.portMu.Lock()
	defer d.portMu.Unlock()
	events := d.events.Load()
	if last := d.ports[number]; last.Active && last.events == events && time.Since(last.read) < portLife {
		return last.Port, nil
	}
	port, err := d.handle.QueryPort(number)
	if err == nil {
		d.ports[number] = portState{port, events, time.Now()}
	}
	return port, err
}

const portLife = time.Second // a change of MTU raises no event

type portState struct {
	verbs.Port
	events uint64
	read   time.Time
}

// Gone reports whether the device has been lost or closed.
func (d *Device) Gone() bool {
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	return d.gone != nil
}

// hold keeps the device open until users.Done, unless it is gone.
func (d *Device) hold() bool {
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	if d.gone != nil {
		return false
	}
	d.users.Add(1)
	return true
}

// add lists a connection, which holds the device, for ticks and events.
func (d *Device) add(ep *Endpoint, qp uint32) error {
	e := d.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if d.gone != nil {
		return d.goneError()
	}
	d.endpoints[ep] = qp
	d.joinPeer(ep)
	e.startClock()
	return nil
}

// leave ends a connection's hold.
func (d *Device) leave(ep *Endpoint) {
	counts := ep.readCounts()
	d.engine.mu.Lock()
	delete(d.endpoints, ep)
	d.leavePeer(ep)
	d.past.add(counts)
	d.engine.mu.Unlock()
	d.users.Done()
}

var faultRemoved = deviceFault("the device was removed")

// lose fails the device's connections, and has it freed once they have let go.
// It does not block. The next use of the name opens the device afresh.
func (d *Device) lose(why *fault) {
	e := d.engine
	e.mu.Lock()
	if d.gone != nil {
		e.mu.Unlock()
		return
	}
	d.gone = why
	listed := e.devices[d.Name] == d
	if listed {
		delete(e.devices, d.Name)
		e.cache = deviceCache{}
	}
	endpoints := slices.Collect(maps.Keys(d.endpoints))
	e.mu.Unlock()

	if listed && why != faultClosed {
		e.emit(report.Event{Kind: report.EventDeviceDown, Device: d.Name, Detail: why.what})
	}
	for _, ep := range endpoints {
		ep.fail(why)
	}
	go d.free()
}

// free closes whatever open made. A dead device may refuse any of it, and
// closing the handle then frees the rest.
func (d *Device) free() {
	e := d.engine
	defer e.tasks.Done()
	defer close(d.freed)
	d.users.Wait()
	if d.watched != nil {
		d.watched.Remove()
	}
	e.mu.Lock()
	registrations := slices.Collect(maps.Keys(d.registrations))
	e.mu.Unlock()
	for _, r := range registrations {
		r.unpin()
	}
	if d.cqs != nil {
		_ = d.cqs.Close()
	}
	if d.beacon != nil {
		d.beacon.free()
	}
	if d.pd != nil {
		_ = d.pd.Close()
	}
	if d.handle != nil {
		_ = d.handle.Close()
	}
	if d.sentinel != nil {
		e.closeID(d.sentinel)
	}
	for _, charge := range d.charges {
		charge.Release()
	}
}
