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

// reach returns a socket to a listener that serves the address and may be trusted.
func (d *dial) reach(ctx context.Context) (*os.File, error) {
	for asked := false; ; {
		socket, err := d.reachOnce(d.to)
		switch {
		case err == nil:
			return socket, nil
		case socket != nil && asked:
			_ = socket.Close()
			return nil, err
		case socket != nil:
			// The kernel shows who the listener was when it last called listen. It
			// calls that again if its user has changed, before it hangs up on this socket.
			shutWrite(socket)
			files, err := receiveFull(ctx, socket, make([]byte, 1), d.deadline)
			closeFiles(append(files, socket))
			if asked = true; ctx.Err() != nil || errors.Is(err, os.ErrDeadlineExceeded) {
				return nil, d.explainWait(ctx, err)
			}
		case errors.Is(err, unix.EAGAIN) && d.persist && time.Now().Before(d.deadline):
			select {
			case <-ctx.Done():
				return nil, unavailable(report.Timeout, "the listener's backlog is full: %w", ctx.Err())
			case <-time.After(backlogPause):
			}
		default:
			return nil, err
		}
	}
}

// reachOnce tries the next name after one that it cannot use, since anyone may have bound it.
// It returns a socket beside an error if the listener was root and may no longer be.
func (t *Transport) reachOnce(to Address) (*os.File, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	failure := errNoListener
	for _, candidate := range to.listeners() {
		connected, err := connect(fd, candidate.name())
		if connected {
			if err = t.vet(fd, candidate, to); err == nil || report.ReasonOf(err) == report.OtherUser && mayHaveDroppedRoot(fd) {
				return os.NewFile(uintptr(fd), "shared-memory socket"), err
			}
			_ = unix.Close(fd)
			var failed error
			if fd, failed = newSocket(); failed != nil {
				return nil, failed
			}
		}
		if err != nil {
			failure = err
		}
	}
	_ = unix.Close(fd)
	return nil, failure
}

// connect reports no error for a name that nobody has.
func connect(fd int, name string) (connected bool, _ error) {
	if !fitsSocketAddress(name) {
		return false, nil
	}
	switch err := unix.Connect(fd, &unix.SockaddrUnix{Name: name}); {
	case err == nil, errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOENT):
		return err == nil, nil
	case errors.Is(err, unix.EAGAIN):
		return false, unavailable(report.Refused, "the listener's backlog is full: %w", err)
	case errors.Is(err, unix.EACCES):
		return false, unavailable(report.NoPermission, "connect %s: %w", name, err)
	default:
		return false, os.NewSyscallError("connect", err)
	}
}

// vet checks the listener that was found for an address. Looking at interfaces
// is slow, so that waits until there is one.
func (t *Transport) vet(fd int, found, to Address) error {
	err := t.checkListener(fd, to)
	switch {
	case err != nil || to.Unix != "":
		return err
	case found == to:
		return checkClaim(to.TCP.Addr()) // the address may have moved to another host
	}
	return checkLocal(to.TCP.Addr())
}
