package softroce

import (
	"cmp"
	crand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// DeviceName is the name of a Driver's one device.
const DeviceName = "soft0"

const (
	portNumber = 1
	// gatherTime is how long an unhurried packet waits for others. Sent one by
	// one, each costs a system call and a wake-up of the peer.
	gatherTime = time.Millisecond
)

// A Driver is one software device on one IP address. It implements [verbs.Driver].
type Driver struct {
	addr    netip.Addr // without a zone
	name    string
	guid    uint64
	profile Profile
	hooks   Hooks
	carrier Carrier
	link    CarrierInfo
	served  sync.WaitGroup

	// mu guards what follows, the carrier's send side, and every object of the
	// device except where a CQ or a channel says otherwise. Registered memory is
	// touched only under it. Code that may have queued work releases it with unlock.
	mu       sync.Mutex
	clock    time.Time // read once for each hold of mu
	random   *rand.Rand
	icrc     wire.ICRC
	counts   [counterCount]uint64
	closed   bool
	removed  bool
	portDown bool
	devices  map[*device]struct{}
	cqs      []verbs.CQ
	qps      map[uint32]*qp
	keys     map[uint32]*mr
	peers    map[netip.Addr]*peer
	agent    agent

	// Work that unlock does, once for a whole batch of packets or requests.
	pendingAcks fifo[*qp]
	duePeers    fifo[*peer]
	brokenCQs   fifo[*cq]

	pauser  pauser // the carrier, if it is a socket
	handles int    // open devices and CM channels
	unused  timer  // pauses the carrier

	mayGather bool  // this hold of mu has queued only unhurried packets
	gathering timer // sends them, unless other packets take them along first
}

// New starts a device on UDP port 4791 of addr, which must be one of this
// host's addresses.
func New(addr netip.Addr) (*Driver, error) { return NewNamed(addr, DeviceName) }

// NewNamed is New for a further device of one Node.
func NewNamed(addr netip.Addr, name string) (*Driver, error) {
	if d, ok := StandIns.LoadAndDelete(addr); ok {
		return d.(*Driver), nil
	}
	return Start(addr, Options{Profile: Profile{Name: name}})
}

// Options are for tests and tunnels. The zero value is the device that New starts.
type Options struct {
	Profile Profile
	Hooks   Hooks
	// A Carrier takes the place of the socket. Keys, QP numbers and PSNs then
	// follow from Seed.
	Carrier     Carrier
	CarrierInfo CarrierInfo
	Seed        [32]byte
}

// Start is New with options.
func Start(addr netip.Addr, o Options) (_ *Driver, err error) {
	addr = addr.Unmap()
	fail := func(err error) (*Driver, error) { return nil, fmt.Errorf("start software RoCE on %v: %w", addr, err) }
	if !isUnicast(addr) {
		return fail(fmt.Errorf("it needs one unicast address of this host, such as 127.0.0.1: %w", syscall.EINVAL))
	}
	onSocket := o.Carrier == nil
	if onSocket {
		if o.Carrier, o.CarrierInfo, err = openSocket(addr); err != nil {
			return fail(err)
		}
		crand.Read(o.Seed[:])
	}
	if o.Profile, err = o.Profile.filled(o.CarrierInfo.MTU); err != nil {
		if onSocket {
			o.Carrier.Close()
		}
		return fail(err)
	}
	d := &Driver{
		addr: addr.WithZone(""), profile: o.Profile, carrier: o.Carrier, link: o.CarrierInfo,
		name:    cmp.Or(o.Profile.Name, DeviceName),
		hooks:   cmp.Or[Hooks](o.Hooks, noHooks{}),
		random:  rand.New(rand.NewChaCha8(o.Seed)),
		devices: map[*device]struct{}{},
		qps:     map[uint32]*qp{},
		keys:    map[uint32]*mr{},
		peers:   map[netip.Addr]*peer{},
	}
	// Linux takes a GUID and QP number that it knows for a stale connection,
	// so each start has a new GUID.
	d.guid = newGUID(d.random.Uint64())
	d.agent.init(d)
	d.gathering = timer{d: d, expired: func() {}} // the unlock that follows does the work
	d.served.Go(func() { d.carrier.Serve(d.receive) })
	d.mu.Lock()
	defer d.unlock()
	d.pauser, _ = d.carrier.(pauser)
	d.unused = timer{d: d, expired: func() { d.pauser.pause() }}
	d.opened(0)
	return d, nil
}

func isUnicast(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || addr.IsLoopback() || addr.IsLinkLocalUnicast()
}

// Addr returns the device's address.
func (d *Driver) Addr() netip.Addr { return d.addr }

// Close stops the device and frees its port. It tells peers nothing, as when
// a process is killed. Objects that are still open can only be closed.
func (d *Driver) Close() error {
	d.mu.Lock()
	first := !d.closed
	d.closed = true
	d.remove()
	d.unlock()
	if first {
		d.carrier.Close()
	}
	d.served.Wait()
	return nil
}

// remove ends all traffic, as when Linux removes a device.
func (d *Driver) remove() {
	if d.removed {
		return
	}
	d.removed = true
	for _, q := range d.qps {
		q.disconnect()
	}
	for dev := range d.devices {
		dev.removed = true
		if dev.fatal {
			dev.events.notify()
		}
	}
	d.agent.deviceRemoved()
}

// Devices implements [verbs.Driver].
func (d *Driver) Devices() ([]verbs.DeviceInfo, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.removed {
		return nil, fmt.Errorf("%w: the software device on %v is gone", verbs.ErrNoDevice, d.addr)
	}
	return []verbs.DeviceInfo{d.info()}, nil
}

func (d *Driver) info() verbs.DeviceInfo {
	info := verbs.DeviceInfo{Name: d.name, GUID: d.guid, Transport: verbs.RoCE, UserSpace: true, Ports: []verbs.Port{d.port()}}
	info.Addr, info.Driver, info.HostHasIWARP = d.addr, d.profile.Driver, d.profile.IWARP
	if d.profile.IWARP {
		info.Transport = verbs.IWARP
	} else if d.profile.InfiniBand {
		info.Transport = verbs.InfiniBand
	}
	return info
}

func (d *Driver) port() verbs.Port {
	return verbs.Port{Number: portNumber, Active: !d.portDown, MTU: d.profile.MTU, Interface: d.link.Interface}
}

// Open implements [verbs.Driver].
func (d *Driver) Open(name string) (verbs.Device, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if name != d.name || d.removed {
		return nil, fmt.Errorf("open %q: %w: %w", name, verbs.ErrNoDevice, syscall.ENODEV)
	}
	if err := d.hooks.Allocate(Object{Kind: Device}); err != nil {
		return nil, err
	}
	dev := &device{d: d}
	d.devices[dev] = struct{}{}
	d.opened(1)
	return dev, nil
}

// OpenCM implements [verbs.Driver].
func (d *Driver) OpenCM() (verbs.CM, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, fmt.Errorf("open the connection manager: %w", os.ErrClosed)
	}
	if err := d.hooks.Allocate(Object{Kind: CM}); err != nil {
		return nil, err
	}
	d.opened(1)
	return &cm{d: d}, nil
}

