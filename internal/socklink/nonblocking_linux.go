package socklink

import (
	"errors"
	"io"
	"syscall"

	"golang.org/x/sys/unix"
)

// tryRead reads what has arrived, which may be nothing.
func tryRead(raw syscall.RawConn, p []byte) (int, error) {
	return try(raw, func(fd int) (int, error) {
		n, err := unix.Read(fd, p)
		if n == 0 && err == nil {
			return 0, io.EOF
		}
		return n, err
	})
}

// tryWrite writes as much as the kernel takes at once, which may be nothing.
func tryWrite(raw syscall.RawConn, p []byte) (int, error) {
	return try(raw, func(fd int) (int, error) { return unix.Write(fd, p) })
}

func try(raw syscall.RawConn, call func(fd int) (int, error)) (n int, err error) {
	if failed := raw.Control(func(fd uintptr) { n, err = call(int(fd)) }); failed != nil {
		return 0, cause(failed)
	}
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
		return 0, nil
	}
	return max(n, 0), err
}
