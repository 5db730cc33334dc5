package verbline

import (
	"net"
	"runtime"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
)

// A Conn is a connection over shared memory or RDMA. It keeps the whole
// contract of [net.Conn], and fails with the errnos that TCP would: a peer that
// ends without closing gives ECONNRESET after the data that it delivered. A Conn
// that becomes unreachable is closed.
type Conn struct {
	stream  *stream.Conn
	path    Path
	cleanup runtime.Cleanup
}

// newConn wraps a link. The caller has begun on the Node.
func (n *Node) newConn(l link.Link, path Path, network string, local, remote net.Addr) *Conn {
	s := stream.New(l, stream.Config{Network: network, Local: local, Remote: remote, Linger: n.config.Linger})
	s.AfterClose(func() { n.forget(s) })
	n.mu.Lock()
	n.conns[s] = path
	n.mu.Unlock()
	pathByLocalAddr.Store(local, path)
	c := &Conn{stream: s, path: path}
	c.cleanup = runtime.AddCleanup(c, func(s *stream.Conn) { go s.Close() }, s)
	return c
}

// forget moves a closed connection's bytes to the Node's totals.
func (n *Node) forget(s *stream.Conn) {
	pathByLocalAddr.Delete(s.LocalAddr())
	n.mu.Lock()
	defer n.mu.Unlock()
	closed := &n.counts.closed[n.conns[s]]
	closed.read += s.Receiver().Position()
	closed.written += s.Sender().Position()
	delete(n.conns, s)
	n.left.Broadcast()
}

// Read implements [net.Conn]. It returns a bare io.EOF once the peer has closed
// its side and all data has been read.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.stream.Read(p)
	runtime.KeepAlive(c)
	return n, err
}

// Write implements [net.Conn]. It takes only what the peer has room for, and
// concurrent writes are not mixed.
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

// Close implements [net.Conn]. What Write accepted arrives even if the process
// then exits. On rdma, Close waits up to [Config.Linger] for the peer's
// acknowledgement, and returns an error if it does not come.
func (c *Conn) Close() error {
	c.cleanup.Stop()
	defer runtime.KeepAlive(c)
	return c.stream.Close()
}

// Device returns the name of what carries the connection: "shm", or an RDMA
// device such as "mlx5_0". The software device is "soft0".
func (c *Conn) Device() string { return c.stream.Info().Device }

// LocalAddr implements [net.Conn]. It is a *net.TCPAddr on a "tcp" network and a
// *net.UnixAddr on "unix", whatever the path.
func (c *Conn) LocalAddr() net.Addr { return c.stream.LocalAddr() }

// RemoteAddr implements [net.Conn], with the types of LocalAddr.
func (c *Conn) RemoteAddr() net.Addr { return c.stream.RemoteAddr() }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.stream.SetDeadline(t) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.stream.SetReadDeadline(t) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.stream.SetWriteDeadline(t) }