func (d *Driver) now() time.Time {
	if d.clock.IsZero() {
		d.clock = time.Now()
	}
	return d.clock
}

// unlock does the work that was put off while mu was held, sends the packets
// that came of it in one batch, and releases mu.
func (d *Driver) unlock() {
	for d.pendingAcks.len()+d.duePeers.len()+d.brokenCQs.len() > 0 {
		switch {
		case d.brokenCQs.len() > 0:
			d.brokenCQs.pop().failUsers()
		case d.pendingAcks.len() > 0:
			q := d.pendingAcks.pop()
			q.in.listed = false
			q.acknowledge()
		default:
			d.duePeers.pop().run()
		}
	}
	switch {
	case !d.mayGather:
		d.counts[sendErrors] += uint64(d.carrier.Flush())
		d.gathering.clear()
	case !d.gathering.isSet():
		d.gathering.set(gatherTime)
	}
	d.clock, d.mayGather = time.Time{}, false
	d.mu.Unlock()
}

func (d *Driver) transmit(to netip.Addr, tos uint8, p *wire.Packet) {
	if d.removed || d.portDown {
		return
	}
	packet, id := d.carrier.Reserve(to, tos, p.Size())
	p.Put(packet)
	d.icrc.Seal(packet, wire.Envelope{From: netip.AddrPortFrom(d.addr, wire.UDPPort), To: to, ID: id})
	d.counts[sentPackets]++
}

func (d *Driver) receive(batch []Datagram) {
	d.mu.Lock()
	defer d.unlock()
	if d.removed || d.portDown {
		return
	}
	for i := range batch {
		d.handle(&batch[i])
	}
}

func (d *Driver) handle(g *Datagram) {
	if g.Bounced {
		d.counts[bouncedPackets]++
		d.agent.bounce(g.From.Addr(), g.Data)
		return
	}
	d.counts[receivedPackets]++
	var p wire.Packet
	if p.Parse(g.Data) != nil {
		d.counts[malformedPackets]++
		return
	}
	if !d.intact(g) {
		d.counts[icrcErrors]++
		return
	}
	if p.Opcode == wire.Datagram {
		d.agent.receive(g.From.Addr(), &p)
		return
	}
	switch q := d.qps[p.QP]; {
	case q == nil:
		d.counts[strayPackets]++
		d.agent.unknownQP(g.From.Addr(), p.QP)
	case q.peer == nil || q.peer.addr != g.From.Addr():
		d.counts[strayPackets]++
	case p.Opcode.IsResponse():
		q.handleResponse(&p)
	default:
		q.handleRequest(&p)
	}
}

func (d *Driver) intact(g *Datagram) bool {
	e := wire.Envelope{From: g.From, To: d.addr, ID: g.ID}
	if d.link.KnowsID {
		return d.icrc.Check(g.Data, e)
	}
	return d.icrc.CheckAnyID(g.Data, e)
}

// unusedKey draws a number within mask that is not in use. It leaves out the
// lowest two and the highest, which are special as QP numbers.
func unusedKey[V any](d *Driver, used map[uint32]V, mask uint32) uint32 {
	for {
		key := d.random.Uint32() & mask
		if _, taken := used[key]; !taken && key > 1 && key != mask {
			return key
		}
	}
}

// refuse makes the error of a verb, with the errno that the kernel would give.
func refuse(errno syscall.Errno, format string, args ...any) error {
	return fmt.Errorf("%s: %s: %w", DeviceName, fmt.Sprintf(format, args...), errno)
}
