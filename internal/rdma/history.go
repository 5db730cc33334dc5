package rdma

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/report"
)

const (
	maxHistory       = 1 << 14
	brokenDeviceLife = 30 * time.Second
)

// A target is where dials go, in one protocol. Port 0 stands for the whole host, in any.
type target struct {
	local    netip.Addr
	remote   netip.AddrPort
	protocol Protocol
}

func (t target) host() target { return target{t.local, netip.AddrPortFrom(t.remote.Addr(), 0), nil} }

// A knownFailure is an error that dials repeat for a time, without trying.
type knownFailure struct {
	err   *report.Unavailable
	until time.Time
}

func (f knownFailure) current() *report.Unavailable {
	if f.err == nil || time.Until(f.until) <= 0 {
		return nil
	}
	return f.err
}

// A record is what is known of one target.
type record struct {
	knownFailure
	connected time.Time     // when a dial last succeeded
	silence   *silence      // set while the target is thought not to answer
	backoff   time.Duration // before the next probe; only a dial that succeeds resets it
}

// history remembers how dials ended, so that those which have another path do
// not pay for the same failure twice. Its lock is taken last.
type history struct {
	engine *Engine

	mu      sync.Mutex
	records map[target]*record
	devices map[string]knownFailure
	probes  int // under way
}

// record returns the record of t, which it makes if need be. The caller holds mu.
func (h *history) record(t target) *record {
	if r := h.records[t]; r != nil {
		return r
	}
	if h.records == nil {
		h.records = map[target]*record{}
	}
	for other, r := range h.records { // in random order
		if len(h.records) < maxHistory {
			break
		}
		r.endSilence()
		delete(h.records, other)
	}
	h.records[t] = new(record)
	return h.records[t]
}

// recall returns why a dial to t would fail, or nil if it is worth trying.
func (h *history) recall(t target) *report.Unavailable {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, key := range [...]target{t, t.host()} {
		switch r := h.records[key]; {
		case r == nil:
		case r.current() != nil:
			return r.err
		case r.silence != nil:
			r.silence.noteDial()
			return r.silence.err
		}
	}
	return nil
}

func (h *history) connected(t target) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, key := range [...]target{t, t.host()} {
		r := h.record(key)
		r.endSilence()
		*r = record{connected: time.Now()}
	}
}

func (h *history) connectedSince(t target, since time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	r := h.records[t]
	return r != nil && r.connected.After(since)
}

// failed records the error with which d has ended. A refusal by a limit is not
// worth remembering, since the limit may have room a moment later.
func (h *history) failed(d *dialer, err *report.Unavailable) {
	t := d.target()
	key, life := t.host(), deviceCacheLife
	switch err.Reason {
	case report.Timeout, report.NoRoute, report.PortDown, report.NoDevice, report.NoProvider, report.NoPermission:
	case report.Incompatible:
		key = t
	case report.NoListener:
		key, life = t, 250*time.Millisecond // a server may be starting
	default:
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	// A listener that has taken another dial meanwhile is only busy, or lost a packet.
	if r := h.records[t]; r != nil && r.connected.After(d.began) {
		return
	}
	if err.Reason != report.Timeout {
		h.record(key).knownFailure = knownFailure{err, time.Now().Add(life)}
	} else if d.FallbackDelay > 0 {
		h.beginSilence(key, newSilence(d, err))
	}
}

// deviceFailed records that a device could not be opened, or could not make its
// first queue pair, for a reason other than a limit. d is nil in the first case.
func (h *history) deviceFailed(name string, d *Device, err error) {
	why := classify(err)
	if why.Reason != report.Failed && why.Reason != report.Unsupported || errors.Is(err, errEngineClosed) || d != nil && d.works.Load() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.devices == nil {
		h.devices = map[string]knownFailure{}
	}
	h.devices[name] = knownFailure{why, time.Now().Add(brokenDeviceLife)}
}

func (h *history) recallDevice(name string) *report.Unavailable {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.devices[name].current()
}

// forgetFailures handles an event after which any dial may work. Silent targets
// are probed at once, and dials still do not wait for them.
func (e *Engine) forgetFailures() {
	e.mu.Lock()
	e.cache = deviceCache{}
	e.mu.Unlock()

	h := &e.history
	h.mu.Lock()
	defer h.mu.Unlock()
	h.devices = nil
	for _, r := range h.records {
		r.knownFailure, r.backoff = knownFailure{}, 0
		if s := r.silence; s != nil && s.state == probeScheduled {
			s.timer.Reset(0)
		}
	}
}

// close stops the probes that have not begun.
func (h *history) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, r := range h.records {
		r.endSilence()
	}
}
