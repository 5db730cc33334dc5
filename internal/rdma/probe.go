package rdma

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// Once a dial has gone unanswered, later dials pass its host over, and probes
// find out when that can end. A probe is a connection request that gets rejected.
//
// The host is probed at port 0, for which its connection manager answers without
// any program's help. If the host answers, the listener may still be stopped, so
// its own port is probed next, with private data that it rejects in silence.

const (
	minProbeWait = 300 * time.Millisecond
	firstBackoff = time.Second
	lastBackoff  = 2 * time.Minute
	// Probes pause when a target has not been dialed for this long.
	probeIdleAfter = time.Minute
	maxProbes      = 8 // at once; each holds a queue pair
)

// probeMagic begins a probe's private data. docs/wire/rdma.md specifies it.
var probeMagic = []byte("VBLP")

func isProbe(private []byte) bool { return bytes.HasPrefix(private, probeMagic) }

// errProbeAccepted ends a probe that some other program has accepted.
var errProbeAccepted = errors.New("a probe was accepted")

type probeState uint8

const (
	probeScheduled probeState = iota
	probeRunning
	probePaused
)

// A silence is the probing of one target that does not answer. history.mu guards it.
type silence struct {
	err     *report.Unavailable // what dials get meanwhile
	options DialOptions
	// listener is the target to probe once this one answers, if it is valid.
	listener target

	state    probeState
	timer    *time.Timer
	lastDial time.Time
}

func newSilence(d *dialer, err *report.Unavailable) *silence {
	s := &silence{err: err, lastDial: time.Now()}
	s.options = DialOptions{Local: netip.AddrPortFrom(d.Local.Addr(), 0), FallbackDelay: max(d.FallbackDelay, minProbeWait), IWARP: d.IWARP}
	// On iWARP the port may be a TCP server's, which would accept the probe.
	if d.needs.ListenerKnowsProbes && d.device != nil && !d.device.IWARP() {
		s.listener = d.target()
	}
	return s
}

// noteDial records that the target is still wanted.
func (s *silence) noteDial() {
	if s.lastDial = time.Now(); s.state == probePaused {
		s.state = probeScheduled
		s.timer.Reset(0)
	}
}

// beginSilence starts to probe t, unless that is under way. The caller holds mu.
func (h *history) beginSilence(t target, s *silence) {
	if r := h.record(t); r.silence == nil {
		r.silence = s
		s.timer = time.AfterFunc(r.nextBackoff(), func() { h.probe(t, r, s) })
	}
}

func (r *record) endSilence() {
	if r.silence != nil {
		r.silence.timer.Stop()
		r.silence = nil
	}
}

func (r *record) nextBackoff() (pause time.Duration) {
	pause, r.backoff = r.backoff, min(max(2*r.backoff, firstBackoff), lastBackoff)
	return pause
}

// probe runs on the timer of s.
func (h *history) probe(t target, r *record, s *silence) {
	if !h.engine.begin() {
		return
	}
	defer h.engine.tasks.Done()
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.silence != s || s.state != probeScheduled {
		return
	}
	if time.Since(s.lastDial) > probeIdleAfter {
		s.state = probePaused
		return
	}
	if h.probes == maxProbes {
		s.timer.Reset(firstBackoff)
		return
	}
	s.state = probeRunning
	h.probes++
	h.mu.Unlock()
	answered := h.engine.sendProbe(t.remote, s.options)
	h.mu.Lock()
	h.probes--

	switch {
	case r.silence != s: // a dial has succeeded meanwhile
	case answered:
		r.endSilence()
		if s.listener.remote.IsValid() {
			h.beginSilence(s.listener, &silence{err: s.err, options: s.options, lastDial: s.lastDial})
		}
	default:
		s.state = probeScheduled
		s.timer.Reset(r.nextBackoff())
	}
}

// sendProbe reports whether anything answers a request to remote.
func (e *Engine) sendProbe(remote netip.AddrPort, o DialOptions) bool {
	d := &dialer{
		DialOptions: o, ctx: context.Background(), protocol: probeProtocol{}, remote: remote,
		began: time.Now(), waitLeft: o.FallbackDelay, probing: true,
	}
	err := d.connect(e)
	event := d.endingEvent()
	return errors.Is(err, errProbeAccepted) || event != nil && event.Type == verbs.Rejected
}

// probeProtocol has only the methods that an endpoint calls before it is connected.
type probeProtocol struct{ Protocol }

func (probeProtocol) NewSession(ep *Endpoint) (Session, Needs) {
	return probeSession{endpoint: ep}, Needs{Sends: 1, Receives: 1}
}

func (probeProtocol) ExplainRefusal([]byte) *report.Unavailable { return nil }

type probeSession struct {
	Session
	endpoint *Endpoint
}

func (s probeSession) Prepare() (*Memory, error) { return s.endpoint.device.beacon, nil }
func (probeSession) Greeting() []byte            { return probeMagic }
func (probeSession) Progress()                   {}
func (probeSession) Finished() bool              { return true }
