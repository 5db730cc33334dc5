//go:build linux

package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/quota"
)

// A Transport makes the shared-memory links of one Node.
type Transport struct {
	config Config
	shared atomic.Int64 // bytes charged
	silent silentListeners
	spares dialerSpares

	mu        sync.Mutex
	conns     map[int32]*conn // by token
	lastToken int32
	service   *service    // nil while there are no links
	idle      *time.Timer // runs stopIfIdle
	closed    bool

	stopping sync.Mutex // held while a service stops
}

// New returns a Transport. It starts and opens nothing.
func New(config Config) *Transport {
	if config.Remotes == nil {
		config.Remotes = new(link.RemoteAddrs)
	}
	return &Transport{config: config, conns: map[int32]*conn{}, silent: silentListeners{probes: map[Address]*probe{}}}
}

// SharedBytes returns the memory that this end of its links answers for.
func (t *Transport) SharedBytes() int64 { return t.shared.Load() }

// Close stops the Transport, after its listeners and links are closed.
func (t *Transport) Close() {
	t.spares.close()
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.stopIfIdle()
	t.silent.close()
}

// A claim is a charge for shared bytes.
type claim struct {
	charge *quota.Charge
	bytes  int
}

func (t *Transport) claim(tenant *quota.Group, bytes int) (claim, error) {
	charge, err := tenant.Charge(Device, quota.SharedBytes, int64(bytes))
	if err != nil {
		return claim{}, err
	}
	t.shared.Add(int64(bytes))
	return claim{charge, bytes}, nil
}

func (t *Transport) release(c *claim) {
	c.charge.Release()
	t.shared.Add(-int64(c.bytes))
	*c = claim{}
}

func unavailable(reason report.Reason, format string, args ...any) error {
	return &report.Unavailable{Reason: reason, Err: fmt.Errorf(format, args...)}
}

// explain gives a failure of set-up its reason and its remedy.
func explain(err error) error {
	if _, ok := errors.AsType[*report.Unavailable](err); ok {
		return err
	}
	_, limited := errors.AsType[*quota.LimitError](err)
	switch {
	case limited:
		return &report.Unavailable{Reason: report.Quota, Err: err}
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ETOOMANYREFS):
		return unavailable(report.Resources, "%w; raise the limit with ulimit -n or LimitNOFILE=", err)
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOSPC), errors.Is(err, unix.ENOBUFS):
		return unavailable(report.Resources, "%w; check free memory, ulimit -v and vm.max_map_count", err)
	}
	return &report.Unavailable{Reason: report.Failed, Err: err}
}
