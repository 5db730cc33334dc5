package channel

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

var (
	errSaidClose   = errors.New("this end has sent its last frame")
	errSaidGoodbye = errors.New("this end has said that it closes")
	errPeerClosed  = fmt.Errorf("the peer has closed the channel: %w", syscall.EPIPE)
	errPeerGone    = fmt.Errorf("the peer has gone: %w", syscall.ECONNRESET)
)

// goodbyeWait bounds the wait for room in the socket of a peer that is paused.
const goodbyeWait = time.Second

// A mux exchanges frames with the peer: requests for remote access and their
// replies, and in framed mode the message stream too.
//
// One goroutine reads and one writes. The reader never waits for anything but
// the carrier: data has credit, a reply has its Op, and a request has one of
// remote.Depth places in owed. So two muxes cannot block each other.
type mux struct {
	terms
	carrier  carrier
	framed   *framedLink // nil in direct mode
	regions  *region.Registry
	payer    *quota.Group
	linger   time.Duration
	closing  func() bool // reports whether this end has begun to close the connection
	pipeline *remote.Pipeline
	leases   leases
	loans    *loans // nil unless messages can travel as references

	work     wait.Signal   // notified when the writer should look
	ended    chan struct{} // closed when err has been set
	stopping chan struct{}
	done     chan struct{} // closed when both goroutines have ended
	stopOnce sync.Once

	err atomic.Pointer[error] // why the channel has ended; set once, under mu

	mu       sync.Mutex
	finished bool
	requests []*remote.Op
	awaited  [remote.Depth]*remote.Op // requests that have been written, by tag
	remotes  map[*remote.Remote]struct{}
	owed     []reply
	notices  []notice
	grants   map[uint64]admission
}

func newMux(c carrier, agreed terms, cfg *Config) *mux {
	return &mux{
		terms: agreed, carrier: c, pipeline: remote.NewPipeline(agreed.fabric), regions: cfg.Regions, payer: cfg.Payer, linger: cfg.Linger,
		work: wait.NewSignal(), ended: make(chan struct{}), stopping: make(chan struct{}), done: make(chan struct{}),
		remotes: map[*remote.Remote]struct{}{}, grants: map[uint64]admission{}, leases: leases{bases: map[uint64]leaseBase{}},
	}
}

func (m *mux) start() {
	go func() {
		var writer sync.WaitGroup
		writer.Go(m.runWriter)
		err := m.runReader()
		m.stop(err)
		if _, cutOff := errors.AsType[cutOffError](err); cutOff && m.leases.owned() != nil {
			m.leases.owned().CutOff()
		}
		writer.Wait()
		m.finish()
		close(m.done)
	}()
}

// refuse makes later requests fail. The first cause stands.
func (m *mux) refuse(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err.CompareAndSwap(nil, &cause) {
		close(m.ended)
	}
}

// failure returns the cause that refuse has recorded, or nil.
func (m *mux) failure() error {
	if cause := m.err.Load(); cause != nil {
		return *cause
	}
	return nil
}

// stop makes both goroutines end. The first cause stands.
func (m *mux) stop(cause error) {
	m.stopOnce.Do(func() {
		m.refuse(cause)
		if m.framed != nil {
			recvErr := cause
			if errors.Is(cause, errPeerClosed) {
				recvErr = io.EOF
			}
			m.framed.fail(cause, recvErr)
		}
		close(m.stopping)
		_ = m.carrier.Close() // the peer's confirmation, not this, says what was delivered
	})
}

// finish fails whatever still depends on the peer.
func (m *mux) finish() {
	m.mu.Lock()
	pending, remotes, grants := append(m.requests, m.awaited[:]...), m.remotes, m.grants
	m.requests, m.awaited, m.remotes, m.grants = nil, [remote.Depth]*remote.Op{}, nil, nil
	for _, n := range m.notices {
		closeFiles(n.files)
	}
	m.finished, m.notices = true, nil
	m.mu.Unlock()
	if m.loans != nil {
		m.loans.pool.Stop()
	}
	for _, s := range pending {
		if s != nil {
			s.Complete(m.failure())
		}
	}
	for r := range remotes {
		r.End(m.failure())
	}
	for _, grant := range grants {
		grant.Unwatch(m)
	}
	m.carrier.release()
}

// abort ends the calls in progress. Close has been called, and the link may go on
// delivering in the background.
func (m *mux) abort() {
	m.refuse(net.ErrClosed)
	m.mu.Lock()
	remotes := slices.Collect(maps.Keys(m.remotes))
	m.mu.Unlock()
	for _, r := range remotes {
		r.End(m.failure())
	}
	m.pipeline.Abort()
	if m.loans != nil {
		m.loans.pool.Stop()
	}
}

// close frees what the mux holds. The link has been reset, so the peer's device can
// no longer reach a lease.
func (m *mux) close() {
	m.refuse(net.ErrClosed)
	if m.files != nil && m.features&flagGoodbye != 0 {
		// The end of a socket looks the same whether its process has closed it or died.
		m.post(notice{kind: frameClose})
		timer := time.NewTimer(min(m.linger, goodbyeWait))
		defer timer.Stop()
		select {
		case <-m.stopping:
		case <-timer.C:
		}
	}
	m.stop(net.ErrClosed)
	<-m.done
	m.pipeline.Close()
	m.leases.close()
	if m.loans != nil {
		m.loans.pool.Close()
		m.loans.mirror.Close()
	}
}
