//go:build linux

package shm

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
)

// greetingTime is how long a dialer has to send its greeting. Tests lower it.
var greetingTime = 10 * time.Second

func (l *listener) acceptAll(socket *os.File) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return // closed already
	}
	spare := spareFD(-1)
	defer spare.release()
	for pause := minRetryPause; ; {
		select {
		case l.pending <- struct{}{}:
		case <-l.ctx.Done():
			return
		}
		var fd int
		var borrowed bool
		if raw.Read(func(listening uintptr) bool {
			fd, borrowed, err = spare.accept(int(listening))
			return !errors.Is(err, unix.EAGAIN)
		}) != nil {
			return
		}
		switch {
		case err != nil:
			<-l.pending
			l.report(report.EventRefused, explain(os.NewSyscallError("accept", err)))
			l.sleep(pause)
			pause = min(2*pause, maxRetryPause)
		case borrowed:
			<-l.pending
			l.refuseAndClose(fd, os.NewSyscallError("accept", unix.EMFILE))
		default:
			pause = minRetryPause
			l.running.Go(func() {
				l.admit(fd)
				<-l.pending
			})
		}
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

func (l *listener) refuseAndClose(fd int, why error) {
	socket := os.NewFile(uintptr(fd), "shared-memory socket")
	l.refuse(socket, why)
	_ = socket.Close()
}

// admit takes one dialer from its connect to the user's Accept.
func (l *listener) admit(fd int) {
	if err := l.checkDialer(fd); err != nil {
		l.refuseAndClose(fd, err)
		return
	}
	socket := os.NewFile(uintptr(fd), "shared-memory socket")
	var addrs link.Addrs
	c, err := l.transport.newConn(socket, l.tenant)
	if err == nil {
		addrs, err = l.welcome(c)
	}
	if err != nil {
		l.refuse(socket, err)
		link.Discard(c)
		return
	}
	select {
	case l.accepted <- link.Accepted{Link: c, Addrs: addrs}:
	case <-l.ctx.Done():
		link.Discard(c)
	}
}

func (l *listener) refuse(socket *os.File, err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || l.ctx.Err() != nil {
		return // the dialer has chosen another path, or the listener is closing
	}
	err = explain(err)
	l.report(report.EventRefused, err)
	_ = transmit(socket, answer{verdict: verdictFor(err)}.encode(), nil)
}

// welcome reads a greeting, maps its segment and answers.
func (l *listener) welcome(c *conn) (addrs link.Addrs, _ error) {
	hello, file, err := l.awaitGreeting(c.doorbell.socket)
	if err != nil {
		return addrs, err
	}
	defer file.Close()
	c.identity, c.peer = hello.identity, l.address.Unix
	if l.address.Unix == "" {
		if addrs, err = l.addresses(c, hello); err != nil {
			return addrs, err
		}
		c.peer = addrs.Remote.String()
	}
	size, _ := plan()
	segment, err := pool.Attach(file, size)
	if err != nil {
		return addrs, err
	}
	if err := c.open(segment, false); err != nil {
		return addrs, err
	}
	return addrs, transmit(c.doorbell.socket, answer{port: addrs.Remote.Port()}.encode(), nil)
}

func (l *listener) awaitGreeting(socket *os.File) (greeting, *os.File, error) {
	_ = socket.SetReadDeadline(time.Now().Add(greetingTime))
	stop := context.AfterFunc(l.ctx, func() { _ = socket.SetReadDeadline(time.Unix(1, 0)) })
	var message [greetingSize]byte
	file, err := receiveFull(socket, message[:])
	var hello greeting
	switch {
	case !stop():
		err = l.ctx.Err()
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = unavailable(report.Timeout, "a dialer sent no greeting in %v", greetingTime)
	case err == nil:
		if hello, err = parseGreeting(&message); err == nil && file == nil {
			err = unavailable(report.Incompatible, "a dialer's greeting came without a segment")
		}
	}
	if err != nil {
		_ = file.Close()
		return hello, nil, err
	}
	_ = socket.SetReadDeadline(time.Time{})
	return hello, file, nil
}

// addresses checks the addresses in a greeting, and gives the dialer a port.
func (l *listener) addresses(c *conn, hello greeting) (link.Addrs, error) {
	addrs := link.Addrs{Local: hello.to, Remote: hello.from}
	if !l.address.serves(hello.to) {
		return addrs, unavailable(report.NoListener, "a dialer asked for %v", hello.to)
	}
	if l.address.TCP.Addr().IsUnspecified() {
		if err := checkClaim(hello.to.Addr()); err != nil {
			return addrs, err
		}
	}
	if hello.from.Addr() != hello.to.Addr() {
		if err := checkClaim(hello.from.Addr()); err != nil {
			return addrs, err
		}
	}
	if hello.from.Port() == 0 {
		port, ok := l.ports.take()
		if !ok {
			return addrs, unavailable(report.Resources, "a listener has at most %d shared-memory connections", lastPort-firstPort+1)
		}
		c.onClose = func() { l.ports.release(port) }
		addrs.Remote = netip.AddrPortFrom(hello.from.Addr(), port)
	}
	return addrs, nil
}
