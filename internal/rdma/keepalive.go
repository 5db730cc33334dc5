package rdma

import (
	"sync"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// A keepalive is a READ of one byte of the peer's beacon. The peer's device
// answers it, as its kernel would for TCP: it takes no credit and wakes nobody,
// and a peer that is stopped or not reading stays alive.

// liveness is what a connection knows of its peer's health.
type liveness struct {
	silent   int // ticks since the peer last gave a sign
	probeDue bool
	probing  bool
}

// clock is the engine's one timer. It runs while there is a connection or a
// Watch. Silence is counted in its ticks, so a process that was itself stopped
// does not blame its peers.
type clock struct {
	tick      time.Duration
	deadAfter int // ticks
	perPeriod int // ticks in one period of demand

	// Guarded by Engine.mu.
	timer   *time.Timer
	running bool

	mu    sync.Mutex // held during a tick
	ticks int
	conns []*conn
}

func (k *clock) init(peerTimeout time.Duration) {
	k.tick = max(min(peerTimeout/8, time.Second), time.Millisecond)
	k.deadAfter = max(int(peerTimeout/k.tick), 2)
	k.perPeriod = int(time.Second / k.tick)
}

// windClock starts the clock if it stands. The caller holds mu.
func (e *Engine) windClock() {
	k := &e.clock
	switch {
	case k.running || e.closed:
		return
	case k.timer == nil:
		k.timer = time.AfterFunc(k.tick, e.tick)
	default:
		k.timer.Reset(k.tick)
	}
	k.running = true
}

func (e *Engine) tick() {
	k := &e.clock
	k.mu.Lock()
	defer k.mu.Unlock()

	e.mu.Lock()
	for _, d := range e.devices {
		for c := range d.conns {
			k.conns = append(k.conns, c)
		}
	}
	watching := e.watching
	if k.running = false; watching || len(k.conns) > 0 {
		e.windClock()
	}
	e.mu.Unlock()

	k.ticks++
	period := k.ticks%k.perPeriod == 0
	for _, c := range k.conns {
		c.tick(k.deadAfter, period)
	}
	clear(k.conns)
	k.conns = k.conns[:0]
	if watching && period {
		e.rescan()
	}
}

func (c *conn) tick(deadAfter int, period bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.connected || c.fault != nil {
		return
	}
	l := &c.liveness
	if l.silent++; l.silent >= deadAfter {
		c.failLocked(silenceFault(c.engine.config.PeerTimeout))
		return
	}
	if l.silent > deadAfter/3 && !l.probing {
		l.probeDue = true
	}
	if period {
		c.tx.demand.endPeriod()
	}
	c.transmit()
}

func (c *conn) queueProbe() {
	l := &c.liveness
	if !l.probeDue || l.probing || c.remote.fetches >= c.remote.depth || !c.queue.allows(1, true) {
		return
	}
	l.probeDue, l.probing = false, true
	c.remote.fetches++
	read := c.beaconRead()
	read.Unhurried = !c.tx.closed // Close waits for that one
	c.queueRequest(request{kind: requestProbe, through: c.tx.posted, last: c.tx.closed}, true, read)
}

func (c *conn) beaconRead() verbs.SendRequest {
	return verbs.SendRequest{
		Opcode:     verbs.Read,
		Local:      c.device.beacon.buffer(beaconSink, 1),
		RemoteAddr: c.peer.beacon,
		RKey:       c.peer.beaconKey,
	}
}
