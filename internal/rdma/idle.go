package rdma

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/watch"
)

// IdleClose is how long an engine keeps its devices and goroutines after its last
// listener and connection have ended. The next use opens them afresh.
const IdleClose = 3 * time.Second

// usage counts an engine's listeners, endpoints and calls of Watch.
type usage struct {
	mu    sync.Mutex // held while closing what is idle, and taken before Engine.mu
	users int
	since time.Time // of having none
	timer *time.Timer
}

// use adds a user, or with -1 takes one away.
func (e *Engine) use(n int) {
	u := &e.usage
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.users += n; u.users > 0 {
		return
	}
	if u.since = time.Now(); u.timer == nil {
		u.timer = time.AfterFunc(IdleClose, e.closeIfIdle)
	} else {
		u.timer.Reset(IdleClose)
	}
}

func (e *Engine) closeIfIdle() {
	if !e.begin() {
		return
	}
	defer e.tasks.Done()
	u := &e.usage
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.users > 0 || time.Since(u.since) < IdleClose {
		return
	}
	e.mu.Lock()
	devices := slices.Collect(maps.Values(e.devices))
	registered := slices.ContainsFunc(devices, func(d *Device) bool { return len(d.registrations) > 0 })
	e.mu.Unlock()
	if registered { // pinning a Region again would be slow
		u.timer.Reset(IdleClose)
		return
	}
	for _, d := range devices {
		d.lose(faultClosed)
		<-d.freed
	}
	e.closeCM()
	e.watcher = new(watch.Watcher)
}

// closeCM stops the watcher and closes the connection manager, once no ID is left.
func (e *Engine) closeCM() {
	e.watcher.Close()
	e.cmMu.Lock()
	defer e.cmMu.Unlock()
	if e.cm != nil {
		_ = e.cm.Close() // its IDs are closed, so nothing is lost
		e.cm = nil
	}
}
