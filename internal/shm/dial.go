//go:build linux

package shm

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/quota"
)

const (
	// maxDialTime bounds a dial that has no other path and no deadline, about
	// as TCP's retries do.
	maxDialTime  = 2 * time.Minute
	backlogPause = 5 * time.Millisecond
)

var errNoListener = unavailable(report.NoListener, "%w: no Verbline listener on this host has the address", unix.ECONNREFUSED)

// Dial connects to a listener on this host. from may be unset, or lack its
// port. A fallbackDelay means that another path can serve, so the listener gets only
// that long to answer. Errors are *report.Unavailable.
func (t *Transport) Dial(ctx context.Context, from netip.AddrPort, to Address, tenant *quota.Group, fallbackDelay time.Duration) (link.Link, link.Addrs, error) {
	socket, err := t.reach(ctx, to, fallbackDelay == 0)
	if err != nil {
		return nil, link.Addrs{}, explain(err)
	}
	if fallbackDelay == 0 {
		fallbackDelay = maxDialTime
	}
	addrs := link.Addrs{Local: source(from, to.TCP.Addr()), Remote: to.TCP}
	c, err := t.newConn(socket, tenant)
	if err == nil {
		c.peer = to.String()
		addrs.Local, err = c.greet(ctx, addrs, fallbackDelay)
	}
	if err != nil {
		link.Discard(c)
		return nil, link.Addrs{}, explain(err)
	}
	return c, addrs, nil
}

// source picks the address from which TCP would dial a local one.
func source(from netip.AddrPort, to netip.Addr) netip.AddrPort {
	switch {
	case from.Addr().IsValid() && !from.Addr().IsUnspecified():
		return from
	case to.Is4() && to.IsLoopback():
		to = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrPortFrom(to, from.Port())
}

// reach returns a socket to a listener that serves to and may be trusted.
func (t *Transport) reach(ctx context.Context, to Address, persist bool) (*os.File, error) {
	socket, err := t.reachOnce(to)
	for tries := maxDialTime / backlogPause; errors.Is(err, unix.EAGAIN) && persist && tries > 0; tries-- {
		select {
		case <-ctx.Done():
			return nil, unavailable(report.Timeout, "the listener's backlog is full: %w", ctx.Err())
		case <-time.After(backlogPause):
			socket, err = t.reachOnce(to)
		}
	}
	return socket, err
}

// reachOnce tries the next name after one that it cannot use, since anyone may have bound it.
func (t *Transport) reachOnce(to Address) (*os.File, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	failure := errNoListener
	for _, candidate := range to.listeners() {
		connected, err := connect(fd, candidate.name())
		if connected {
			if err = t.vet(fd, candidate, to); err == nil {
				return os.NewFile(uintptr(fd), "shared-memory socket"), nil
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

// greet offers the listener a new segment, and returns this end's address.
func (c *conn) greet(ctx context.Context, addrs link.Addrs, fallbackDelay time.Duration) (netip.AddrPort, error) {
	size, initial := plan()
	segment, file, err := pool.Create("verbline", size, initial)
	if err != nil {
		return addrs.Local, err
	}
	c.identity = rand.Uint64()
	// The listener maps the segment while this end gets ready.
	sent := transmit(c.doorbell.socket, greeting{c.identity, addrs.Local, addrs.Remote}.encode(), file)
	_ = file.Close()
	if err := c.open(segment, true); err != nil {
		return addrs.Local, err
	}
	if sent != nil && !errors.Is(sent, unix.EPIPE) { // after EPIPE, a refusal may be waiting
		return addrs.Local, sent
	}
	port, err := c.awaitAnswer(ctx, fallbackDelay)
	return netip.AddrPortFrom(addrs.Local.Addr(), port), err
}

func (c *conn) awaitAnswer(ctx context.Context, fallbackDelay time.Duration) (uint16, error) {
	socket := c.doorbell.socket
	_ = socket.SetReadDeadline(time.Now().Add(fallbackDelay))
	stop := context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Unix(1, 0)) })
	var message [answerSize]byte
	file, err := receiveFull(socket, message[:])
	_ = file.Close()
	switch {
	case !stop():
		return 0, unavailable(report.Timeout, "waiting for the listener: %w", ctx.Err())
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, unavailable(report.Timeout, "%w: the listener gave no answer in %v: it is stopped, or not accepting", unix.ETIMEDOUT, fallbackDelay)
	case err != nil:
		return 0, unavailable(report.Refused, "%w: the listener hung up without an answer", unix.ECONNREFUSED)
	}
	_ = socket.SetReadDeadline(time.Time{})
	return parseAnswer(&message)
}
