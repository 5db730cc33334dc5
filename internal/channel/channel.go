package channel

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/quota"
)

// Config is a channel's settings, all filled in.
type Config struct {
	MaxMessageSize int
	EagerLimit     int           // the largest message that Send does not cut up
	MaxFragSize    int           // the size of the pieces
	Linger         time.Duration // how long Close waits for the peer in framed mode
	LingerIsSet    bool
	Background     *stream.Background
	RequireDirect  bool
	// Bare is the stream that conn is, if nothing wraps it.
	Bare *stream.Conn
	// Under is the stream that carries conn, wrapped or not, if there is one.
	Under   *stream.Conn
	Regions *region.Registry
	// Payer is charged for the memory of loans and leases.
	Payer *quota.Group
}

// A Channel is messages and remote access on one connection, which it owns.
type Channel struct {
	Messages
	raw    net.Conn // held so that it is not reclaimed as forgotten
	direct bool
	mux    *mux
}

// New shakes hands on conn. It closes conn if it fails.
func New(ctx context.Context, conn net.Conn, cfg Config) (*Channel, error) {
	agreed, err := handshake(ctx, conn, &cfg)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("channel handshake: %w", err)
	}
	c := &Channel{raw: conn, direct: agreed.side != nil}
	messages := cfg.Bare
	if c.direct {
		c.mux = newMux(agreed.side, agreed, &cfg)
	} else {
		c.mux = newMux(plainCarrier{conn}, agreed, &cfg)
		c.mux.framed = newFramedLink(c.mux, conn, cfg.Under)
		messages = stream.New(c.mux.framed, describe(conn, &cfg))
	}
	c.init(messages, agreed.maxSize, &cfg)
	c.mux.closing, c.broke = messages.Closing, c.mux.refuse
	if c.direct && agreed.features&flagLoans != 0 {
		c.mux.loans = newLoans(c.mux, agreed.maxSize)
		c.mirror = c.mux.loans.mirror
	}
	c.mux.start()
	messages.AfterClose(c.mux.abort)
	messages.AfterClose(c.dropSpares)
	messages.AfterLinks(c.mux.close)
	return c, nil
}

func describe(conn net.Conn, cfg *Config) stream.Config {
	config := stream.Config{
		Local: conn.LocalAddr(), Remote: conn.RemoteAddr(),
		Linger: cfg.Linger, LingerIsSet: cfg.LingerIsSet, Background: cfg.Background,
	}
	if config.Local != nil {
		config.Network = config.Local.Network()
	}
	return config
}

// Direct reports whether the channel uses its path without framing.
func (c *Channel) Direct() bool { return c.direct }

// Done returns a channel that is closed when Err has something to say.
func (c *Channel) Done() <-chan struct{} { return c.mux.ended }

// Err returns why the channel has ended, or nil.
func (c *Channel) Err() error { return c.mux.failure() }

// Conn returns the connection that the channel took over.
func (c *Channel) Conn() net.Conn { return c.raw }

// AfterClose has f called once the channel has closed, or now if it has.
func (c *Channel) AfterClose(f func()) { c.conn.AfterClose(f) }

// Close delivers what has been sent, within a bound, and closes the connection.
func (c *Channel) Close() error {
	c.mux.refuse(net.ErrClosed)
	if c.direct {
		return c.raw.Close()
	}
	return c.conn.Close()
}
