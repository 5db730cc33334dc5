// Package socklink makes a link of one of package net's connections. A
// connection that began on a fast path goes on over it when it had to dial again,
// and only TCP or the Unix socket answered.
package socklink

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

const bufferSize = 64 << 10

// A Socket is a *net.TCPConn or a *net.UnixConn.
type Socket interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// A conn is a link.Link on a socket. Unlike other links it may split the bytes of
// one Commit, so a Channel on it is always framed.
type conn struct {
	link.NoShortcuts
	socket Socket
	raw    syscall.RawConn

	in      [bufferSize]byte
	unread  []byte
	recvErr error
	woken   atomic.Bool // by Wake(Recv)

	out      [bufferSize]byte
	sendable wait.Signal
	flushing sync.WaitGroup

	mu      sync.Mutex
	unsent  int // bytes of out that a goroutine is writing
	ending  bool
	closing bool
	sendErr error
}

// New returns a link that owns socket.
func New(socket Socket) (link.Link, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return &conn{socket: socket, raw: raw, sendable: wait.NewSignal()}, nil
}

func (c *conn) Bind(link.Owner) {}
func (c *conn) Accepted() bool  { return true } // the kernel hands the socket to a successor
func (c *conn) Info() link.Info { return link.Info{Socket: c.raw.Control} }
func (c *conn) Free()           {}

func (c *conn) SetBuffer(d link.Direction, bytes int) {
	if d == link.Recv {
		_ = c.socket.SetReadBuffer(bytes)
	} else {
		_ = c.socket.SetWriteBuffer(bytes)
	}
}

func (c *conn) Reserve(want int) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unsent > 0 || c.sendErr != nil {
		return nil, c.sendErr
	}
	return c.out[:min(want, bufferSize)], nil
}

// Commit leaves to a goroutine what the kernel does not take at once.
func (c *conn) Commit(n int, _ bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken, err := tryWrite(c.raw, c.out[:n])
	if c.sendErr = err; err != nil || taken == n {
		return err
	}
	c.unsent = n - taken
	c.flushing.Go(func() {
		_, err := c.socket.Write(c.out[taken:n])
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.sendErr = cause(err); err == nil {
			c.unsent = 0
			_ = c.endIfDue() // the next call meets a failure again
		}
		c.sendable.Notify()
	})
	return nil
}

func (c *conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ending = true
	return c.endIfDue()
}

func (c *conn) endIfDue() error {
	if !c.ending || c.unsent > 0 {
		return nil
	}
	return cause(c.socket.CloseWrite())
}

func (c *conn) Peek() ([]byte, error) {
	if len(c.unread) == 0 && c.recvErr == nil {
		var n int
		n, c.recvErr = tryRead(c.raw, c.in[:])
		c.unread = c.in[:n]
	}
	if len(c.unread) == 0 {
		return nil, c.recvErr
	}
	return c.unread, nil
}

func (c *conn) Release(n int) { c.unread = c.unread[n:] }

func (c *conn) Wait(d link.Direction) {
	if d == link.Send {
		<-c.sendable
		return
	}
	// Lift the deadline, then look: Wake sets the flag, then the deadline.
	_ = c.socket.SetReadDeadline(time.Time{})
	if c.woken.Swap(false) || len(c.unread) > 0 || c.recvErr != nil {
		return
	}
	n, err := c.socket.Read(c.in[:])
	if c.unread = c.in[:n]; !errors.Is(err, os.ErrDeadlineExceeded) {
		c.recvErr = cause(err)
	}
}

func (c *conn) Wake(d link.Direction) {
	if d == link.Send {
		c.sendable.Notify()
		return
	}
	c.woken.Store(true)
	_ = c.socket.SetReadDeadline(time.Unix(1, 0))
}

func (c *conn) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closing = true
}

// Delivery counts what the kernel has taken as delivered, since the kernel goes
// on sending after the process has exited.
func (c *conn) Delivery() link.Delivery {
	c.mu.Lock()
	defer c.mu.Unlock()
	d := link.Delivery{Pending: c.unsent, Done: c.unsent == 0 || c.sendErr != nil}
	if c.unsent > 0 {
		d.Err = c.sendErr
	}
	return d
}

func (c *conn) Reset() {
	c.mu.Lock()
	if tcp, ok := c.socket.(*net.TCPConn); ok && (!c.closing || c.unsent > 0) {
		_ = tcp.SetLinger(0) // a stream that was cut short must not end cleanly
	}
	c.mu.Unlock()
	_ = c.socket.Close()
	c.flushing.Wait()
}

// cause strips the operation from an error of package net: the connection above adds its own.
func cause(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok && !errors.Is(err, io.EOF) {
		return op.Err
	}
	return err
}
