// Package stream is the connection above a link. It owns the locks, the stream
// positions, the deadlines, the loans and closing, once for every path, and it
// can replace its link while it is in use.
//
// A Conn is a net.Conn. Package channel uses the Conn's Sender and Receiver
// instead of Write and Read, in order to work in the link's own memory.
package stream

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
)

// Config is what a connection knows beyond its link.
type Config struct {
	Network       string
	Local, Remote net.Addr
	// Linger is how long Close waits for delivery while no byte arrives.
	// LingerIsSet says that the user chose it, so that it holds for every Close.
	Linger      time.Duration
	LingerIsSet bool
	// Background goes on delivering when Close stops waiting. If it is nil, those bytes are lost.
	Background *Background
	// Redial, if set, is used when the listener closes without accepting the link.
	Redial DialFunc
	// Counters, if set, are where the connection counts.
	Counters Counters
}

// A Conn is a reliable byte stream in each direction, over a link that it owns.
type Conn struct {
	recv   Receiver
	send   Sender
	config Config

	local    atomic.Pointer[net.Addr] // changed by a redial
	counters atomic.Pointer[Counters]
	moves    atomic.Int32
	redial   redialer
	raw      atomic.Pointer[standIn] // made by the first callback of SyscallConn

	closing    atomic.Bool
	openLinks  atomic.Int32
	retiring   sync.WaitGroup // replaced links that are being closed
	afterClose hooks
	afterLinks hooks

	mu      sync.Mutex
	older   []*heldLink    // replaced links that are still in use
	linger  *time.Duration // from SetLinger
	buffers [2]int         // from SetBuffer, by direction
}

// New returns a connection that owns l.
func New(l link.Link, config Config) *Conn {
	c := &Conn{config: config}
	c.local.Store(&c.config.Local)
	c.countIn(config.Counters)
	c.recv.init(c, link.Recv)
	c.send.init(c, link.Send)
	held := c.hold(l)
	c.attach(held)
	if held.refused.Pending() { // since before Bind
		c.startRedial(held, false)
	}
	return c
}

// Sender returns the sending half of the connection.
func (c *Conn) Sender() *Sender { return &c.send }

// Receiver returns the receiving half of the connection.
func (c *Conn) Receiver() *Receiver { return &c.recv }

// Info describes the link that the connection sends on now.
func (c *Conn) Info() link.Info { return c.send.held.Load().Info() }

// Read implements net.Conn.
func (c *Conn) Read(p []byte) (int, error) {
	r := &c.recv
	r.mu.Lock()
	if r.ready() && len(p) > 0 {
		if n, ok := r.link.Get(link.Unframed, p); ok {
			if r.position.Add(n); n < len(p) {
				n, _ = r.gather(p, n)
			}
			r.mu.Unlock()
			return n, nil
		}
	}
	n, err := r.read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = c.OpError("read", err)
	}
	return n, err
}

// Write implements net.Conn.
func (c *Conn) Write(p []byte) (int, error) {
	s := &c.send
	s.mu.Lock()
	if s.ready() && s.link.Put(link.Unframed, p) {
		s.position.Add(len(p))
		s.mu.Unlock()
		return len(p), nil
	}
	n, err := s.write(p)
	return n, c.OpError("write", err)
}

// LocalAddr implements net.Conn.
func (c *Conn) LocalAddr() net.Addr { return *c.local.Load() }

// RemoteAddr implements net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return c.config.Remote }

// SetBuffer bounds the bytes that one direction holds while nobody reads them.
func (c *Conn) SetBuffer(d link.Direction, bytes int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.CheckOpen(); err != nil {
		return err
	}
	c.buffers[d] = max(bytes, 1)
	c.send.held.Load().SetBuffer(d, c.buffers[d])
	return nil
}

// CheckOpen returns the error of setting an option on a closed connection, or nil.
func (c *Conn) CheckOpen() error {
	if c.send.isClosed() {
		return &net.OpError{Op: "set", Net: c.config.Network, Addr: c.LocalAddr(), Err: net.ErrClosed}
	}
	return nil
}

// OpError describes a failed operation as package net would, or returns nil.
func (c *Conn) OpError(op string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // only a bare one lacks its context
		err = os.NewSyscallError(op, errno)
	}
	return &net.OpError{Op: op, Net: c.config.Network, Source: c.LocalAddr(), Addr: c.config.Remote, Err: err}
}
