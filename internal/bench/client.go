package bench

import (
	"context"
	"io"
	"net"
	"slices"
	"time"

	"github.com/verbline/verbline"
)

// dialTimeout bounds a dial. With one path allowed, the library is patient.
const dialTimeout = 30 * time.Second

// A Route leads to a server by one path.
type Route struct {
	Node *verbline.Node
	Path verbline.Path
	Addr string
	// Protocol is what the rdma path speaks.
	Protocol verbline.Protocol
}

// Dial connects by the route's path alone. TCP and Unix sockets are package
// net's, with no part played by the library.
func (r Route) Dial(ctx context.Context) (net.Conn, error) {
	if r.Path == verbline.PathTCP || r.Path == verbline.PathUnix {
		return new(net.Dialer).DialContext(ctx, r.Path.String(), r.Addr)
	}
	dialer := verbline.Dialer{Node: r.Node, Paths: []verbline.Path{r.Path}, Protocol: r.Protocol}
	return dialer.DialContext(ctx, "tcp", r.Addr)
}

// A Client is one connection to Serve, ready for one Case.
type Client struct {
	// Loop does the work. It fails once the context given to Connect has ended.
	Loop Loop

	conn    net.Conn
	closers []io.Closer
	unwatch func() bool
}

// Connect opens a connection for c.
func (r Route) Connect(ctx context.Context, c Case) (*Client, error) {
	dialing, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := r.Dial(dialing)
	if err != nil {
		return nil, err
	}
	client := &Client{conn: conn, closers: []io.Closer{conn}}
	client.unwatch = context.AfterFunc(ctx, func() { _ = conn.Close() })
	if err := client.prepare(ctx, r.Node, c); err != nil {
		client.Close()
		return nil, err
	}
	return client, nil
}

func (c *Client) prepare(ctx context.Context, node *verbline.Node, work Case) error {
	if err := greet(c.conn, requestMagic, slices.Index(APIs(), work.API), work.Size); err != nil {
		return err
	}
	if work.API == Stream {
		c.Loop = exchange(streamCarrier{c.conn}, work.Test, work.Size)
		return nil
	}
	ch, err := newChannel(ctx, node, c.conn, work.Size)
	if err != nil {
		return err
	}
	c.closers = []io.Closer{ch}
	var region io.Closer
	switch work.API {
	case Remote:
		c.Loop, region, err = remoteLoop(ctx, node, ch, work)
	case Lease:
		c.Loop, region, err = leaseLoop(ctx, node, ch, work)
	case Call:
		c.Loop, err = callLoop(ctx, ch, work)
	case Loan:
		c.Loop = exchange(&loanCarrier{ctx, ch, work.Size}, work.Test, min(work.Size, endsSize))
	default:
		c.Loop = exchange(&channelCarrier{ctx, ch}, work.Test, work.Size)
	}
	if region != nil {
		c.closers = append(c.closers, region)
	}
	return err
}

func exchange(via carrier, test Test, size int) Loop {
	if test == Latency {
		return roundTrips(via, size)
	}
	return flow(via, size)
}

// Close ends the connection. Loop must not be running.
func (c *Client) Close() {
	c.unwatch()
	for _, closer := range c.closers {
		_ = closer.Close()
	}
}
