package verbline

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/socklink"
	"github.com/verbline/verbline/internal/stream"
)

// Where package net is not allowed, a redial tries this often, since the
// successor takes a moment to listen on the fast paths.
const (
	successorTries = 8
	successorPause = 15 * time.Millisecond
)

// redial returns the function with which a connection dials its address again,
// if its listener closes without accepting it.
func (d *Dialer) redial(s scope, network string, to net.Addr) stream.DialFunc {
	dialer := *d // the caller may change d after the dial
	if s.paths = slices.Clone(s.paths); d.Net != nil {
		dialer.Net = new(*d.Net)
		dialer.Net.Deadline = time.Time{}
	}
	return func(ctx context.Context) (link.Link, net.Addr, error) {
		ctx, cancel := context.WithTimeout(ctx, s.node.config.PeerTimeout)
		defer cancel()
		made, err := dialer.dialInOrder(ctx, s, network, to.String())
		for try := 1; err != nil && try < successorTries && ctx.Err() == nil && !slices.ContainsFunc(s.paths, Path.plain); try++ {
			time.Sleep(successorPause)
			made, err = dialer.dialInOrder(ctx, s, network, to.String())
		}
		if err != nil {
			return nil, nil, err
		}
		if made.socket != nil {
			made.link, err = socklink.New(made.socket.(socklink.Socket))
		}
		return made.link, made.local, err
	}
}
