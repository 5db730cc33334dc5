package verbline

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/shm"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

// A Node holds the settings and the resources that connections share, such as open
// RDMA devices and a quota group. It acquires each resource when a connection first
// needs it. Most programs need only the [Default] Node. Use [Open] to choose settings
// in code, or to keep apart peers that must not reach each other's memory. A Node's
// methods are safe for concurrent use.
type Node struct {
	config      Config
	onePiece    int  // the largest message that a Channel does not cut up
	lingerIsSet bool // by the user
	table       *conntable.Table
	background  *stream.Background
	shm         *shm.Transport
	fabric      fabric
	remotes     link.RemoteAddrs // of the connections that it has accepted
	regions     region.Registry
	events      hub
	counts      counts

	// draining ends when the Node stops taking new connections.
	draining context.Context
	drain    context.CancelFunc
	starting sync.WaitGroup // dials, accepts and listens in progress; Add is under mu

	mu        sync.Mutex
	listeners map[*listener]struct{}
	conns     map[*openConn]struct{}
	channels  closers
	mapped    closers   // Regions
	left      sync.Cond // on mu: a connection or Channel has closed
	closed    bool

	restoreSpinning func()

	closeOnce sync.Once
	closeErr  error
}

var errNodeClosed = fmt.Errorf("the Node is closed: %w", net.ErrClosed)

var readCPUQuota = sync.OnceFunc(func() {
	if cpus, limited := cgroup.CPULimit(); limited {
		wait.SetCPUQuota(cpus)
	}
})

// Open returns a new Node. With the zero Config, all its settings come from the
// environment variables and the defaults.
func Open(config Config) (*Node, error) {
	n, err := open(config)
	if err != nil {
		return nil, fmt.Errorf("verbline: %w", err)
	}
	return n, nil
}

func open(config Config) (*Node, error) {
	eagerLimitSet := config.EagerLimit != 0 || variableIsSet("VERBLINE_EAGER_LIMIT")
	lingerIsSet := config.Linger != 0 || variableIsSet("VERBLINE_LINGER")
	config, err := config.resolve()
	if err != nil {
		return nil, err
	}
	users, err := sys.LookupUsers(config.SHMUsers)
	if err != nil {
		return nil, err
	}
	if err := config.setUpQuota(); err != nil {
		return nil, err
	}
	n := &Node{
		config:      config,
		lingerIsSet: lingerIsSet,
		listeners:   map[*listener]struct{}{},
		conns:       map[*openConn]struct{}{},
		channels:    closers{},
		mapped:      closers{},
	}
	n.left.L = &n.mu
	if n.onePiece = config.MaxFragSize; eagerLimitSet {
		n.onePiece = config.EagerLimit
	}
	if err := n.fabric.open(config, &n.remotes, n.events.reporter(PathRDMA)); err != nil {
		return nil, err
	}
	n.table = conntable.New(func() string { return describeLimits(config.Quota) })
	n.background = stream.NewBackground(func(s *stream.Conn, err error) {
		n.events.publish(Event{Kind: EventConnFailed, Path: pathOfStream(s), Device: s.Info().Device, Addr: fmt.Sprint(s.RemoteAddr()), Err: err})
	})
	readCPUQuota()
	if n.restoreSpinning = func() {}; !*config.Spin {
		n.restoreSpinning = wait.DisableSpinning()
	}
	n.draining, n.drain = context.WithCancel(context.Background())
	n.shm = shm.New(shm.Config{Users: users, Remotes: &n.remotes, Report: n.events.reporter(PathSHM)})
	n.events.logTo(config.Logger)
	return n, nil
}

func variableIsSet(name string) bool { return strings.TrimSpace(os.Getenv(name)) != "" }

func (c *Config) setUpQuota() error {
	source := "Config.Limits"
	if c.Quota == nil {
		c.Quota = quota.NewRoot()
		if c.Limits == "" {
			source, c.Limits = "VERBLINE_LIMITS", os.Getenv("VERBLINE_LIMITS")
		}
	}
	if err := c.Quota.Register(shm.Device, quota.SharedBytes, quota.Conn); err != nil {
		return fmt.Errorf("Config.Quota: %w", err)
	}
	if err := c.Quota.SetLimits(c.Limits); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	return nil
}

var defaultNode struct {
	sync.Mutex
	node *Node
}

// Default returns the Node that [Listen] and [Dial] use, as do a [Dialer] and a
// [ListenConfig] whose Node is nil. The first call opens it with the zero Config. If
// it has been closed, the next call opens a new one.
func Default() (*Node, error) {
	defaultNode.Lock()
	defer defaultNode.Unlock()
	if n := defaultNode.node; n != nil && !n.isClosed() {
		return n, nil
	}
	var err error
	defaultNode.node, err = Open(Config{})
	return defaultNode.node, err
}

// Config returns the Node's settings, including those that came from the environment
// and the defaults.
func (n *Node) Config() Config { return n.config.clone() }

// Quota returns the Node's quota group. To limit one tenant's connections, make a
// child of it with [quota.Group.NewChild].
func (n *Node) Quota() *quota.Group { return n.config.Quota }
