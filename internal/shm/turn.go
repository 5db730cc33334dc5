//go:build linux

package shm

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A turn queues a goroutine behind every socket that is ready: it signals an
// eventfd, and waits in the netpoller for that very signal.
type turn struct {
	file     *os.File
	raw      syscall.RawConn
	signaled bool
	step     func(uintptr) bool // made once, so that a turn does not allocate
}

func newTurn() (*turn, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	t := &turn{file: os.NewFile(uintptr(fd), "shared-memory sweeper")}
	if t.raw, err = t.file.SyscallConn(); err != nil {
		t.close()
		return nil, err
	}
	t.step = t.signal
	return t, nil
}

// take is for one goroutine at a time.
func (t *turn) take() {
	t.signaled = false
	_ = t.raw.Read(t.step) // at worst the turn ends early
}

// signal never reads the counter: each write makes an edge, and 64 bits do not fill.
func (t *turn) signal(fd uintptr) (done bool) {
	if t.signaled {
		return true
	}
	t.signaled = true
	one := uint64(1)
	_, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
	return errno != 0
}

func (t *turn) close() { _ = t.file.Close() }
