package mesh

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// bells wake processes and tell of their ends. Each process has one socket
// pair: it reads the bell, and every peer holds a copy of the rope. A byte on a
// rope wakes its process, and the rope hangs up when that process closes or dies.
type bells struct {
	bell  *os.File
	ropes []int // by peer; these stay out of Go's poller, which would wake for each byte read
	watch *os.File

	listeners sync.WaitGroup
}

// newBell returns the two ends of a process's pair.
func newBell() (bell *os.File, rope int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, -1, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "bell"), fds[1], nil
}

// newBells takes over the descriptors, unless it fails.
func newBells(bell *os.File, ropes []int) (*bells, error) {
	watch, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = unix.SetNonblock(watch, true)
	for i := 0; err == nil && i < len(ropes); i++ {
		event := unix.EpollEvent{Events: unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: int32(i)}
		err = unix.EpollCtl(watch, unix.EPOLL_CTL_ADD, ropes[i], &event)
	}
	if err != nil {
		_ = unix.Close(watch)
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return &bells{bell: bell, ropes: ropes, watch: os.NewFile(uintptr(watch), "ropes")}, nil
}

// listen calls wake after each ring, and hungUp and then wake for each peer
// that ends, until close.
func (b *bells) listen(wake func(), hungUp func(peer int)) {
	b.listeners.Go(func() {
		var rings [256]byte
		for {
			if _, err := b.bell.Read(rings[:]); err != nil {
				return
			}
			wake()
		}
	})
	b.listeners.Go(func() {
		raw, err := b.watch.SyscallConn()
		if err != nil {
			return
		}
		_ = raw.Read(func(fd uintptr) bool {
			var events [16]unix.EpollEvent
			for {
				n, err := unix.EpollWait(int(fd), events[:], 0)
				if errors.Is(err, unix.EINTR) {
					continue
				}
				if n <= 0 {
					return false
				}
				for _, event := range events[:n] {
					hungUp(int(event.Fd))
				}
				wake()
			}
		})
	})
}

var ding = []byte{1}

// ring never blocks. It fails only if earlier rings are unread, or the peer has
// gone, and in neither case is one needed.
func (b *bells) ring(peer int) {
	_ = unix.Send(b.ropes[peer], ding, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

func (b *bells) close() {
	b.watch.Close()
	b.bell.Close()
	b.listeners.Wait()
	closeAll(b.ropes)
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
