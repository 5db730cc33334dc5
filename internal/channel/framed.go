package channel

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wait"
)

// streamWindow is how many bytes of the message stream may be sent and not yet
// consumed. The receiver always has room for them, so its mux never stops
// reading.
const streamWindow = 1 << 20

// A framedLink is the message stream as frames of a mux. The mux's goroutines
// do all I/O, so a cancelled call never interrupts a write.
type framedLink struct {
	link.NoShortcuts

	probe func() link.Delivery // of the connection that carries the frames
	mux   *mux
	news  [2]wait.Signal // ends a Wait
	loan  []byte         // under the send lock: the frame that Reserve began

	mu       sync.Mutex
	in, out  queue // out holds whole frames
	credit   int   // bytes that this end may send
	allowed  int   // bytes that the peer may send
	consumed int   // bytes released and not yet credited to the peer
	closing  bool
	passedOn bool // that connection has delivered every message
	recvErr  error
	sendErr  error
}

func newFramedLink(m *mux, conn net.Conn, under *stream.Conn) *framedLink {
	probe := func() link.Delivery { return probeTCP(conn) }
	if under != nil {
		probe = under.Probe
	}
	return &framedLink{
		probe: probe, mux: m, credit: streamWindow, allowed: streamWindow, news: [2]wait.Signal{wait.NewSignal(), wait.NewSignal()},
	}
}

func (l *framedLink) Bind(link.Owner)       {}
func (l *framedLink) Info() link.Info       { return link.Info{} }
func (l *framedLink) Wait(d link.Direction) { <-l.news[d] }
func (l *framedLink) Wake(d link.Direction) { l.news[d].Notify() }
func (l *framedLink) CloseWrite() error     { return errors.ErrUnsupported }

// Free drops the chunks that nobody will read.
func (l *framedLink) Free() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.in, l.out = queue{}, queue{}
}

func (l *framedLink) Reserve(want int) ([]byte, error) {
	want = min(want, maxData)
	l.mu.Lock()
	// The queue has a bound of its own, for a peer that gives credit and does not read.
	if err := l.sendErr; err != nil || l.credit < want || l.out.size > streamWindow {
		l.mu.Unlock()
		return nil, err
	}
	l.loan = l.out.reserve(frameHeaderSize + want)
	l.mu.Unlock()
	clear(l.loan) // the chunk has served other connections
	return l.loan[frameHeaderSize:], nil
}

func (l *framedLink) Commit(n int, _ bool) error {
	frame{kind: frameData, size: n}.append(l.loan[:0])
	l.loan = nil
	l.mu.Lock()
	defer l.mu.Unlock()
	if n == 0 || l.sendErr != nil {
		l.out.commit(0)
		return l.sendErr
	}
	l.out.commit(frameHeaderSize + n)
	l.credit -= n
	l.mux.work.Notify()
	return nil
}

func (l *framedLink) Peek() ([]byte, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if data := l.in.peek(); data != nil {
		return data, nil
	}
	return nil, l.recvErr
}

func (l *framedLink) Release(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.in.release(n)
	if l.consumed += n; l.consumed >= streamWindow/4 {
		l.mux.work.Notify()
	}
}

// Close has a frameClose sent after the data. The peer confirms it by closing the
// carrier. To close the carrier first would risk a reset, which discards what
// the kernel has yet to send.
func (l *framedLink) Close() {
	l.mux.refuse(net.ErrClosed)
	l.mu.Lock()
	l.closing = true
	l.notePassedOn()
	l.mu.Unlock()
	l.mux.work.Notify()
}

// notePassedOn runs before the frameClose is written, which would count as pending.
func (l *framedLink) notePassedOn() {
	l.passedOn = l.passedOn || l.out.size == 0 && l.probe().Pending == 0
}

func (l *framedLink) Delivery() link.Delivery {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.recvErr == nil:
		// Only the peer's confirmation proves delivery, since something may relay the
		// connection. Until then every queue on the way counts, so that progress shows.
		// But a silent peer confirms nothing, so then what it had acknowledged is delivered.
		below := l.probe()
		if l.passedOn && below.Silence >= link.SilentAfter {
			return link.Delivery{Silence: below.Silence}
		}
		return link.Delivery{Pending: frameHeaderSize + streamWindow - l.credit + l.out.size + below.Pending, Silence: below.Silence}
	case l.out.size > 0 && !errors.Is(l.recvErr, io.EOF):
		return link.Delivery{Pending: l.out.size, Done: true, Err: fmt.Errorf("the last messages were not delivered: %w", l.sendErr)}
	}
	return link.Delivery{Done: true}
}

func (l *framedLink) Reset() {
	l.mux.stop(net.ErrClosed)
	<-l.mux.done
}

// receiveData takes the body of a frameData from r.
func (l *framedLink) receiveData(r io.Reader, n int) error {
	l.mu.Lock()
	if n > l.allowed {
		l.mu.Unlock()
		return protocolError("it sent more than its credit")
	}
	l.allowed -= n
	room := l.in.reserve(n)
	l.mu.Unlock()
	_, err := io.ReadFull(r, room)
	if err != nil {
		n = 0
	}
	l.mu.Lock()
	l.in.commit(n)
	l.mu.Unlock()
	l.Wake(link.Recv)
	return err
}

func (l *framedLink) receiveCredit(n uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n > uint64(streamWindow-l.credit) {
		return protocolError("it gave credit for bytes that were never sent")
	}
	l.credit += int(n)
	l.Wake(link.Send)
	return nil
}

// pending returns the oldest chunk of frames that are still to be written.
func (l *framedLink) pending() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.out.peek()
}

// flush writes credit that is due and the data that pending gave, and reports whether
// more may be waiting. After the frameClose it returns errSaidClose.
func (l *framedLink) flush(w io.Writer, data, scratch []byte) (more bool, err error) {
	l.mu.Lock()
	control := scratch[:0]
	if l.consumed >= streamWindow/4 {
		control = appendFrame(control, frame{kind: frameCredit}, uint64(l.consumed))
		l.allowed += l.consumed
		l.consumed = 0
	}
	last := l.closing && l.out.size == 0
	if last {
		l.notePassedOn()
	}
	l.mu.Unlock()
	if last {
		control = appendFrame(control, frame{kind: frameClose})
	}
	if len(control) > 0 {
		if _, err := w.Write(control); err != nil {
			return false, err
		}
	}
	if last {
		return false, errSaidClose
	}
	if data == nil {
		return false, nil
	}
	if _, err := w.Write(data); err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.out.size > streamWindow {
		l.Wake(link.Send)
	}
	l.out.release(len(data))
	return l.out.size > 0 || l.closing, nil
}

// fail records why sending has ended, and receiving too unless recv is nil. The
// first reasons stand.
func (l *framedLink) fail(send, recv error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sendErr == nil {
		l.sendErr = send
	}
	if l.recvErr == nil {
		l.recvErr = recv
	}
	l.Wake(link.Send)
	l.Wake(link.Recv)
}

func (l *framedLink) Accepted() bool                { return true }
func (l *framedLink) SetBuffer(link.Direction, int) {}
