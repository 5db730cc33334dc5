package sys

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// An Epoll is an epoll set that itself waits in Go's netpoller, so that sleeping
// on many descriptors holds no thread. Add and Remove must not race with Close.
type Epoll struct {
	fd     int
	file   *os.File
	raw    syscall.RawConn
	events [64]unix.EpollEvent
	tokens [64]int32
}

// NewEpoll returns an empty set.
func NewEpoll() (*Epoll, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // or else os.NewFile would not give it to the netpoller
	e := &Epoll{fd: fd, file: os.NewFile(uintptr(fd), "epoll set")}
	e.raw, _ = e.file.SyscallConn() // fails only for a nil file
	// Setting a deadline fails if the netpoller did not take the descriptor.
	if err := e.file.SetReadDeadline(time.Time{}); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// Add makes Collect report token for fd, until Remove or until fd is closed.
func (e *Epoll) Add(fd int, token int32, interest Interest) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: token}
	if interest == HangUp {
		event.Events = unix.EPOLLRDHUP | unix.EPOLLONESHOT
	}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(e.fd, unix.EPOLL_CTL_ADD, fd, &event))
}

// Remove takes fd out of the set, if it is there.
func (e *Epoll) Remove(fd int) { _ = unix.EpollCtl(e.fd, unix.EPOLL_CTL_DEL, fd, nil) }

// Collect returns the tokens of descriptors with news, which are valid until the
// next call. With wait, it parks until there is news, and returns none only after
// Interrupt or Close. One goroutine at a time calls it.
func (e *Epoll) Collect(wait bool) []int32 {
	tokens := e.tokens[:0]
	_ = e.raw.Read(func(fd uintptr) bool {
		n, err := unix.EpollWait(int(fd), e.events[:], 0)
		for errors.Is(err, unix.EINTR) {
			n, err = unix.EpollWait(int(fd), e.events[:], 0)
		}
		for i := range n {
			tokens = append(tokens, e.events[i].Fd)
		}
		return n > 0 || !wait
	})
	return tokens
}

// Serve calls handle with the token of each piece of news, until Interrupt or Close.
func (e *Epoll) Serve(handle func(token int32)) {
	for tokens := e.Collect(true); len(tokens) > 0; tokens = e.Collect(true) {
		for _, token := range tokens {
			handle(token)
		}
	}
}

// Interrupt ends the current Collect, and every later one until Resume.
func (e *Epoll) Interrupt() { _ = e.file.SetReadDeadline(time.Unix(1, 0)) }

// Resume undoes Interrupt.
func (e *Epoll) Resume() { _ = e.file.SetReadDeadline(time.Time{}) }

// Close ends Collect for good.
func (e *Epoll) Close() { _ = e.file.Close() }
