//go:build linux

package shm

import (
	"context"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// maxFiles is the most descriptors that come with one message.
const maxFiles = 3

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func shutWrite(socket *os.File) {
	_ = sys.WithFD(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
}

// transmit sends a short message and copies of files, without waiting.
func transmit(socket *os.File, message []byte, files ...*os.File) error {
	var send func(fds []int) error
	send = func(fds []int) error {
		if len(fds) < len(files) {
			return sys.WithFD(files[len(fds)], func(fd int) error { return send(append(fds, fd)) })
		}
		return sys.WithFD(socket, func(fd int) error {
			_, err := sys.TrySend(fd, message, fds...)
			return err
		})
	}
	return send(nil)
}

// receiveFull fills into, and returns the files that came with its first bytes.
// It waits until ctx ends, and until the deadline unless that is zero.
func receiveFull(ctx context.Context, socket *os.File, into []byte, deadline time.Time) (files []*os.File, err error) {
	_ = socket.SetReadDeadline(deadline)
	stop := context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Unix(1, 0)) })
	for room := maxFiles; len(into) > 0 && err == nil; room = 0 {
		var n int
		var fds []int
		n, fds, err = sys.Receive(socket, into, room)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "passed by the peer"))
		}
		into = into[n:]
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		closeFiles(files)
		return nil, err
	}
	return files, socket.SetReadDeadline(time.Time{})
}

func closeFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
