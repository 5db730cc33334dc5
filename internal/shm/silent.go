//go:build linux

package shm

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
)

const (
	// maxSilent bounds the addresses that are remembered.
	maxSilent = 256
	// probeLife is how long a probe's descriptor is kept without a dial to its address.
	probeLife = time.Minute
)

var errSilent = unavailable(report.Timeout, "%w: the listener left an earlier dial unanswered, and has not answered a probe since: it is stopped, or not accepting", unix.ETIMEDOUT)

// silentListeners remembers the listeners that have left a dial unanswered, so that
// later dials with another path do not wait for them again.
//
// Each gets one probe: a socket that connects and sends nothing but its end. The
// probe waits in the listener's backlog, and a listener that runs again hangs up
// on it without its program ever seeing it. So no goroutine runs and nothing is repeated.
type silentListeners struct {
	mu     sync.Mutex
	probes map[Address]*probe
}

type probe struct {
	socket *os.File // nil if the backlog was full
	expiry *time.Timer
}

func (p *probe) close() {
	p.expiry.Stop()
	_ = p.socket.Close()
}

// noteSilent starts to probe an address.
func (t *Transport) noteSilent(to Address) {
	s := &t.silent
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.probes[to] == nil && len(s.probes) < maxSilent {
		t.startProbe(to)
	}
}

// startProbe reports whether a listener still has the address. The caller holds the lock.
func (t *Transport) startProbe(to Address) bool {
	socket, err := t.reachOnce(to)
	if socket == nil && !errors.Is(err, unix.EAGAIN) {
		return false
	}
	if socket != nil {
		shutWrite(socket)
	}
	t.silent.probes[to] = &probe{socket, time.AfterFunc(probeLife, func() { _ = socket.Close() })}
	return true
}

// isSilent reports whether the listener on an address has yet to answer its probe.
func (t *Transport) isSilent(to Address) bool {
	s := &t.silent
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.probes[to]
	if p == nil {
		return false
	}
	err := os.ErrClosed
	if p.socket != nil && p.expiry.Reset(probeLife) {
		err = sys.WithFD(p.socket, func(fd int) error {
			_, _, err := sys.TryReceive(fd, make([]byte, 1), 0)
			return err
		})
	}
	if errors.Is(err, unix.EAGAIN) {
		return true
	}
	p.close()
	delete(s.probes, to)
	return errors.Is(err, os.ErrClosed) && t.startProbe(to)
}

func (s *silentListeners) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.probes {
		p.close()
	}
	clear(s.probes)
}
