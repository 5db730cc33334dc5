// Package rdma makes reliable connections over any verbs driver. It has the
// devices, the connection manager and the Endpoint, which is a queue pair's
// lifecycle. What travels on a queue pair is up to a Protocol, such as package
// native. docs/internals/rdma.md describes the engine.
//
// Locks are taken in this order: a completion queue's, an Endpoint's,
// Listener.mu, Engine.mu.
package rdma

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/watch"
	"github.com/verbline/verbline/quota"
)

// maxSlowCalls is how many goroutines may be in the driver's slow calls. Each
// holds a thread there.
const maxSlowCalls = 4

var errEngineClosed = unavailable(report.Failed, "the node is closed: %w", net.ErrClosed)

// Config is an Engine's settings. The caller fills in every field.
type Config struct {
	Driver verbs.Driver
	// CQSize is the number of entries in a new completion queue.
	CQSize int
	// RetryCount and RNRRetryCount are 0 to 7.
	RetryCount, RNRRetryCount uint8
	// TOS is the traffic class. If it is nil, the host's default applies.
	TOS *uint8
	// AckTimeout is the device's retransmission timer, rounded up to one it has.
	AckTimeout time.Duration
	// AckTimeoutIsDefault lets an InfiniBand subnet manager lengthen that timer.
	AckTimeoutIsDefault bool
	// Memlock, if set, stands in for the process's memlock limit in tests.
	Memlock int64
	// PeerTimeout is how long a peer may be silent.
	PeerTimeout time.Duration
	// Quota is the Node's group. It pays for what connections share.
	Quota *quota.Group
	// Spend runs what maps memory, unless the process cannot afford it. If it is
	// nil, sys.Spend does.
	Spend func(sys.Cost, func() error) error
	// Remotes has the remote addresses of all links that the Node has accepted. If
	// it is nil, the engine has its own.
	Remotes *link.RemoteAddrs
	Report  report.Reporter
}

// An Engine makes connections on the devices of one driver.
type Engine struct {
	config      Config
	began       time.Time
	backlog     int
	usage       usage
	watcher     *watch.Watcher // replaced only while the engine has no user
	clock       clock
	history     history
	slowCalls   chan struct{}  // holds a token for each slow call under way
	lateDestroy chan struct{}  // holds one while a queue pair that was reset is destroyed
	tasks       sync.WaitGroup // connections, devices and other goroutines; see begin
	closing     chan struct{}
	tags        atomic.Uint64
	rejecting   atomic.Int32 // goroutines of reject
	scanning    atomic.Bool

	opening  sync.Mutex    // held while opening a device
	listing  sync.Mutex    // held while listing the devices
	listings atomic.Uint64 // how many listings have begun

	cmMu sync.Mutex
	cm   verbs.CM

	mu       sync.Mutex
	devices  map[string]*Device
	owners   map[verbs.ID]func(verbs.CMEvent)
	cache    deviceCache
	watching bool
	closed   bool
}

// New returns an engine. It starts and opens nothing.
func New(config Config) *Engine {
	if config.Spend == nil {
		config.Spend = sys.Spend
	}
	config.Remotes = cmp.Or(config.Remotes, new(link.RemoteAddrs))
	e := &Engine{
		watcher:     new(watch.Watcher),
		began:       time.Now(),
		config:      config,
		backlog:     backlog,
		slowCalls:   make(chan struct{}, maxSlowCalls),
		lateDestroy: make(chan struct{}, 1),
		closing:     make(chan struct{}),
		devices:     map[string]*Device{},
		owners:      map[verbs.ID]func(verbs.CMEvent){},
	}
	e.history.engine = e
	e.clock.init(config.PeerTimeout)
	return e
}

// Close frees the devices and waits for the engine's goroutines. Listeners are
// closed first. A link or dial that is left fails.
func (e *Engine) Close() {
	e.mu.Lock()
	if !e.closed {
		e.closed = true
		close(e.closing)
	}
	if e.clock.timer != nil {
		e.clock.timer.Stop()
	}
	devices := slices.Collect(maps.Values(e.devices))
	e.mu.Unlock()

	for _, d := range devices {
		d.lose(faultClosed)
	}
	e.tasks.Wait()
	e.history.close()
	e.closeCM()

	e.clock.mu.Lock() // waits for a tick that is under way
	defer e.clock.mu.Unlock()
}

// begin adds a task that Close waits for, unless it is too late.
func (e *Engine) begin() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.tasks.Add(1)
	}
	return !e.closed
}

// throttled runs work once fewer than maxSlowCalls others are running. work makes
// slow calls of the driver, and waits for nothing else.
func (e *Engine) throttled(work func()) {
	e.slowCalls <- struct{}{}
	defer func() { <-e.slowCalls }()
	work()
}

func (e *Engine) emit(event report.Event) {
	if e.config.Report != nil {
		e.config.Report(event)
	}
}

func (e *Engine) payer(tenant *quota.Group) *quota.Group { return cmp.Or(tenant, e.config.Quota) }

// createID makes an ID whose events go to owner, on the watcher.
func (e *Engine) createID(owner func(verbs.CMEvent)) (verbs.ID, error) {
	cm, err := e.openCM()
	if err != nil {
		return nil, err
	}
	id, err := cm.CreateID()
	if err != nil {
		return nil, err
	}
	e.own(id, owner)
	return id, nil
}

func (e *Engine) openCM() (verbs.CM, error) {
	e.cmMu.Lock()
	defer e.cmMu.Unlock()
	if e.cm != nil {
		return e.cm, nil
	}
	cm, err := e.config.Driver.OpenCM()
	if err != nil {
		return nil, err
	}
	if _, err := e.watcher.Add(cm, func() bool { return e.nextCMEvent(cm) }); err != nil {
		_ = cm.Close() // it has not been used
		return nil, err
	}
	e.cm = cm
	return cm, nil
}

// setTOS gives id the user's traffic class, if there is one. Setting even 0 would
// override the default with which administrators select a lossless class.
func (e *Engine) setTOS(id verbs.ID) error {
	if e.config.TOS == nil {
		return nil
	}
	return id.SetTOS(*e.config.TOS)
}

func (e *Engine) own(id verbs.ID, owner func(verbs.CMEvent)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.owners[id] = owner
}

// closeID closes id, which may be nil.
func (e *Engine) closeID(id verbs.ID) {
	if id == nil {
		return
	}
	e.mu.Lock()
	delete(e.owners, id)
	e.mu.Unlock()
	_ = id.Close() // the kernel has already destroyed the IDs of a removed device
}
