package channel

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/stream"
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
	Bare    *stream.Conn
	Regions *region.Registry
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
		c.mux = newMux(agreed.side, agreed.fabric, &cfg)
	} else {
		c.mux = newMux(plainCarrier{conn}, nil, &cfg)
		c.mux.framed = newFramedLink(c.mux, conn)
		messages = stream.New(c.mux.framed, describe(conn, &cfg))
	}
	c.init(messages, agreed.maxSize, &cfg)
	c.mux.start()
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

// AfterClose has f called once the channel has closed, or now if it has.
func (c *Channel) AfterClose(f func()) { c.conn.AfterClose(f) }

// Close delivers what has been sent, within a bound, and closes the connection.
func (c *Channel) Close() error {
	if c.direct {
		return c.raw.Close()
	}
	return c.conn.Close()
}
