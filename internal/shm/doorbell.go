//go:build linux

package shm

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// drainEvery is how many times this end arms before it empties its socket. The
// netpoller is edge-triggered and each byte makes an edge, so a wake-up needs
// no read; but the peer's send buffer must never fill. socketBuffer holds several
// times as many one-byte packets.
const (
	drainEvery   = 16
	socketBuffer = 64 << 10
)

// A doorbell parks and wakes the two directions of a link on its one socket. The
// first to park leads: it waits in the netpoller and passes on every wake-up
// to the other, which waits on a Signal.
type doorbell struct {
	socket *os.File
	raw    syscall.RawConn
	fd     uintptr // valid until Reset

	woken [2]atomic.Bool // by wake, until the next park returns
	arms  atomic.Int32   // since the last drain

	waitSlots [2]wait.Slot
	sleepers  [2]sleeper
	follower  wait.Signal

	mu          sync.Mutex
	leader      *sleeper
	following   atomic.Bool // written under mu
	interrupted bool        // the socket's read deadline is in the past

	fileMu sync.Mutex
	file   *os.File // passed by the peer, and not yet taken
}

// A sleeper holds what one direction needs to ask for a notification and to look for news.
type sleeper struct {
	flags *atomic.Uint32
	ready func() bool
	look  func(uintptr) bool // for RawConn.Read, made once so that parking does not allocate
}

func (b *doorbell) init(socket *os.File) (err error) {
	b.socket, b.follower = socket, wait.NewSignal()
	if b.raw, err = socket.SyscallConn(); err != nil {
		return err
	}
	return sys.WithFD(socket, func(fd int) error {
		b.fd = uintptr(fd)
		return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer))
	})
}

// inherit takes over the socket of a doorbell that is no longer used.
func (b *doorbell) inherit(old *doorbell) {
	b.socket, b.raw, b.fd, b.follower = old.socket, old.raw, old.fd, wait.NewSignal()
	b.arms.Store(old.arms.Load())
	old.dropFile()
}

// serve sets up one direction. ready reports whether it has news.
func (b *doorbell) serve(d link.Direction, flags *atomic.Uint32, ready func() bool) {
	s := &b.sleepers[d]
	s.flags, s.ready = flags, ready
	// RawConn.Read forgets earlier edges before its first call of look. So the
	// follower is notified and the flag is armed in here, never before.
	s.look = func(fd uintptr) bool {
		if b.arms.Load() >= drainEvery {
			b.drain(int(fd))
		}
		if b.following.Load() {
			b.follower.Notify()
		}
		return ready() || b.arm(s)
	}
}

// arm asks the peer for a notification, and then looks once more for news.
func (b *doorbell) arm(s *sleeper) bool {
	b.arms.Add(1)
	s.flags.Store(flagParked)
	return s.ready()
}

// park waits for the peer's notification or for wake. It may return early.
func (b *doorbell) park(d link.Direction) {
	s := &b.sleepers[d]
	b.mu.Lock()
	leads := b.leader == nil
	if leads {
		b.leader = s
	} else {
		b.following.Store(true)
	}
	b.mu.Unlock()

	if leads {
		_ = b.raw.Read(s.look) // an error is the deadline that wake sets
	} else if !b.arm(s) {
		<-b.follower
	}
	if s.flags.Load() != 0 {
		s.flags.Store(0)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	if !leads {
		b.following.Store(false)
		return
	}
	b.leader = nil
	if b.interrupted {
		b.interrupted = false
		_ = b.socket.SetReadDeadline(time.Time{})
	}
	if b.following.Load() {
		b.follower.Notify() // so that it takes the lead
	}
}

// wake ends the current or the next park in one direction.
func (b *doorbell) wake(d link.Direction) {
	b.woken[d].Store(true)
	b.waitSlots[d].Wake()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.leader == &b.sleepers[d] {
		b.interrupted = true
		_ = b.socket.SetReadDeadline(time.Unix(1, 0))
	} else if b.following.Load() {
		b.follower.Notify()
	}
}

// notify wakes the peer if it has armed flags. A failure needs no handling:
// the peer has gone, or has broken the rules.
func (b *doorbell) notify(flags *atomic.Uint32) {
	if flags.And(^flagParked)&flagParked != 0 {
		var notification byte
		_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, b.fd, uintptr(unsafe.Pointer(&notification)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	}
}

// drain empties the socket, and keeps a file that it finds there.
func (b *doorbell) drain(fd int) {
	b.arms.Store(0)
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	var notifications [4 * drainEvery]byte
	for range 2 { // a file ends a read early
		_, fds, _ := sys.TryReceive(fd, notifications[:], 1)
		if len(fds) == 0 {
			return
		}
		_ = b.file.Close() // a nil file only returns an error
		b.file = os.NewFile(uintptr(fds[0]), "passed by the peer")
	}
}

// lend runs use on the socket, once that has been emptied.
func (b *doorbell) lend(use func(fd uintptr)) error {
	// The drain, or use, may swallow a notification that a sleeper waits for.
	defer b.wake(link.Recv)
	defer b.wake(link.Send)
	return b.raw.Control(func(fd uintptr) {
		b.drain(int(fd))
		use(fd)
	})
}

// takeFile returns the file that the peer has passed, if any.
func (b *doorbell) takeFile() *os.File {
	_ = b.lend(func(uintptr) {})
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	file := b.file
	b.file = nil
	return file
}

func (b *doorbell) close() {
	_ = b.socket.Close()
	b.dropFile()
}

func (b *doorbell) dropFile() {
	b.fileMu.Lock()
	defer b.fileMu.Unlock()
	_ = b.file.Close()
	b.file = nil
}
