package verbline

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

var errNoSocket = fmt.Errorf("the listener has no kernel socket, since its paths do not include tcp: %w", errors.ErrUnsupported)

// SetDeadline sets the deadline of Accept on every path, like [net.TCPListener.SetDeadline].
func (l *Listener) SetDeadline(t time.Time) error {
	inner := l.inner
	if inner.isClosed() {
		return inner.opError("set", net.ErrClosed)
	}
	inner.deadline.set(t, func() {
		if inner.socket != nil {
			inner.socket.interrupt()
		}
	})
	return nil
}

// File returns a copy of the listening TCP or Unix socket, like
// [net.TCPListener.File]. A process that takes over the socket can pass the result of
// [net.FileListener] to [ListenConfig.Adopt].
func (l *Listener) File() (*os.File, error) {
	if l.inner.socket == nil {
		return nil, l.inner.opError("file", errNoSocket)
	}
	return l.inner.socket.plain.File()
}

// SyscallConn gives access to the listening TCP or Unix socket. Options that are
// set there do not reach the fast paths.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	if l.inner.socket == nil {
		return nil, l.inner.opError("raw-conn", errNoSocket)
	}
	return l.inner.socket.plain.SyscallConn()
}

// SetUnlinkOnClose says whether Close removes the socket's file, like
// [net.UnixListener.SetUnlinkOnClose]. On a TCP network it has no effect.
func (l *Listener) SetUnlinkOnClose(unlink bool) {
	if l.inner.keepFile.Store(!unlink); l.inner.socket != nil {
		if plain, ok := l.inner.socket.plain.(*net.UnixListener); ok {
			plain.SetUnlinkOnClose(unlink)
		}
	}
}

// An acceptDeadline is a listener's deadline. The zero value is none.
type acceptDeadline struct {
	mu      sync.Mutex
	timer   *time.Timer
	expired chan struct{} // closed while the deadline is in the past
	closed  bool
}

// set replaces the deadline. onExpiry is called when it has passed.
func (d *acceptDeadline) set(t time.Time, onExpiry func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.timer = nil; d.closed || d.expired == nil {
		d.expired, d.closed = make(chan struct{}), false
	}
	expire := func() {
		close(d.expired)
		d.closed = true
		onExpiry()
	}
	switch left := time.Until(t); {
	case t.IsZero():
	case left <= 0:
		expire()
	default:
		var timer *time.Timer
		timer = time.AfterFunc(left, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			if d.timer == timer { // and not one that set was too late to stop
				expire()
			}
		})
		d.timer = timer
	}
}

// done returns a channel that is closed when the present or any later deadline passes.
func (d *acceptDeadline) done() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.expired == nil {
		d.expired = make(chan struct{})
	}
	return d.expired
}

func (d *acceptDeadline) passed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.closed
}
