package softroce

import (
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

// A carrier moves datagrams for one device: a socket, or a place on a Network.
type carrier interface {
	// route returns the largest path MTU towards an address, or why it is out of reach.
	route(to netip.Addr) (mtu int, err error)
	// reserve queues a datagram, which the caller fills in before its next
	// call, and says which IPv4 identification it will have.
	reserve(to netip.Addr, tos uint8, size int) (packet []byte, id uint16)
	// flush sends what is queued without waiting, and counts the datagrams
	// that it could not send.
	flush() (failed int)
	// serve delivers batches, which it lends for the call, until close.
	serve(deliver func([]datagram))
	close()
}

// carrierInfo describes a carrier.
type carrierInfo struct {
	iface   string
	mtu     int  // the largest path MTU
	buffer  int  // bytes that the kernel holds for the device, overhead included
	knowsID bool // datagram.id is a fact and not a guess
}

type datagram struct {
	from netip.AddrPort
	id   uint16
	data []byte
	// bounced marks the start of one of our own packets, which from has
	// returned because nothing has its port.
	bounced bool
}

// A Driver is one software device on one IP address. It implements [verbs.Driver].
type Driver struct {
	addr    netip.Addr // without a zone
	guid    uint64
	profile Profile
	carrier carrier
	link    carrierInfo
	served  sync.WaitGroup

	// mu guards what follows, the carrier's send side, and every object of the
	// device except where a CQ or a channel says otherwise. Registered memory is
	// touched only under it. Whatever may have queued work releases it with unlock.
	mu       sync.Mutex
	clock    time.Time // read once for each hold of mu
	random   *rand.Rand
	icrc     wire.ICRC
	counts   [counterCount]uint64
	closed   bool
	removed  bool
	portDown bool
	devices  map[*device]struct{}
	cqs      []*cq
	qps      map[uint32]*qp
	keys     map[uint32]*mr
	peers    map[netip.Addr]*peer
	agent    agent
	injected injections

	// Work that unlock does, once for a whole batch of packets or requests.
	owingAcks fifo[*qp]
	duePeers  fifo[*peer]
	brokenCQs fifo[*cq]

	mayGather bool  // this hold of mu has queued only unhurried packets
	gathering alarm // sends them, unless other packets take them along first
}

// New starts a device on UDP port 4791 of addr, which must be one of this
// host's addresses.
func New(addr netip.Addr) (*Driver, error) { return NewWithProfile(addr, Profile{}) }

// NewWithProfile is New for a device with the given limits.
func NewWithProfile(addr netip.Addr, profile Profile) (*Driver, error) {
	addr = addr.Unmap()
	if err := checkAddr(addr); err != nil {
		return nil, err
	}
	c, link, err := openSocket(addr)
	if err != nil {
		return nil, fmt.Errorf("start software RoCE on %v: %w", addr, err)
	}
	var seed [32]byte
	crand.Read(seed[:])
	d, err := newDriver(addr, profile, c, link, seed)
	if err != nil {
		c.close()
		return nil, err
	}
	d.start()
	return d, nil
}

func isUnicast(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || addr.IsLoopback() || addr.IsLinkLocalUnicast()
}

func checkAddr(addr netip.Addr) error {
	if !isUnicast(addr) {
		return fmt.Errorf("start software RoCE on %v: it needs one unicast address of this host, such as 127.0.0.1: %w", addr, syscall.EINVAL)
	}
	return nil
}

func newDriver(addr netip.Addr, profile Profile, c carrier, link carrierInfo, seed [32]byte) (*Driver, error) {
	profile, err := profile.filled(link.mtu)
	if err != nil {
		return nil, fmt.Errorf("start software RoCE on %v: %w", addr, err)
	}
	d := &Driver{
		addr: addr.WithZone(""), profile: profile, carrier: c, link: link,
		random:  rand.New(rand.NewChaCha8(seed)),
		devices: map[*device]struct{}{},
		qps:     map[uint32]*qp{},
		keys:    map[uint32]*mr{},
		peers:   map[netip.Addr]*peer{},
	}
	// Linux takes a GUID and QP number that it knows for a stale connection,
	// so each start has a new GUID: a locally administered one.
	d.guid = d.random.Uint64()>>8 | 0x02<<56
	d.agent.init(d)
	d.gathering = alarm{d: d, ring: func() {}} // the unlock that follows does the work
	return d, nil
}

func (d *Driver) start() { d.served.Go(func() { d.carrier.serve(d.receive) }) }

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
		d.carrier.close()
	}
	d.served.Wait()
	return nil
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
	info := verbs.DeviceInfo{Name: DeviceName, GUID: d.guid, Transport: verbs.RoCE, UserSpace: true, Ports: []verbs.Port{d.port()}}
	if d.profile.IWARP {
		info.Transport = verbs.IWARP
	}
	return info
}

