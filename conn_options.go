package verbline

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// This file has the methods that programs look for by asserting an interface,
// because net.TCPConn or net.UnixConn has them.

// CloseRead makes Read return io.EOF where it would wait, like
// [net.TCPConn.CloseRead] on Linux. The peer notices nothing.
func (c *Conn) CloseRead() error { return c.stream.CloseRead() }

// SetReadBuffer sets how many incoming bytes the connection holds while nobody reads
// them. The size is rounded to one that the path supports. By default the buffer grows
// on demand, to at least 4 MiB. The Valkey and rsocket protocols are the exception:
// they always hold 256 KiB, and the call has no effect on them.
func (c *Conn) SetReadBuffer(bytes int) error { return c.stream.SetBuffer(link.Recv, bytes) }

// SetWriteBuffer is SetReadBuffer for outgoing bytes.
func (c *Conn) SetWriteBuffer(bytes int) error { return c.stream.SetBuffer(link.Send, bytes) }

// SetLinger is like [net.TCPConn.SetLinger]. With a positive sec, Close uses that
// many seconds as its [Config.Linger]. With 0, Close drops what has not been
// delivered, and the peer gets ECONNRESET. A negative sec restores the default.
func (c *Conn) SetLinger(sec int) error { return c.stream.SetLinger(time.Duration(sec) * time.Second) }

// SetNoDelay has no effect, since the fast paths never delay a write.
func (c *Conn) SetNoDelay(bool) error { return c.stream.CheckOpen() }

// SetKeepAlive has no effect. The fast paths always notice a dead peer; see [Config.PeerTimeout].
func (c *Conn) SetKeepAlive(bool) error { return c.stream.CheckOpen() }

// SetKeepAlivePeriod has no effect, like SetKeepAlive.
func (c *Conn) SetKeepAlivePeriod(time.Duration) error { return c.stream.CheckOpen() }

// SetKeepAliveConfig has no effect, like SetKeepAlive.
func (c *Conn) SetKeepAliveConfig(net.KeepAliveConfig) error { return c.stream.CheckOpen() }

// MultipathTCP reports false.
func (c *Conn) MultipathTCP() (bool, error) { return false, c.stream.CheckOpen() }

var errNoDescriptor = fmt.Errorf("no descriptor carries a connection on a fast path; allow only tcp for connections that need one: %w", errors.ErrUnsupported)

// File always fails, with an error that matches [errors.ErrUnsupported].
func (c *Conn) File() (*os.File, error) { return nil, c.stream.OpError("file", errNoDescriptor) }

// ReadMsgUnix reads like Read. It never returns a control message.
func (c *Conn) ReadMsgUnix(p, _ []byte) (n, oobn, flags int, addr *net.UnixAddr, err error) {
	n, err = c.Read(p)
	return n, 0, 0, nil, err
}

// WriteMsgUnix writes like Write. If it is given a control message or an address, it
// sends nothing and fails with an error that matches [errors.ErrUnsupported].
func (c *Conn) WriteMsgUnix(p, oob []byte, addr *net.UnixAddr) (n, oobn int, err error) {
	if len(oob) > 0 || addr != nil {
		return 0, 0, c.stream.OpError("write", errNoDescriptor)
	}
	n, err = c.Write(p)
	return n, 0, err
}

// SyscallConn implements [syscall.Conn]. A Conn has no socket, so the first callback
// makes one that stands in for it. While a callback runs, that socket holds the bytes
// that have arrived, and bytes that the callback writes to it are sent to the peer.
// You can therefore peek, read, write and set options, but only inside a callback. The
// socket's addresses are not those of the connection.
//
// On the "unix" network, Control instead gets the socket over which the two processes
// set up their shared memory, so that SO_PEERCRED describes the peer. Its callback
// must not read or write that socket.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	raw, err := c.stream.SyscallConn()
	return rawConn{raw, c}, err
}

// A rawConn keeps its Conn from being closed as unreachable.
type rawConn struct {
	raw  syscall.RawConn
	conn *Conn
}

func (r rawConn) Control(f func(uintptr)) error {
	defer runtime.KeepAlive(r.conn)
	return r.raw.Control(f)
}

func (r rawConn) Read(f func(uintptr) bool) error {
	defer runtime.KeepAlive(r.conn)
	return r.raw.Read(f)
}

func (r rawConn) Write(f func(uintptr) bool) error {
	defer runtime.KeepAlive(r.conn)
	return r.raw.Write(f)
}

// ReadFrom implements [io.ReaderFrom]. If r is a regular file, it reads straight into
// the connection's buffer, which saves a copy.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	defer runtime.KeepAlive(c)
	return c.stream.ReadFrom(r)
}

// WriteTo implements [io.WriterTo]. If w is a file or a socket, it writes straight
// from the connection's buffer, which saves a copy.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	defer runtime.KeepAlive(c)
	return c.stream.WriteTo(w)
}
