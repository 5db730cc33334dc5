//go:build linux

package shm

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A netpollYield queues a goroutine behind every socket that is ready: it signals an
// eventfd, and waits in the netpoller for that very signal.
type netpollYield struct {
	file     *os.File
	raw      syscall.RawConn
	signaled bool
	step     func(uintptr) bool // made once, so that yielding does not allocate
}

func newNetpollYield() (*netpollYield, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	y := &netpollYield{file: os.NewFile(uintptr(fd), "shared-memory poller")}
	y.raw, _ = y.file.SyscallConn() // fails only for a nil file
	y.step = y.signal
	return y, nil
}

// yield returns once Go has polled the network. One goroutine at a time calls it.
func (y *netpollYield) yield() {
	y.signaled = false
	_ = y.raw.Read(y.step) // at worst the yield ends early
}

// signal never reads the counter: each write makes an edge, and 64 bits do not fill.
func (y *netpollYield) signal(fd uintptr) (done bool) {
	if y.signaled {
		return true
	}
	y.signaled = true
	one := uint64(1)
	_, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
	return errno != 0
}

func (y *netpollYield) close() { _ = y.file.Close() }
