//go:build linux

package shm

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/report"
)

func (l *listener) acceptAll(socket *os.File) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return // closed already
	}
	spare := spareFD(-1)
	defer spare.release()
	for pause := minRetryPause; l.enterPending(); {
		var fd int
		var borrowed bool
		if raw.Read(func(listening uintptr) bool {
			if err = l.ctx.Err(); err != nil {
				return true // a successor may have the socket by now
			}
			fd, borrowed, err = spare.accept(int(listening))
			if err == nil && !l.address.isFile() && os.Geteuid() != l.listenedAs {
				_ = l.listen(int(listening)) // the program has dropped root
			}
			return !errors.Is(err, unix.EAGAIN)
		}) != nil || errors.Is(err, context.Canceled) {
			return
		}
		switch {
		case err != nil:
			<-l.pending
			l.report(report.EventRefused, explain(os.NewSyscallError("accept", err)))
			l.sleep(pause)
			pause = min(2*pause, time.Second)
		case borrowed:
			<-l.pending
			l.admit(os.NewFile(uintptr(fd), "shared-memory socket"), nil, nil, os.NewSyscallError("accept", unix.EMFILE))
		default:
			pause = minRetryPause
			l.running.Go(func() {
				l.receive(os.NewFile(uintptr(fd), "shared-memory socket"))
				<-l.pending
			})
		}
	}
}

// enterPending waits until one more dialer may be pending, and reports false if the listener has closed.
func (l *listener) enterPending() bool {
	select {
	case l.pending <- struct{}{}:
		return true
	case <-l.ctx.Done():
		return false
	}
}

// A spareFD is a descriptor held in reserve, or -1. With it, a process that is
// out of descriptors can tell its dialers so, and need not leave them waiting.
type spareFD int

// accept also reports whether the connection took the spare's place.
func (s *spareFD) accept(listening int) (fd int, borrowed bool, err error) {
	const flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	s.hold()
	if fd, _, err = unix.Accept4(listening, flags); !errors.Is(err, unix.EMFILE) || *s < 0 {
		return fd, false, err
	}
	// EMFILE comes even when nobody waits, and then the spare should stay.
	if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(listening), Events: unix.POLLIN}}, 0); n == 0 {
		return -1, false, unix.EAGAIN
	}
	s.release()
	fd, _, err = unix.Accept4(listening, flags)
	return fd, true, err
}

func (s *spareFD) hold() {
	if *s < 0 {
		if fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC); err == nil {
			*s = spareFD(fd)
		}
	}
}

func (s *spareFD) release() {
	if *s >= 0 {
		_ = unix.Close(int(*s))
		*s = -1
	}
}
