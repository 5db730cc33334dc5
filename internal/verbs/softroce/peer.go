package softroce

import (
	"net/netip"
	"time"
)

const (
	maxWindow     = 128 // unacknowledged packets of one QP, as in Soft-RoCE
	minWindow     = 8   // however much is lost
	maxPeerWindow = 512

	// stallLimit is how long QPs that get no answer may keep the peer's window
	// from the others.
	stallLimit = 100 * time.Millisecond
)

// A peer is another device. Its socket buffer is shared by all the QPs that
// send to it, so they share one window, and are served in rotation when it is full.
type peer struct {
	d        *Driver
	addr     netip.Addr
	users    int
	window   int // packets
	inFlight int // the sum of its QPs' charges
	waiting  fifo[*qp]
	due      bool // listed in Driver.duePeers
	stall    timer
}

// peerWindow takes a peer's buffer to be as large as ours, and fills half of
// it: the rest is for READ responses, acknowledgements and other senders. The
// kernel charges a packet up to twice its size, plus its own records.
func (d *Driver) peerWindow() int {
	return min(max(d.link.Buffer/2/(2*d.profile.MTU+1024), minWindow), maxPeerWindow)
}

func (d *Driver) joinPeer(addr netip.Addr) *peer {
	p := d.peers[addr]
	if p == nil {
		p = &peer{d: d, addr: addr, window: d.peerWindow()}
		p.stall = timer{d: d, expired: p.writeOff}
		d.peers[addr] = p
	}
	p.users++
	return p
}

func (p *peer) leave(q *qp) {
	p.charge(q, 0)
	if q.out.waiting {
		q.out.waiting = false
		for range p.waiting.len() {
			if other := p.waiting.pop(); other != q {
				p.waiting.push(other)
			}
		}
	}
	if p.users--; p.users == 0 {
		p.stall.stop()
		delete(p.d.peers, p.addr)
	}
}

// charge sets how many packets of the window q holds.
func (p *peer) charge(q *qp, packets int) {
	if packets < q.out.charged {
		p.stall.clear()
		p.wake()
	}
	p.inFlight += packets - q.out.charged
	q.out.charged = packets
}

// recharge brings q's charge up to date with its sequence numbers.
func (q *qp) recharge() {
	o := &q.out
	q.peer.charge(q, int(o.next-min(o.next, max(o.acked, o.writtenOff))))
}

// schedule lets q send before the driver's lock is released, or as
// soon after as the window allows.
func (q *qp) schedule() {
	if q.peer != nil && !q.out.waiting && q.out.cursor != q.sends.tail {
		q.out.waiting = true
		q.peer.waiting.push(q)
		q.peer.wake()
	}
}

func (p *peer) wake() {
	if !p.due {
		p.due = true
		p.d.duePeers.push(p)
	}
}

func (p *peer) run() {
	for p.waiting.len() > 0 && p.inFlight < p.window {
		q := p.waiting.pop()
		q.out.waiting = false
		q.sendRequests()
	}
	p.due = false
	if p.waiting.len() > 0 && !p.stall.isSet() {
		p.stall.set(stallLimit)
	}
}

// writeOff reopens a window that has not moved: those packets are lost, or
// their QPs are gone, and either way they are in no buffer. If the peer has
// merely stopped, each QP's own window still bounds what is sent.
func (p *peer) writeOff() {
	for _, q := range p.d.qps {
		if q.peer == p && q.out.charged > 0 {
			q.out.writtenOff = q.out.next
			q.recharge()
		}
	}
}
