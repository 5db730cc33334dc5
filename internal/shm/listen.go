//go:build linux

package shm

import (
	"context"
	"errors"
	"math"
	"net"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/quota"
)

// maxPending bounds the dialers that are greeting or waiting for Accept.
// Further ones wait in the kernel's backlog. Tests lower it.
var maxPending = 1024

const (
	minRetryPause = 10 * time.Millisecond
	maxRetryPause = 100 * time.Millisecond
)

// A listener takes links on the name that belongs to one address.
type listener struct {
	transport *Transport
	address   Address
	tenant    *quota.Group
	beside    fileID // the socket file that it stands beside, if any
	own       fileID
	siblings  siblings

	// These belong to run.
	listenedAs int // the user at the last call of listen
	refusedAs  int // the user, and the time, at which a holder last refused this listener
	refusedAt  time.Time

	accepted chan link.Accepted
	turns    turns
	pending  chan struct{} // a semaphore
	ctx      context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu     sync.Mutex
	down   error
	spares int
}

// Listen starts a listener. If its name is taken, it joins the listener that has
// the name, or else keeps trying for it.
func (t *Transport) Listen(address Address, tenant *quota.Group) link.Listener {
	l := &listener{
		transport: t, address: address, tenant: tenant,
		accepted: make(chan link.Accepted), pending: make(chan struct{}, maxPending),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	var file unix.Stat_t
	if address.isFile() && unix.Stat(address.Unix, &file) == nil {
		l.beside = idOf(&file)
	}
	socket, holder, err := l.start()
	l.down = err
	if report.ReasonOf(l.down) != report.Unsupported {
		l.running.Go(func() { l.run(socket, holder) })
	}
	return l
}

// Accepted implements link.Listener.
func (l *listener) Accepted() <-chan link.Accepted { return l.accepted }

// Live implements link.Listener.
func (l *listener) Live() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.down
}

// Close implements link.Listener.
func (l *listener) Close() {
	l.mu.Lock()
	l.cancel() // under the lock, so that no spare is added during the wait
	l.mu.Unlock()
	l.running.Wait()
	l.setDown(net.ErrClosed)
}

func (l *listener) setDown(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.down = err
}

func (l *listener) report(kind report.Kind, err error) {
	l.transport.config.Report(report.Event{Kind: kind, Device: Device, Addr: l.address.String(), Err: err})
}

func (l *listener) bind() (*os.File, error) {
	name := l.address.name()
	if !fitsSocketAddress(name) {
		return nil, unavailable(report.Unsupported, "%s is longer than a socket's name can be; use a shorter path", name)
	}
	var file unix.Stat_t
	if l.address.isFile() && unix.Lstat(name, &file) == nil && file.Mode&unix.S_IFMT == unix.S_IFSOCK {
		// This process has the socket file, so what stands beside it is a predecessor's.
		_ = unix.Unlink(name)
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	err = os.NewSyscallError("bind", unix.Bind(fd, &unix.SockaddrUnix{Name: name}))
	if err == nil && l.address.isFile() {
		err = l.openToAll(name)
	}
	if err == nil {
		err = l.listen(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EADDRINUSE) {
			return nil, unavailable(report.InUse, "%w: something else has the name %s", unix.EADDRINUSE, name)
		}
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openToAll lets anyone connect to the socket beside a file: checkDialer
// applies that file's permissions. It follows no link put in the socket's place.
func (l *listener) openToAll(name string) error {
	fd, err := unix.Open(name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd)
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil || file.Mode&unix.S_IFMT != unix.S_IFSOCK || file.Nlink != 1 {
		return unix.EADDRINUSE
	}
	l.own = idOf(&file)
	_ = unix.Chmod("/proc/self/fd/"+strconv.Itoa(fd), 0o666) // failing, it leaves other users the plain socket
	return nil
}

// listen also sets the credentials that dialers see.
func (l *listener) listen(fd int) error {
	l.listenedAs = os.Geteuid()
	return os.NewSyscallError("listen", unix.Listen(fd, math.MaxUint16))
}

// start returns the listening socket, or else perhaps a socket to the listener
// that holds the name. The error is nil if dialers can reach this listener.
func (l *listener) start() (socket, holder *os.File, err error) {
	if socket, err = l.bind(); err == nil {
		return socket, nil, nil
	}
	if report.ReasonOf(err) == report.InUse {
		if holder = l.join(); holder != nil && l.address.ReusePort {
			return nil, holder, nil
		}
	}
	return nil, holder, explain(err)
}

func (l *listener) run(socket, holder *os.File) {
	for pause := minRetryPause; socket == nil; pause = min(2*pause, maxRetryPause) {
		var err error
		if holder != nil {
			socket, pause = l.follow(holder), minRetryPause
		} else {
			l.sleep(pause)
		}
		switch {
		case socket != nil:
			_ = sys.WithFD(socket, l.listen)
		case l.ctx.Err() != nil:
			return
		default:
			socket, holder, err = l.start()
		}
		l.announce(err)
	}
	l.running.Go(func() {
		<-l.ctx.Done()
		var file unix.Stat_t
		if name := l.address.name(); l.address.isFile() && unix.Lstat(name, &file) == nil && idOf(&file) == l.own {
			_ = unix.Unlink(name)
		}
		l.siblings.handOver(socket)
		_ = socket.Close()
	})
	l.acceptAll(socket)
}

// announce records why dialers cannot reach the listener, or nil, and reports a change.
func (l *listener) announce(down error) {
	wasLive := l.Live() == nil
	switch l.setDown(down); {
	case down == nil && !wasLive:
		l.report(report.EventListenerUp, nil)
	case down != nil && wasLive:
		l.report(report.EventListenerDown, down)
	}
}

func (l *listener) sleep(pause time.Duration) {
	select {
	case <-l.ctx.Done():
	case <-time.After(pause):
	}
}
