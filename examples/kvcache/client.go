package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// maxKnown bounds the leases that a client remembers.
const maxKnown = 1 << 16

// A client is safe for concurrent use.
type client struct {
	channel *verbline.Channel
	calls   *call.Client

	mu    sync.Mutex
	known map[string]*verbline.Remote // the latest lease on each key's value
}

func connect(ctx context.Context, node *verbline.Node, address string) (*client, error) {
	conn, err := (&verbline.Dialer{Node: node}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &client{known: map[string]*verbline.Remote{}}
	if c.channel, err = node.NewChannel(ctx, conn, verbline.ChannelConfig{}); err != nil {
		return nil, err
	}
	c.calls, err = call.NewClient(ctx, c.channel)
	return c, err
}

func (c *client) call(ctx context.Context, op byte, number uint64, key string) ([]byte, error) {
	if len(key) > maxKey {
		return nil, fmt.Errorf("a key may have %d bytes, not %d", maxKey, len(key))
	}
	return c.calls.Call(ctx, encode(op, number, key), nil)
}

// get returns a key's value, in buf if it fits. For a key that the client has seen,
// it is one read of the server's memory, and the server's code does not run.
func (c *client) get(ctx context.Context, key string, buf []byte) ([]byte, error) {
	for {
		value, err := c.find(ctx, key)
		if err == nil {
			buf = slices.Grow(buf[:0], int(value.Size()))[:value.Size()]
			err = value.Read(ctx, buf, 0)
		}
		if err == nil {
			return buf, nil
		}
		if !errors.Is(err, verbline.ErrRevoked) {
			return nil, err
		}
		c.remember(key, nil) // the value was replaced or evicted, so ask again
	}
}

// find returns a lease on the key's value, which may have ended.
func (c *client) find(ctx context.Context, key string) (*verbline.Remote, error) {
	c.mu.Lock()
	value := c.known[key]
	c.mu.Unlock()
	if value != nil {
		return value, nil
	}
	handle, err := c.call(ctx, opLookUp, 0, key)
	if err == nil {
		value, err = c.channel.Attach(ctx, handle)
	}
	c.remember(key, value)
	return value, err
}

func (c *client) remember(key string, value *verbline.Remote) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.known) == maxKnown {
		clear(c.known)
	}
	if c.known[key] = value; value == nil {
		delete(c.known, key)
	}
}

// set stores a value. It starts again if the server evicts the reservation.
func (c *client) set(ctx context.Context, key string, value []byte) error {
	for {
		if err := c.trySet(ctx, key, value); !errors.Is(err, verbline.ErrRevoked) && !errors.Is(err, errEvicted) {
			return err
		}
	}
}

func (c *client) trySet(ctx context.Context, key string, value []byte) error {
	reply, err := c.call(ctx, opReserve, uint64(len(value)), key)
	if err != nil {
		return err
	}
	if len(reply) < numberSize {
		return errors.New("the server's reply is too short")
	}
	room, err := c.channel.Attach(ctx, reply[numberSize:])
	if err != nil {
		return err
	}
	// A write is left in doubt if the connection moves to another link meanwhile.
	for err = verbline.ErrOutcomeUnknown; errors.Is(err, verbline.ErrOutcomeUnknown); {
		err = room.Write(ctx, value, 0)
	}
	if err != nil {
		return err
	}
	_, err = c.call(ctx, opCommit, binary.LittleEndian.Uint64(reply), "")
	return err
}
