//go:build linux

package shm

import (
	"net"
	"sync"

	"github.com/verbline/verbline/internal/sys"
)

// hangups is the one goroutine that notices peers' sockets closing. With it, a
// parked reader need not read its socket, and a writer that never parks still
// learns of its peer's death.
type hangups struct {
	mu     sync.Mutex
	epoll  *sys.Epoll // nil until the first link
	conns  map[int32]*conn
	last   int32
	closed bool
	done   sync.WaitGroup
}

func (h *hangups) add(c *conn) (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return net.ErrClosed
	}
	if h.epoll == nil {
		if h.epoll, err = sys.NewEpoll(); err != nil {
			return err
		}
		h.conns = map[int32]*conn{}
		h.done.Go(func() { h.epoll.Serve(h.dispatch) })
	}
	for h.last++; h.last == 0 || h.conns[h.last] != nil; {
		h.last++
	}
	c.token, h.conns[h.last] = h.last, c
	return h.epoll.Add(int(c.doorbell.fd), c.token, sys.HangUp)
}

// remove forgets a link. Closing its socket takes that out of the epoll set.
func (h *hangups) remove(c *conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.conns, c.token)
}

func (h *hangups) dispatch(token int32) {
	h.mu.Lock()
	c := h.conns[token]
	h.mu.Unlock()
	if c != nil {
		c.hangUp()
	}
}

func (h *hangups) close() {
	h.mu.Lock()
	h.closed = true
	h.mu.Unlock()
	if h.epoll != nil {
		h.epoll.Close()
	}
	h.done.Wait()
}
