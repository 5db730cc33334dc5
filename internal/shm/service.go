//go:build linux

package shm

import (
	"net"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/wait"
)

// serviceLinger is how long the service outlives the last link. It spares a
// program that dials again and again the restart, and is short enough for leak checkers.
const serviceLinger = 50 * time.Millisecond

// A service is the goroutines that a Transport runs while it has links. A few are
// shared pollers, each for its part of the links. One notices peers' sockets closing,
// so that a parked reader need not read its socket, and a writer that never parks
// still learns of a death.
type service struct {
	shards  []shard
	hangUps *sys.Epoll
	serving sync.WaitGroup
}

type shard struct {
	poller  *wait.SharedPoller
	netpoll *netpollYield
}

func startService(hangUp func(token int32)) (*service, error) {
	hangUps, err := sys.NewEpoll()
	if err != nil {
		return nil, err
	}
	s := &service{hangUps: hangUps}
	for range wait.Shards() {
		netpoll, err := newNetpollYield()
		if err != nil {
			s.stop()
			return nil, err
		}
		s.shards = append(s.shards, shard{wait.NewSharedPoller(netpoll.yield), netpoll})
	}
	s.serving.Go(func() { hangUps.Serve(hangUp) })
	return s, nil
}

func (s *service) stop() {
	s.hangUps.Close()
	s.serving.Wait()
	for _, shard := range s.shards {
		shard.poller.Close()
		shard.netpoll.close()
	}
}

// add puts a link in the service's care, until remove.
func (t *Transport) add(c *conn) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return net.ErrClosed
	}
	if c.token != 0 { // it has been a spare
		return nil
	}
	if t.service == nil {
		if t.service, err = startService(t.hangUp); err != nil {
			return err
		}
	}
	for t.lastToken++; t.lastToken == 0 || t.conns[t.lastToken] != nil; {
		t.lastToken++
	}
	c.token, t.conns[t.lastToken] = t.lastToken, c
	c.poller = t.service.shards[uint32(c.token)%uint32(len(t.service.shards))].poller
	return t.service.hangUps.Add(int(c.doorbell.fd), c.token, sys.HangUp)
}

// replace gives a link's place to its spare. It reports false if the peer has hung up.
func (t *Transport) replace(c, spare *conn) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	spare.token, spare.poller, t.conns[c.token] = c.token, c.poller, spare
	return !c.hungUp
}

// remove forgets a link. Closing its socket takes that out of the epoll set.
func (t *Transport) remove(c *conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if delete(t.conns, c.token); c.token != 0 && len(t.conns) == 0 {
		restart(&t.idle, serviceLinger, t.stopIfIdle)
	}
}

func (t *Transport) hangUp(token int32) {
	t.mu.Lock()
	c := t.conns[token]
	if c != nil {
		c.hungUp = true
	}
	t.mu.Unlock()
	if c != nil {
		c.hangUp()
	}
}

// stopIfIdle returns once a service that is no longer needed has stopped.
func (t *Transport) stopIfIdle() {
	t.stopping.Lock()
	defer t.stopping.Unlock()
	t.mu.Lock()
	var idle *service
	if len(t.conns) == 0 || t.closed {
		idle, t.service = t.service, nil
	}
	t.mu.Unlock()
	if idle != nil {
		idle.stop()
	}
}