func (d *Driver) port() verbs.Port {
	return verbs.Port{Number: portNumber, Active: !d.portDown, MTU: d.profile.MTU, Interface: d.link.iface}
}

// Open implements [verbs.Driver].
func (d *Driver) Open(name string) (verbs.Device, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if name != DeviceName || d.removed {
		return nil, fmt.Errorf("open %q: %w: %w", name, verbs.ErrNoDevice, syscall.ENODEV)
	}
	if err := d.allocate(Device); err != nil {
		return nil, err
	}
	dev := &device{d: d}
	d.devices[dev] = struct{}{}
	return dev, nil
}

// OpenCM implements [verbs.Driver].
func (d *Driver) OpenCM() (verbs.CM, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, fmt.Errorf("open the connection manager: %w", os.ErrClosed)
	}
	if err := d.allocate(CM); err != nil {
		return nil, err
	}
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
	for d.owingAcks.len()+d.duePeers.len()+d.brokenCQs.len() > 0 {
		switch {
		case d.brokenCQs.len() > 0:
			d.brokenCQs.pop().failUsers()
		case d.owingAcks.len() > 0:
			q := d.owingAcks.pop()
			q.in.listed = false
			q.acknowledge()
		default:
			d.duePeers.pop().run()
		}
	}
	switch {
	case !d.mayGather:
		d.counts[sendErrors] += uint64(d.carrier.flush())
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
	packet, id := d.carrier.reserve(to, tos, p.Size())
	p.Put(packet)
	d.icrc.Seal(packet, wire.Envelope{From: netip.AddrPortFrom(d.addr, wire.UDPPort), To: to, ID: id})
	d.counts[sentPackets]++
}

func (d *Driver) receive(batch []datagram) {
	d.mu.Lock()
	defer d.unlock()
	if d.removed || d.portDown {
		return
	}
	for i := range batch {
		d.handle(&batch[i])
	}
}

func (d *Driver) handle(g *datagram) {
	if g.bounced {
		d.counts[bouncedPackets]++
		d.agent.bounce(g.from.Addr(), g.data)
		return
	}
	d.counts[receivedPackets]++
	var p wire.Packet
	if p.Parse(g.data) != nil {
		d.counts[malformedPackets]++
		return
	}
	if !d.intact(g) {
		d.counts[icrcErrors]++
		return
	}
	if p.Opcode == wire.Datagram {
		d.agent.receive(g.from.Addr(), &p)
		return
	}
	switch q := d.qps[p.QP]; {
	case q == nil || q.peer == nil || q.peer.addr != g.from.Addr():
		d.counts[strayPackets]++
	case p.Opcode.IsResponse():
		q.handleResponse(&p)
	default:
		q.handleRequest(&p)
	}
}

func (d *Driver) intact(g *datagram) bool {
	e := wire.Envelope{From: g.from, To: d.addr, ID: g.id}
	if d.link.knowsID {
		return d.icrc.Check(g.data, e)
	}
	return d.icrc.CheckAnyID(g.data, e)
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
