package rdma

import (
	"sync"
	"time"
)

// clock is the engine's one timer. It runs while there is a connection or a
// Watch. Silence is counted in its ticks, so a process that was itself stopped
// does not blame its peers.
type clock struct {
	tick      time.Duration
	deadAfter int // ticks
	perSecond int // ticks

	// Guarded by Engine.mu.
	timer   *time.Timer
	running bool

	mu        sync.Mutex // held during a tick
	ticks     int
	endpoints []*Endpoint
}

func (k *clock) init(peerTimeout time.Duration) {
	k.tick = max(min(peerTimeout/8, time.Second), time.Millisecond)
	k.deadAfter = max(int(peerTimeout/k.tick), 2)
	k.perSecond = int(time.Second / k.tick)
}

// startClock starts the clock unless it is running. The caller holds mu.
func (e *Engine) startClock() {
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
		for ep := range d.endpoints {
			k.endpoints = append(k.endpoints, ep)
		}
	}
	watching := e.watching
	if k.running = false; watching || len(k.endpoints) > 0 {
		e.startClock()
	}
	e.mu.Unlock()

	k.ticks++
	second := k.ticks%k.perSecond == 0
	for _, ep := range k.endpoints {
		ep.tick(k.deadAfter, second)
	}
	clear(k.endpoints)
	k.endpoints = k.endpoints[:0]
	if watching && second {
		e.rescan()
	}
}

func (ep *Endpoint) tick(deadAfter int, second bool) {
	ep.Lock()
	defer ep.Unlock()
	if !ep.connected || ep.fault != nil {
		return
	}
	if ep.silent++; ep.silent >= deadAfter {
		ep.failLocked(silenceFault(ep.engine.config.PeerTimeout))
		return
	}
	if ep.resumable != nil && ep.silent > deadAfter/2 { // some devices retry for ever
		ep.resumable.Suspect(false)
	}
	ep.session.Tick(ep.silent > deadAfter/3, second)
	ep.session.Progress()
}
