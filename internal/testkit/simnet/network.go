package simnet

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// Faults are what a Network does to packets. The fractions are chances from
// 0 to 1, drawn for each packet. The zero value is a perfect network.
type Faults struct {
	Loss      float64
	Duplicate float64 // a copy follows, up to Spread later
	Reorder   float64 // the packet is held back by up to Spread
	Corrupt   float64 // one bit flips
	Delay     time.Duration
	Spread    time.Duration // 1 ms if zero
	Rate      int           // the most bytes that each device sends in a second, unless it is 0
}

// A Network joins devices in memory. It waits only on channels and timers, so
// one that is made inside a testing/synctest bubble runs on the bubble's clock.
//
// The seed fixes each device's keys, QP numbers and PSNs, and the fate of the
// nth packet that it sends. It does not fix how goroutines are scheduled.
type Network struct {
	mu         sync.Mutex
	seeds      *rand.ChaCha8
	faults     Faults
	filter     func(from, to netip.Addr, p *wire.Packet) bool
	blackholes map[netip.Addr]bool
	ports      map[netip.Addr]*port
	serial     uint64
	spare      []*frame
}

const (
	portBuffer = 16 << 20 // large enough for the device's largest window
	maxInbox   = 1 << 15  // packets; more are dropped
	maxSpare   = 1 << 10
	frameBlock = 64
	portBatch  = 32
)

// NewNetwork returns a perfect network with no devices.
func NewNetwork(seed uint64) *Network {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	return &Network{seeds: rand.NewChaCha8(key), blackholes: map[netip.Addr]bool{}, ports: map[netip.Addr]*port{}}
}

// Attach starts a device at addr, which may be any unicast address. Closing
// the driver frees the address.
func (n *Network) Attach(addr netip.Addr, profile Profile) (*Device, error) {
	addr = plain(addr)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ports[addr] != nil {
		return nil, fmt.Errorf("attach a device at %v: %w", addr, syscall.EADDRINUSE)
	}
	s := &port{
		n: n, addr: addr, random: rand.New(rand.NewPCG(n.seeds.Uint64(), n.seeds.Uint64())),
		arrived: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	o := softroce.Options{Carrier: s, CarrierInfo: softroce.CarrierInfo{MTU: wire.MaxMTU, Buffer: portBuffer, KnowsID: true}}
	_, _ = n.seeds.Read(o.Seed[:]) // never fails
	var err error
	if s.device, err = start(addr, profile, o); err != nil {
		return nil, err
	}
	n.ports[addr] = s
	return s.device, nil
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// SetFaults applies to the packets that are sent from now on.
func (n *Network) SetFaults(f Faults) {
	if f.Spread <= 0 {
		f.Spread = time.Millisecond
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults = f
}

// Blackhole drops, or stops dropping, all packets to and from addr. Its device
// notices nothing. Such an address resolves even if no device is there, where
// any other without a device is unreachable at once.
func (n *Network) Blackhole(addr netip.Addr, on bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.blackholes[plain(addr)] = on
}

// SetFilter shows every packet to keep, ahead of the faults, and drops those
// for which it returns false. Calls come one at a time; keep must not hold on
// to p, block, or call the network or a driver. nil keeps all.
func (n *Network) SetFilter(keep func(from, to netip.Addr, p *wire.Packet) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.filter = keep
}

// Close closes the devices that are still attached.
func (n *Network) Close() {
	n.mu.Lock()
	ports := slices.Collect(maps.Values(n.ports))
	n.mu.Unlock()
	for _, s := range ports {
		s.device.Close()
	}
}

// A frame is a packet on its way.
type frame struct {
	from, to netip.Addr
	due      time.Time
	serial   uint64
	data     []byte
	small    [320]byte // holds data until a packet is longer
}

func (n *Network) newFrame(from, to netip.Addr, size int) *frame {
	if len(n.spare) == 0 {
		block := make([]frame, frameBlock)
		for i := range block {
			block[i].data = block[i].small[:]
			n.spare = append(n.spare, &block[i])
		}
	}
	last := len(n.spare) - 1
	f := n.spare[last]
	n.spare = n.spare[:last]
	f.from, f.to, f.data = from, to, slices.Grow(f.data[:0], size)[:size]
	return f
}

func (n *Network) recycle(f *frame) {
	if len(n.spare) < maxSpare {
		n.spare = append(n.spare, f)
	}
}

// An inbox is a heap of frames, the first to arrive on top.
type inbox []*frame

func (h inbox) Len() int      { return len(h) }
func (h inbox) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *inbox) Push(f any)   { *h = append(*h, f.(*frame)) }

func (h inbox) Less(i, j int) bool {
	order := h[i].due.Compare(h[j].due)
	return order < 0 || order == 0 && h[i].serial < h[j].serial
}

func (h *inbox) Pop() any {
	last := len(*h) - 1
	f := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return f
}
