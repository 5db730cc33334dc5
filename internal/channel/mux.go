package channel

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/wait"
)

var (
	errSaidClose  = errors.New("this end has sent its last frame")
	errPeerClosed = fmt.Errorf("the peer has closed the channel: %w", syscall.EPIPE)
	errPeerGone   = fmt.Errorf("the peer has gone: %w", syscall.ECONNRESET)
)

// A mux exchanges frames with the peer: requests for remote access and their
// replies, and in framed mode the message stream too.
//
// One goroutine reads and one writes. The reader never waits for anything but
// the carrier: data has credit, a reply has its Op, and a request has one of
// remote.Depth places in owed. So two muxes cannot block each other.
type mux struct {
	carrier  carrier
	framed   *framedLink // nil in direct mode
	regions  *region.Registry
	linger   time.Duration
	pipeline *remote.Pipeline

	work     wait.Signal // notified when the writer should look
	stopping chan struct{}
	done     chan struct{} // closed when both goroutines have ended
	stopOnce sync.Once

	mu       sync.Mutex
	err      error // why remote access has ended; set once
	requests []*remote.Op
	awaited  [remote.Depth]*remote.Op // requests that have been written, by tag
	remotes  map[*remote.Remote]struct{}
	owed     []reply
	revoked  []uint64 // grants whose end the peer has yet to hear of
	grants   map[uint64]*region.Grant
}

func newMux(c carrier, fabric link.Fabric, cfg *Config) *mux {
	return &mux{
		carrier: c, pipeline: remote.NewPipeline(fabric), regions: cfg.Regions, linger: cfg.Linger,
		work: wait.NewSignal(), stopping: make(chan struct{}), done: make(chan struct{}),
		remotes: map[*remote.Remote]struct{}{}, grants: map[uint64]*region.Grant{},
	}
}

func (m *mux) start() {
	go func() {
		var writer sync.WaitGroup
		writer.Go(m.runWriter)
		m.stop(m.runReader())
		writer.Wait()
		m.finish()
		close(m.done)
	}()
}

// refuse makes later requests fail. The first cause stands.
func (m *mux) refuse(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err == nil {
		m.err = cause
	}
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
	m.mu.Unlock()
	for _, s := range pending {
		if s != nil {
			s.Complete(m.err)
		}
	}
	for r := range remotes {
		r.End(m.err)
	}
	for _, grant := range grants {
		grant.Unwatch(m)
	}
	m.carrier.release()
}

// close ends remote access. The link has closed.
func (m *mux) close() {
	m.stop(net.ErrClosed)
	<-m.done
	m.pipeline.Close()
}

func (m *mux) runReader() error {
	size := 512
	if m.framed != nil {
		size = 8 << 10
	}
	r := bufio.NewReaderSize(m.carrier, size)
	body := make([]byte, maxText)
	for {
		if err := m.readFrame(r, body); err != nil {
			return carrierError(err)
		}
	}
}

// carrierError gives the many ways in which a stream just ends the one errno.
func carrierError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.ErrClosedPipe) {
		return errPeerGone
	}
	return err
}

func (m *mux) readFrame(r io.Reader, body []byte) error {
	if _, err := io.ReadFull(r, body[:frameHeaderSize]); err != nil {
		return err
	}
	f, err := parseFrame(body)
	switch {
	case err != nil:
		return err
	case f.kind <= frameClose && m.framed == nil:
		return protocolError("a frame of kind %d came in direct mode", f.kind)
	case f.kind == frameData:
		return m.framed.receiveData(r, f.size)
	case f.kind == frameDone:
		return m.receiveDone(r, f)
	case f.kind == frameAccess:
		body = body[:fixedSize]
	default:
		body = body[:f.size]
	}
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	switch f.kind {
	case frameCredit:
		return m.framed.receiveCredit(word(body, 0))
	case frameAttach:
		return m.owe(reply{tag: f.tag, token: region.Token(body)})
	case frameAccess:
		return m.receiveAccess(r, f, body)
	case frameGranted:
		return m.receiveGranted(f, body)
	case frameFailed:
		return m.receiveFailed(f, body)
	case frameRevoked:
		m.receiveRevoked(word(body, 0))
		return nil
	default:
		return errPeerClosed
	}
}
