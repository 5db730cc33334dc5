package softroce

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// pause makes Serve return, and keeps the port. The socket is connected to itself
// meanwhile, so the kernel tells other senders that nobody is there.
func (s *socket) pause() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = true
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Connect(int(fd), s.sockaddr(s.addr, wire.UDPPort)) }) // or else senders time out
	_ = s.file.SetReadDeadline(time.Unix(1, 0))
}

// resume undoes pause, and reports whether Serve has to be called again.
func (s *socket) resume() (stopped bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.paused {
		return false
	}
	_ = s.raw.Control(func(fd uintptr) {
		none := unix.RawSockaddr{Family: unix.AF_UNSPEC} // dissolves the connection
		_, _, _ = unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&none)), unsafe.Sizeof(none))
	})
	_ = s.file.SetReadDeadline(time.Time{})
	stopped, s.paused, s.stopped = s.stopped, false, false
	return stopped
}

// stopIfPaused reports whether Serve must return.
func (s *socket) stopIfPaused() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = s.paused
	return s.stopped
}
