package verbline

import (
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
)

// A Listener accepts connections on several paths at one address. The garbage
// collector closes a Listener that becomes unreachable.
type Listener struct {
	inner   *listener
	cleanup runtime.Cleanup
}

// PathStatus says whether dialers can reach a listener on one path.
type PathStatus struct {
	Path   Path
	Live   bool
	Reason Reason // why the path is not live
	Err    error  // the cause and the remedy
}

// expected reports whether a path is down only because this host or this kind of
// address does not have it. That is no fault, so it is not reported as one.
func (s PathStatus) expected() bool {
	return s.Reason == ReasonNoDevice || s.Reason == ReasonUnsupported || s.Reason == ReasonNoRoute
}

// Accept implements [net.Listener]. On shared memory and RDMA the result is a *[Conn],
// and otherwise it is package net's own connection.
//
// Many servers stop when Accept returns an error. So if one connection fails, or the
// process is short of descriptors or memory, Accept reports an [EventRefused] and goes
// on waiting.
func (l *Listener) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(l)
	return l.inner.accept()
}

// Close implements [net.Listener]. Accepted connections stay open.
func (l *Listener) Close() error {
	l.cleanup.Stop()
	defer runtime.KeepAlive(l)
	return l.inner.close()
}

// Addr implements [net.Listener]. Every path has this one address.
func (l *Listener) Addr() net.Addr { return l.inner.addr }

// Paths returns the present state of each allowed path.
func (l *Listener) Paths() []PathStatus { return l.inner.status() }

// listener is the part of a Listener that goroutines and the Node refer to.
type listener struct {
	scope
	network    string
	addr       net.Addr
	socket     *socketListener // nil where package net is not allowed
	fast       [len(pathNames)]fastListener
	afterClose func()           // may be nil
	rows       []*conntable.Row // in the Node's table
	deadline   acceptDeadline
	keepFile   atomic.Bool // by SetUnlinkOnClose

	closed    chan struct{}
	closeOnce sync.Once

	rdmaPortTaken bool // when the listener began
}

// A fastListener is unset for a path that is not allowed.
type fastListener struct {
	link.Listener
	barred error // why there is no Listener
}

func (f fastListener) accepted() <-chan link.Accepted {
	if f.Listener == nil {
		return nil
	}
	return f.Accepted()
}

// publish hands a listener that has started to its Node and its user.
func (l *listener) publish() *Listener {
	l.show()
	l.node.mu.Lock()
	l.node.listeners[l] = struct{}{}
	l.node.mu.Unlock()
	for _, s := range l.status() {
		if !s.Live && !s.expected() {
			l.node.events.publish(Event{Kind: EventListenerDown, Path: s.Path, Addr: l.addr.String(), Reason: s.Reason, Err: s.Err})
		}
	}
	outer := &Listener{inner: l}
	outer.cleanup = runtime.AddCleanup(outer, func(l *listener) { go l.close() }, l)
	return outer
}

// An arrival is a link that a fast path has accepted.
type arrival struct {
	link.Accepted
	path Path
}

// nextArrival waits for a fast path, and reports false once the listener is closed
// or expired is.
func (l *listener) nextArrival(expired <-chan struct{}) (a arrival, ok bool) {
	select {
	case a.Accepted = <-l.fast[PathSHM].accepted():
		a.path = PathSHM
	case a.Accepted = <-l.fast[PathRDMA].accepted():
		a.path = PathRDMA
	case <-l.closed:
	case <-expired:
	}
	return a, a.Link != nil
}

func (l *listener) accept() (net.Conn, error) {
	for !l.isClosed() {
		if l.deadline.passed() {
			return nil, l.opError("accept", os.ErrDeadlineExceeded)
		}
		var a arrival
		if l.socket == nil {
			a, _ = l.nextArrival(l.deadline.done())
		} else if conn, fast, err := l.socket.accept(); err != nil {
			return nil, err
		} else if a = fast; conn != nil {
			l.node.counts.accepts[l.plain].Add(1)
			return conn, nil
		}
		if conn := l.surface(a); conn != nil {
			return conn, nil
		}
	}
	return nil, l.opError("accept", net.ErrClosed)
}

// surface wraps an arrival, if there is one and the Node is not closing.
func (l *listener) surface(a arrival) *Conn {
	if a.Link == nil {
		return nil
	}
	if l.node.begin() != nil {
		link.Discard(a.Link)
		return nil
	}
	defer l.node.starting.Done()
	l.node.counts.accepts[a.path].Add(1)
	config := stream.Config{Network: l.network, Local: net.TCPAddrFromAddrPort(a.Addrs.Local), Remote: net.TCPAddrFromAddrPort(a.Addrs.Remote)}
	if l.plain == PathUnix {
		config.Local, config.Remote = &net.UnixAddr{Net: "unix", Name: l.addr.String()}, unnamedSocket()
	}
	return l.node.newConn(a.Link, a.path, conntable.Accepted, l.tenant, config)
}

func (l *listener) isClosed() bool {
	select {
	case <-l.closed:
		return true
	default:
		return false
	}
}

func (l *listener) status() []PathStatus {
	var all []PathStatus
	for _, path := range l.paths {
		if path.plain() {
			continue
		}
		err := l.fast[path].barred
		if err == nil {
			err = l.fast[path].Live()
		}
		all = append(all, l.pathStatus(path, err))
	}
	if l.socket != nil {
		all = append(all, l.pathStatus(l.plain, nil))
	}
	return all
}

func (l *listener) pathStatus(path Path, err error) PathStatus {
	if l.isClosed() {
		err = net.ErrClosed
	}
	if err == nil {
		return PathStatus{Path: path, Live: true}
	}
	return PathStatus{Path: path, Reason: Reason(report.ReasonOf(err)), Err: err}
}

func (l *listener) close() error {
	err := l.opError("close", net.ErrClosed)
	l.closeOnce.Do(func() {
		close(l.closed)
		// The socket goes first, or the dialers that the fast paths turn away would
		// dial again into its backlog, and be lost with it.
		if err = nil; l.socket != nil {
			err = l.socket.close()
		}
		l.closeFast()
		l.deadline.set(time.Time{}, nil)
		for _, row := range l.rows {
			l.node.table.Remove(row)
		}
		if l.afterClose != nil {
			l.afterClose()
		}
		l.node.mu.Lock()
		defer l.node.mu.Unlock()
		delete(l.node.listeners, l)
	})
	return err
}

func (l *listener) closeFast() {
	for _, f := range l.fast {
		if f.Listener != nil {
			f.Close()
		}
	}
}

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}
