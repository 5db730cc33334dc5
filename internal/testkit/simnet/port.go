package simnet

import (
	"container/heap"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A port connects one device to a Network. It implements softroce.Carrier.
type port struct {
	n       *Network
	addr    netip.Addr
	device  *Device
	arrived chan struct{}
	closed  chan struct{}
	outbox  []*frame // under the driver's lock

	// Under the network's lock.
	random *rand.Rand
	inbox  inbox
	busy   time.Time // until then, under Faults.Rate, it is sending earlier packets
}

func (p *port) Route(to netip.Addr) (int, error) {
	p.n.mu.Lock()
	defer p.n.mu.Unlock()
	if p.n.ports[to] == nil && !p.n.blackholes[to] {
		return 0, syscall.EHOSTUNREACH
	}
	return wire.MaxMTU, nil
}

func (p *port) Reserve(to netip.Addr, _ uint8, size int) ([]byte, uint16) {
	p.n.mu.Lock()
	defer p.n.mu.Unlock()
	f := p.n.newFrame(p.addr, to, size)
	p.outbox = append(p.outbox, f)
	return f.data, 0
}

func (p *port) Flush() int {
	if len(p.outbox) == 0 {
		return 0
	}
	p.n.mu.Lock()
	defer p.n.mu.Unlock()
	now := time.Now()
	for _, f := range p.outbox {
		p.send(f, now)
	}
	clear(p.outbox)
	p.outbox = p.outbox[:0]
	return 0
}

func (n *Network) passes(f *frame) bool {
	if n.filter != nil {
		if packet := new(wire.Packet); packet.Parse(f.data) == nil && !n.filter(f.from, f.to, packet) {
			return false
		}
	}
	return !n.blackholes[f.from] && !n.blackholes[f.to]
}

// send applies the network's faults to a frame, and queues it at its destination.
func (p *port) send(f *frame, now time.Time) {
	n, faults := p.n, &p.n.faults
	happens := func(chance float64) bool { return chance > 0 && p.random.Float64() < chance }
	spread := func() time.Duration { return 1 + time.Duration(p.random.Int64N(int64(faults.Spread))) }
	to := n.ports[f.to]
	if !n.passes(f) || to == nil || len(to.inbox) >= maxInbox || happens(faults.Loss) {
		n.recycle(f)
		return
	}
	if faults.Rate > 0 {
		now = now.Add(max(p.busy.Sub(now), 0) + time.Duration(len(f.data))*time.Second/time.Duration(faults.Rate))
		p.busy = now
	}
	due := now.Add(faults.Delay)
	if happens(faults.Duplicate) {
		twin := n.newFrame(f.from, f.to, len(f.data))
		copy(twin.data, f.data)
		to.enqueue(twin, due.Add(spread()))
	}
	if happens(faults.Corrupt) {
		f.data[p.random.IntN(len(f.data))] ^= 1 << p.random.IntN(8)
	}
	if happens(faults.Reorder) {
		due = due.Add(spread())
	}
	to.enqueue(f, due)
}

func (p *port) enqueue(f *frame, due time.Time) {
	p.n.serial++
	f.due, f.serial = due, p.n.serial
	heap.Push(&p.inbox, f)
	if p.inbox[0] == f {
		select {
		case p.arrived <- struct{}{}:
		default:
		}
	}
}

// collect recycles the frames that have been delivered and returns those that
// are due. It also says how long it is until the next, or 0 if there is none.
func (p *port) collect(frames []*frame) ([]*frame, time.Duration) {
	p.n.mu.Lock()
	defer p.n.mu.Unlock()
	for _, f := range frames {
		p.n.recycle(f)
	}
	frames = frames[:0]
	for now := time.Now(); len(p.inbox) > 0 && len(frames) < portBatch; {
		if wait := p.inbox[0].due.Sub(now); wait > 0 {
			return frames, wait
		}
		frames = append(frames, heap.Pop(&p.inbox).(*frame))
	}
	return frames, 0
}

func (p *port) Serve(deliver func([]softroce.Datagram)) {
	var frames []*frame
	batch := make([]softroce.Datagram, 0, portBatch)
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for {
		var wait time.Duration
		if frames, wait = p.collect(frames); len(frames) > 0 {
			batch = batch[:0]
			for _, f := range frames {
				batch = append(batch, softroce.Datagram{From: netip.AddrPortFrom(f.from, wire.UDPPort), Data: f.data})
			}
			deliver(batch)
			continue
		}
		timer.Stop()
		if wait > 0 {
			timer.Reset(wait)
		}
		select {
		case <-p.arrived:
		case <-timer.C:
		case <-p.closed:
			return
		}
	}
}

func (p *port) Close() {
	p.n.mu.Lock()
	defer p.n.mu.Unlock()
	delete(p.n.ports, p.addr)
	p.inbox = nil
	close(p.closed)
}
