//go:build linux

package shm

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

// transmit sends a short message, and file if it is not nil, without waiting.
func transmit(socket *os.File, message []byte, file *os.File) error {
	send := func(fds ...int) error {
		return sys.WithFD(socket, func(fd int) error {
			_, err := sys.TrySend(fd, message, fds...)
			return err
		})
	}
	if file == nil {
		return send()
	}
	return sys.WithFD(file, func(fd int) error { return send(fd) })
}

// keepFile replaces *kept by the descriptor that a read has brought, if it has brought one.
func keepFile(kept **os.File, fds []int) {
	if len(fds) > 0 {
		_ = (*kept).Close() // a nil file only returns an error
		*kept = os.NewFile(uintptr(fds[0]), "passed by the peer")
	}
}

// receiveFull fills into, waiting until the socket's deadline, and returns the
// file that came with it, if any.
func receiveFull(socket *os.File, into []byte) (file *os.File, _ error) {
	for len(into) > 0 {
		n, fds, err := sys.Receive(socket, into, 1)
		if err != nil {
			_ = file.Close()
			return nil, err
		}
		keepFile(&file, fds)
		into = into[n:]
	}
	return file, nil
}
