package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// loopbackTime bounds the wait for bytes to cross the stand-in. They are usually
// there when the write returns, but TCP_CORK holds them for 200 ms.
const loopbackTime = time.Second

// A standIn is a connected pair of kernel sockets, one of which the callbacks of
// SyscallConn get. The connection's pending bytes are put into it for the time of
// a callback, and what a callback writes is sent on. On a TCP network it is a
// loopback TCP connection, so that TCP's options work.
type standIn struct {
	conn      *Conn
	user, own int
	tcp       bool

	inUse   sync.RWMutex // read-locked while the descriptors are used
	ended   bool         // user shows the end of the stream; guarded by the receiver's lock
	writing sync.Mutex   // held by RawConn.Write

	// marking orders the changes of stateRawWrites. Close and CloseWrite test that bit
	// without a lock, so it must never be clear while a finished callback's bytes wait.
	marking    sync.Mutex
	unsent     []byte // taken from the stand-in; guarded by the sender's lock
	forwarding atomic.Bool
	broken     atomic.Pointer[error] // why written bytes could not be sent
}

func newStandIn(c *Conn) (*standIn, error) {
	s := &standIn{conn: c, tcp: c.config.Network != "unix"}
	pair, err := sys.SocketPair(s.tcp)
	if err != nil {
		return nil, fmt.Errorf("cannot make a socket for SyscallConn: %w", err)
	}
	s.user, s.own = pair[0], pair[1]
	return s, nil
}

// show runs call while the stand-in holds the bytes that have arrived, and
// consumes as many as call has read. With no bytes, it shows and returns the end
// of the stream, if that has come. The caller holds r.
func (s *standIn) show(r *Receiver, call func()) (consumed int, end, _ error) {
	unread, end := r.readAhead()
	if s.ended && end == nil {
		return 0, nil, fmt.Errorf("cannot read through SyscallConn after CloseRead: %w", errors.ErrUnsupported)
	}
	if end != nil && !errors.Is(end, io.EOF) && !s.tcp {
		return 0, end, end // a Unix socket could only show it as a clean end
	}
	if len(unread) == 0 {
		s.showEnd(end)
		call()
		return 0, end, nil
	}
	// A small receive buffer, which a callback may have set, would leave some bytes under way.
	room, _ := unix.GetsockoptInt(s.user, unix.SOL_SOCKET, unix.SO_RCVBUF)
	unread = unread[:min(len(unread), maxUnread, room/4)]
	shown, err := unix.SendmsgN(s.own, unread, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	if err != nil {
		return 0, nil, os.NewSyscallError("sendmsg", err)
	}
	if !eventually(func() bool { return queued(s.user, unix.SIOCINQ) == shown }) {
		return 0, nil, errors.New("the loopback interface did not deliver the bytes for SyscallConn")
	}
	call()
	left := queued(s.user, unix.SIOCINQ)
	if left > 0 {
		// They are the bytes that are there already, so this only empties the socket.
		_, _, err = unix.Recvfrom(s.user, unread[shown-left:shown], unix.MSG_DONTWAIT)
	}
	r.Release(shown - left)
	return shown - left, nil, os.NewSyscallError("recvfrom", err)
}

// showEnd makes the stand-in give the end of the stream, or ECONNRESET for a failure.
func (s *standIn) showEnd(end error) {
	if end == nil || s.ended {
		return
	}
	if s.ended = true; errors.Is(end, io.EOF) || !s.tcp {
		_ = unix.Shutdown(s.own, unix.SHUT_WR)
	} else {
		s.broken.Store(&end)
		sys.ResetTCP(s.own)
	}
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.user), Events: unix.POLLIN}}, int(loopbackTime.Milliseconds()))
}

