package verbline

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
)

// begin keeps the Node's paths open until starting.Done.
func (n *Node) begin() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.draining.Err() != nil {
		return errNodeClosed
	}
	n.starting.Add(1)
	return nil
}

// closers is a set of things that a Node closes, under its mu.
type closers map[*io.Closer]struct{}

func (set closers) list() (all []io.Closer) {
	for c := range set {
		all = append(all, *c)
	}
	return all
}

// own has Close close c, unless disown is called first.
func (n *Node) own(set closers, c io.Closer) (disown func(), err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil, errNodeClosed
	}
	set[&c] = struct{}{}
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(set, &c)
		n.left.Broadcast()
	}, nil
}

func (n *Node) isClosed() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.closed
}

// stopConnecting closes the listeners and ends the dials in progress.
func (n *Node) stopConnecting() {
	n.mu.Lock()
	n.drain()
	n.mu.Unlock()
	n.starting.Wait()
	n.mu.Lock()
	listeners := slices.Collect(maps.Keys(n.listeners))
	n.mu.Unlock()
	for _, l := range listeners {
		_ = l.close()
	}
}

// Shutdown closes the Node gracefully. It first closes the listeners and refuses new
// dials. It then waits until the program has closed each of the Node's Channels and
// Conns, and their bytes have been delivered. A peer that has fallen silent gets up to two
// seconds more to receive the end of its stream. Finally Shutdown calls Close.
//
// If ctx ends first, Shutdown calls Close at once, and returns ctx's error joined with
// any error from Close.
func (n *Node) Shutdown(ctx context.Context) error {
	n.stopConnecting()
	stop := context.AfterFunc(ctx, func() { _ = n.Close() })
	n.awaitIdle()
	n.background.Wait()
	interrupted := !stop()
	err := n.Close()
	if interrupted && err == nil {
		return ctx.Err()
	} else if interrupted {
		return errors.Join(ctx.Err(), err)
	}
	return err
}

func (n *Node) awaitIdle() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for len(n.conns)+len(n.channels) > 0 {
		n.left.Wait()
	}
}

// Close closes the Node's listeners, Conns, Channels and Feeds, revokes its Regions,
// and waits for its goroutines to end. Connections that package net made stay open,
// because the Node keeps no record of them.
//
// Close abandons any delivery that [Conn.Close] has left to the background. It returns
// an error if some connection's data may not have arrived.
func (n *Node) Close() error {
	n.closeOnce.Do(func() {
		n.stopConnecting()
		n.mu.Lock()
		n.closed = true
		open, regions := n.channels.list(), n.mapped.list()
		for c := range n.conns {
			open = append(open, c.stream)
		}
		n.mu.Unlock()
		n.closeErr = closeAll(open)
		n.awaitIdle() // for those that their owners are closing
		n.closeErr = cmp.Or(n.background.Close(), n.closeErr)
		// Regions go last: an access to a revoked key would break a connection that still lingers.
		n.closeErr = errors.Join(n.closeErr, closeAll(regions))
		n.shm.Close()
		n.restoreSpinning()
		n.fabric.close()
		n.table.Close()
		n.events.close()
	})
	return n.closeErr
}

// closeAll closes side by side, since each may linger, and returns one failure.
func closeAll(all []io.Closer) error {
	errs := make([]error, len(all))
	var closing sync.WaitGroup
	for i, c := range all {
		closing.Go(func() { errs[i] = c.Close() })
	}
	closing.Wait()
	for _, err := range errs {
		if err != nil && !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	return nil
}
