package verbline

import (
	"cmp"
	"net"
	"runtime"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/quota"
)

// A Conn is a connection over shared memory or RDMA. It keeps the whole contract of
// [net.Conn], and has the other methods of [net.TCPConn] too. It fails with the same
// errors as TCP. For example, if the peer exits without closing, Read returns the data
// that had arrived and then ECONNRESET. The garbage collector closes a Conn that
// becomes unreachable.
type Conn struct {
	stream  *stream.Conn
	tenant  *quota.Group
	open    *openConn
	cleanup runtime.Cleanup
}

// newConn wraps a link, whose state is conntable.Dialed or Accepted. The caller has begun on the Node.
func (n *Node) newConn(l link.Link, path Path, state string, tenant *quota.Group, config stream.Config) *Conn {
	config.Linger, config.LingerIsSet, config.Background = n.config.Linger, n.lingerIsSet, n.background
	row := n.table.NewRow()
	config.Counters = stream.Counters{Read: &row.Read, Written: &row.Written, BlockedSince: &row.BlockedSince}
	s := stream.New(l, config)
	open := &openConn{stream: s, path: path, opened: time.Now()}
	n.table.Show(row, open.opened, config.Remote.String(), open.sampler(state))
	n.mu.Lock()
	n.conns[open] = struct{}{}
	n.mu.Unlock()
	connByAddr.Store(config.Local, s)
	connByAddr.Store(config.Remote, s)
	s.AfterClose(func() {
		connByAddr.Delete(config.Local)
		connByAddr.Delete(config.Remote)
		n.table.Remove(row)
		n.forget(open)
	})
	c := &Conn{stream: s, open: open, tenant: tenant}
	c.cleanup = runtime.AddCleanup(c, func(s *stream.Conn) { go s.Close() }, s)
	return c
}

// forget moves a closed connection's bytes to the Node's totals.
func (n *Node) forget(c *openConn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	closed := &n.counts.closed[c.path]
	closed.read += c.stream.Receiver().Position()
	closed.written += c.stream.Sender().Position()
	delete(n.conns, c)
	n.left.Broadcast()
}

// Read implements [net.Conn]. It returns io.EOF itself, unwrapped, once the peer has
// closed its side and all data has been read.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	runtime.KeepAlive(c)
	return n, err
}

// Write implements [net.Conn]. It blocks only when the buffer is full, and
// concurrent writes are not mixed. As on TCP, the first writes to a peer that
// has closed succeed, and later ones fail with EPIPE.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.stream.Write(p)
	runtime.KeepAlive(c)
	return n, err
}

// CloseWrite ends the stream that this end writes, like
// [net.TCPConn.CloseWrite]. The peer reads what was written and then io.EOF.
func (c *Conn) CloseWrite() error {
	defer runtime.KeepAlive(c)
	return c.stream.CloseWrite()
}

// Close implements [net.Conn]. It waits until the written bytes have reached the
// peer's memory, so that they arrive even if the process then exits. On shared memory
// they are there already. On RDMA, Close gives up when no byte has reached the peer
// for [Config.Linger].
//
// If the peer's adapter does not answer at all, Close waits at most 50 ms in three
// cases: every byte has been delivered, Close interrupts a blocked call, or it follows
// a Write that timed out.
//
// If Close gives up while bytes are undelivered, it returns an error, and delivery
// goes on in the background for up to two minutes.
func (c *Conn) Close() error {
	c.cleanup.Stop()
	defer runtime.KeepAlive(c)
	return c.stream.Close()
}

// Device returns the name of the device that carries the connection now: "shm" for
// shared memory, an RDMA device such as "mlx5_0", or "soft0" for the software device.
// It returns "tcp" or "unix" if the connection has moved to a socket.
func (c *Conn) Device() string {
	return cmp.Or(c.stream.Info().Device, pathOfStream(c.stream).String())
}

// LocalAddr implements [net.Conn]. It is a *net.TCPAddr on a "tcp" network and a
// *net.UnixAddr on "unix", whatever the path.
func (c *Conn) LocalAddr() net.Addr { return c.stream.LocalAddr() }

// RemoteAddr implements [net.Conn]. Its result has the same type as LocalAddr's.
func (c *Conn) RemoteAddr() net.Addr { return c.stream.RemoteAddr() }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.stream.SetDeadline(t) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.stream.SetReadDeadline(t) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.stream.SetWriteDeadline(t) }
