package verbline

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"runtime"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/stream"
)

const defaultMaxMessageSize = 1 << 30

// Errors of a Channel. Test for them with errors.Is.
var (
	// ErrNotDirect means that one end set ChannelConfig.RequireDirect, and the
	// connection allows only framed mode.
	ErrNotDirect = channel.ErrNotDirect
	// ErrMessageTooLarge means that a message is above Channel.MaxMessageSize.
	// Nothing was sent, and the Channel is still usable.
	ErrMessageTooLarge = channel.ErrTooLarge
)

// ChannelConfig holds one end's settings for a Channel. The zero value is the
// default.
type ChannelConfig struct {
	// MaxMessageSize is the largest message, in bytes; 0 means 1 GiB. The
	// smaller of the two ends' values holds in both directions, so it also
	// bounds what a peer can make this end allocate.
	MaxMessageSize int
	// RequireDirect makes NewChannel fail at both ends, with ErrNotDirect, if the
	// Channel would be framed. [Node.NewChannel] describes the two modes.
	RequireDirect bool
}

// A Channel carries whole messages in both directions, reliably and in order. It also
// gives access to the memory that the peer offers as a [Region]. Its methods are safe
// for concurrent use.
//
// If a call's context ends, the call returns the context's error and the Channel stays
// usable. Other errors are those of a net.Conn: net.ErrClosed after Close, EPIPE for
// sending to a peer that has closed, and ECONNRESET if the peer has died. After the
// peer has closed, an operation on a [Remote] may give EPIPE or ECONNRESET.
type Channel struct {
	inner   *channel.Channel
	cleanup runtime.Cleanup
	under   *stream.Conn // that carries the connection, if it began on a fast path
	anchor  anchor       // for the Remotes of its leases
}

// NewChannel calls [Node.NewChannel] on the [Default] Node, even if another Node made
// conn.
func NewChannel(ctx context.Context, conn net.Conn, cfg ChannelConfig) (*Channel, error) {
	node, err := Default()
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return node.NewChannel(ctx, conn, cfg)
}

// NewChannel turns a connection into a Channel, through which the peer can attach n's
// Regions. It waits until the peer has called NewChannel too, or ctx ends. The two
// ends may use the connection for something else first, as long as each has read
// exactly what the other wrote.
//
// If both ends pass the same *[Conn], with no wrapper around it, the Channel is
// direct: it uses shared memory or RDMA itself. On any other net.Conn, such as TCP or
// TLS, it is framed: it behaves the same, but is slower.
//
// NewChannel takes conn over, clears its deadlines, and closes it on failure. The
// caller must not read, write or set deadlines on it afterwards.
func (n *Node) NewChannel(ctx context.Context, conn net.Conn, cfg ChannelConfig) (*Channel, error) {
	if cfg.MaxMessageSize < 0 {
		_ = conn.Close()
		return nil, fmt.Errorf("ChannelConfig.MaxMessageSize is %d: give a positive size, or 0 for 1 GiB", cfg.MaxMessageSize)
	}
	settings := n.Config()
	full := channel.Config{
		MaxMessageSize: cmp.Or(cfg.MaxMessageSize, defaultMaxMessageSize),
		EagerLimit:     n.onePiece,
		MaxFragSize:    settings.MaxFragSize,
		Linger:         settings.Linger,
		LingerIsSet:    n.lingerIsSet,
		Background:     n.background,
		RequireDirect:  cfg.RequireDirect,
		Regions:        &n.regions,
		Payer:          n.Quota(),
	}
	if bare, ok := conn.(*Conn); ok {
		full.Bare, full.Payer = bare.stream, bare.tenant
	}
	full.Under, _ = streamUnder(conn)
	inner, err := channel.New(ctx, conn, full)
	if err != nil {
		return nil, err
	}
	disown, err := n.own(n.channels, inner)
	if err != nil {
		_ = inner.Close()
		return nil, err
	}
	inner.AfterClose(disown)
	c := &Channel{inner: inner, under: full.Under}
	c.anchor.channel = c
	// Close may linger, and cleanups share a goroutine.
	c.cleanup = runtime.AddCleanup(c, func(inner *channel.Channel) { go inner.Close() }, inner)
	return c, nil
}

// Direct reports whether the Channel uses shared memory or RDMA directly. If
// not, it frames messages on the connection and emulates remote access.
func (c *Channel) Direct() bool { return c.inner.Direct() }

// Path returns the path that carries the Channel's connection now, as [PathOf] gives it.
func (c *Channel) Path() Path {
	if c.under == nil {
		return PathOf(c.inner.Conn())
	}
	return pathOfStream(c.under)
}

// LocalAddr returns the local address of the Channel's connection.
func (c *Channel) LocalAddr() net.Addr { return c.inner.Conn().LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Channel) RemoteAddr() net.Addr { return c.inner.Conn().RemoteAddr() }

// Done returns a channel that is closed when the Channel ends: when either end
// closes it, or the connection fails. No call needs to be in progress for that.
// Messages that had arrived can still be received, and the Channel must still
// be closed.
func (c *Channel) Done() <-chan struct{} { return c.inner.Done() }

// Err returns nil until Done is closed, and then says why the Channel ended. The error
// matches net.ErrClosed after Close, EPIPE if the peer has closed, and ECONNRESET if
// the peer has died. On shared memory, a peer that runs the first release of this
// package gives ECONNRESET even if it called Close.
func (c *Channel) Err() error { return c.inner.Err() }

// MaxMessageSize returns the size of the largest message that both ends accept.
func (c *Channel) MaxMessageSize() int { return c.inner.MaxMessageSize() }

// Send sends p, which may be empty, as one message. It waits while the peer has
// no room, and does not keep p. If it returns an error, the peer receives no
// part of the message.
func (c *Channel) Send(ctx context.Context, p []byte) error {
	err := c.inner.Send(ctx, p)
	runtime.KeepAlive(c)
	return err
}

// SendParts is like Send for a message that consists of several parts, such as a
// header and a payload. It saves the copy that joining them would take.
func (c *Channel) SendParts(ctx context.Context, parts ...[]byte) error {
	err := c.inner.SendParts(ctx, parts...)
	runtime.KeepAlive(c)
	return err
}

// Recv waits for the next message and returns it. The result belongs to the
// caller: it is buf[:n] if the message fits in buf's capacity, and a new slice
// otherwise. Any of that capacity may be overwritten, even by a call that fails.
//
// If ctx ends while a message is arriving, the next call gets the whole of it.
// After the peer's Close and its last message, the error is io.EOF.
func (c *Channel) Recv(ctx context.Context, buf []byte) ([]byte, error) {
	message, err := c.inner.Recv(ctx, buf)
	runtime.KeepAlive(c)
	return message, err
}

// Close closes the connection, and interrupts calls in progress. Messages that were
// sent still reach the peer. Close waits for that as [Conn.Close] does, so call it
// before the process exits. Every Remote of the Channel stops working, at both ends.
// Reserved and borrowed buffers stay valid until they are given back.
//
// A Channel is also closed when its Node closes, or when it becomes unreachable. So
// the owner of a Region must keep a reference to the Channel for as long as the peer
// uses that Region.
func (c *Channel) Close() error {
	c.cleanup.Stop()
	err := c.inner.Close()
	runtime.KeepAlive(c)
	return err
}
