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
	"github.com/verbline/verbline/internal/wait"
)

var (
	errSaidClose  = errors.New("this end has sent its last frame")
	errPeerClosed = fmt.Errorf("the peer has closed the channel: %w", syscall.EPIPE)
	errPeerGone   = fmt.Errorf("the peer has gone: %w", syscall.ECONNRESET)
)

// A wire exchanges frames with the peer: requests for remote access and their
// replies, and in framed mode the message stream too.
//
// One goroutine reads and one writes. The reader never waits for anything but
// the carrier: data has credit, a reply has its slot, and a request has one of
// slotCount places in owed. So two wires cannot block each other.
type wire struct {
	carrier carrier
	fabric  link.Fabric // nil unless the channel is direct on rdma
	framed  *framedLink // nil in direct mode
	regions *region.Registry
	linger  time.Duration
	window  window

	work     wait.Signal // notified when the writer should look
	stopping chan struct{}
	done     chan struct{} // closed when both goroutines have ended
	stopOnce sync.Once

	mu       sync.Mutex
	err      error // why remote access has ended; set once
	requests []*slot
	awaited  [slotCount]*slot // requests that have been written, by tag
	remotes  map[*Remote]struct{}
	owed     []reply
	revoked  []uint64 // grants whose end the peer has yet to hear of
	grants   map[uint64]*region.Grant
}

func newWire(c carrier, fabric link.Fabric, cfg *Config) *wire {
	w := &wire{
		carrier: c, fabric: fabric, regions: cfg.Regions, linger: cfg.Linger,
		work: wait.NewSignal(), stopping: make(chan struct{}), done: make(chan struct{}),
		remotes: map[*Remote]struct{}{}, grants: map[uint64]*region.Grant{},
	}
	w.window.init(fabric)
	return w
}

func (w *wire) start() {
	go func() {
		var writer sync.WaitGroup
		writer.Go(w.runWriter)
		w.stop(w.runReader())
		writer.Wait()
		w.finish()
		close(w.done)
	}()
}

// refuse makes later requests fail. The first cause stands.
func (w *wire) refuse(cause error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err == nil {
		w.err = cause
	}
}

// stop makes both goroutines end. The first cause stands.
func (w *wire) stop(cause error) {
	w.stopOnce.Do(func() {
		w.refuse(cause)
		if w.framed != nil {
			recvErr := cause
			if errors.Is(cause, errPeerClosed) {
				recvErr = io.EOF
			}
			w.framed.fail(cause, recvErr)
		}
		close(w.stopping)
		_ = w.carrier.Close() // the peer's confirmation, not this, says what was delivered
	})
}

// finish fails whatever still depends on the peer.
func (w *wire) finish() {
	w.mu.Lock()
	pending, remotes, grants := append(w.requests, w.awaited[:]...), w.remotes, w.grants
	w.requests, w.awaited, w.remotes, w.grants = nil, [slotCount]*slot{}, nil, nil
	w.mu.Unlock()
	for _, s := range pending {
		if s != nil {
			s.complete(w.err)
		}
	}
	for r := range remotes {
		r.end(w.err)
	}
	for _, grant := range grants {
		grant.Unwatch(w)
	}
	if c, ok := w.carrier.(fileCarrier); ok {
		c.dropFiles()
	}
}

// close ends remote access. The link has closed.
func (w *wire) close() {
	w.stop(net.ErrClosed)
	<-w.done
	w.window.close()
}

func (w *wire) runReader() error {
	size := 512
	if w.framed != nil {
		size = 8 << 10
	}
	r := bufio.NewReaderSize(w.carrier, size)
	body := make([]byte, maxText)
	for {
		if err := w.readFrame(r, body); err != nil {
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

func (w *wire) readFrame(r io.Reader, body []byte) error {
	if _, err := io.ReadFull(r, body[:frameHeaderSize]); err != nil {
		return err
	}
	f, err := parseFrame(body)
	switch {
	case err != nil:
		return err
	case f.kind <= frameClose && w.framed == nil:
		return protocolError("a frame of kind %d came in direct mode", f.kind)
	case f.kind == frameData:
		return w.framed.receiveData(r, f.size)
	case f.kind == frameDone:
		return w.receiveDone(r, f)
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
		return w.framed.receiveCredit(word(body, 0))
	case frameAttach:
		return w.owe(reply{tag: f.tag, token: region.Token(body)})
	case frameAccess:
		return w.receiveAccess(r, f, body)
	case frameGranted:
		return w.receiveGranted(f, body)
	case frameFailed:
		return w.receiveFailed(f, body)
	case frameRevoked:
		w.receiveRevoked(word(body, 0))
		return nil
	default:
		return errPeerClosed
	}
}

func (w *wire) runWriter() {
	err := w.write()
	if err == nil {
		return
	}
	err = carrierError(err)
	if w.framed != nil && !errors.Is(err, errSaidClose) {
		w.framed.fail(err, nil)
	}
	// What the peer sent before it went is still to be read.
	timer := time.NewTimer(w.linger)
	defer timer.Stop()
	if errors.Is(err, errSaidClose) {
		timer.Stop() // Close keeps the time
	}
	select {
	case <-w.stopping:
	case <-timer.C:
		w.stop(err)
	}
}

func (w *wire) write() error {
	var control batch
	scratch := make([]byte, 0, 3*frameHeaderSize)
	for more := false; ; {
		if !more {
			select {
			case <-w.work:
			case <-w.stopping:
				return nil
			}
		}
		err := control.write(w)
		if err == nil && w.framed != nil {
			more, err = w.framed.flush(w.carrier, scratch)
		}
		if err != nil {
			return err
		}
	}
}

// A batch is the writer's work on frames other than the message stream's.
type batch struct {
	requests []*slot
	replies  []reply
	revoked  []uint64
	out      []byte // frames not yet written
}

// write sends all that is queued, in few writes.
func (b *batch) write(w *wire) error {
	w.mu.Lock()
	b.requests = append(b.requests[:0], w.requests...)
	b.replies, w.owed = w.owed, b.replies[:0]
	b.revoked, w.revoked = w.revoked, b.revoked[:0]
	w.mu.Unlock()
	if len(b.requests)+len(b.replies)+len(b.revoked) == 0 {
		return nil
	}
	buffer := getChunk()
	defer func() {
		b.out = nil
		buffer.recycle()
	}()
	b.out = buffer.bytes[:0]
	for _, id := range b.revoked {
		b.out = appendFrame(b.out, frame{kind: frameRevoked}, id)
		if err := b.makeRoom(w); err != nil {
			return err
		}
	}
	for _, s := range b.requests {
		b.out = w.appendRequest(b.out, s)
		if err := b.makeRoom(w); err != nil {
			return err
		}
	}
	for i := range b.replies {
		if err := b.answer(w, &b.replies[i]); err != nil {
			return err
		}
		if err := b.makeRoom(w); err != nil {
			return err
		}
	}
	return b.flush(w)
}

// makeRoom sees to it that out can take the largest frame.
func (b *batch) makeRoom(w *wire) error {
	if len(b.out) < chunkSize/2 {
		return nil
	}
	return b.flush(w)
}

func (b *batch) flush(w *wire) (err error) {
	if len(b.out) > 0 {
		_, err = w.carrier.Write(b.out)
		b.out = b.out[:0]
	}
	return err
}