// written reports whether the stand-in holds bytes, or the end of the stream, to send on.
func (s *standIn) written() bool {
	if s.broken.Load() != nil || s.conn.send.state.Load()&stateShut != 0 {
		return false
	}
	if s.underWay() {
		return true
	}
	var first [1]byte
	_, _, err := unix.Recvfrom(s.own, first[:], unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return err == nil
}

// underWay reports whether bytes that a callback has written may not have crossed yet.
// Only their acknowledgement proves that they have, since the kernel may deliver them later.
func (s *standIn) underWay() bool {
	if !s.tcp || queued(s.user, unix.SIOCOUTQ) == 0 {
		return false
	}
	_ = unix.SetsockoptInt(s.own, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) // or else the wait is for a delayed ACK
	return queued(s.user, unix.SIOCOUTQ) > 0
}

func (s *standIn) markWrites() {
	s.marking.Lock()
	defer s.marking.Unlock()
	s.conn.send.state.Or(stateRawWrites)
}

// unmarkWrites clears stateRawWrites and reports true, unless there is more to send.
func (s *standIn) unmarkWrites() bool {
	s.marking.Lock()
	defer s.marking.Unlock()
	if s.written() {
		return false
	}
	s.conn.send.state.And(^stateRawWrites)
	return true
}

// noticeWrites starts to send what a callback has written. A kernel socket would
// have taken those bytes too, so the callback's caller does not wait for them.
func (s *standIn) noticeWrites() {
	if !s.written() {
		return
	}
	sender := &s.conn.send
	if s.markWrites(); s.forwarding.Swap(true) {
		return
	}
	go func() { // Close ends it, by taking the sender's lock
		for {
			err := s.conn.flushRaw()
			s.forwarding.Store(false)
			switch {
			case errors.Is(err, os.ErrDeadlineExceeded):
				time.Sleep(backgroundPoll) // the deadline may be moved
			case err != nil:
				return
			}
			if sender.state.Load()&stateRawWrites == 0 || s.forwarding.Swap(true) {
				return
			}
		}
	}()
}

// forward sends all that callbacks have written. The caller holds the sender.
func (s *standIn) forward(ctx context.Context, sender *Sender) (err error) {
	if err := sender.Check(ctx); err != nil {
		return err // after Close, the descriptors are gone
	}
	var buffer []byte
	for err == nil {
		if len(s.unsent) > 0 {
			var n int
			n, err = sender.send(ctx, s.unsent)
			s.unsent = s.unsent[n:]
			continue
		}
		if s.unmarkWrites() {
			return nil
		}
		if buffer == nil {
			buffer = make([]byte, maxUnread)
		}
		eventually(func() bool { return !s.underWay() || queued(s.own, unix.SIOCINQ) > 0 })
		n, _, failed := unix.Recvfrom(s.own, buffer, unix.MSG_DONTWAIT)
		if n == 0 && failed == nil { // the callback has called shutdown
			sender.state.Or(stateShut)
			sender.state.And(^stateRawWrites)
			return sender.link.CloseWrite()
		}
		s.unsent = buffer[:max(n, 0)]
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		s.broken.Store(&err)
		sender.state.And(^stateRawWrites)
	}
	return err
}

// close closes the descriptors. The connection is marked as closed already.
func (s *standIn) close() {
	s.inUse.Lock()
	defer s.inUse.Unlock()
	s.conn.send.mu.Lock() // waits for forward
	defer s.conn.send.mu.Unlock()
	if linger, err := unix.GetsockoptLinger(s.user, unix.SOL_SOCKET, unix.SO_LINGER); err == nil && linger.Onoff != 0 {
		_ = s.conn.SetLinger(time.Duration(linger.Linger) * time.Second)
	}
	if s.tcp {
		sys.ResetTCP(s.own) // leaves nothing in TIME_WAIT
	}
	sys.CloseFDs([]int{s.user, s.own})
}

func queued(fd int, queue uint) int {
	n, _ := unix.IoctlGetInt(fd, queue)
	return n
}

// eventually waits up to loopbackTime for the kernel.
func eventually(holds func() bool) bool {
	for waited := time.Duration(0); !holds(); waited += 100 * time.Microsecond {
		if waited > loopbackTime {
			return false
		}
		time.Sleep(100 * time.Microsecond)
	}
	return true
}
