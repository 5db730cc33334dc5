//go:build linux

package shm

import (
	"os"

	"github.com/verbline/verbline/internal/link"
)

// A dialerKeeper keeps the spares of one dialer's socket for a listener.
type dialerKeeper struct {
	listener *listener
	hello    greeting
	user     int // this process's, as the dialer knows it
}

// keeperFor returns nil unless the dialer asks for reuse. Workers that share a port never
// allow it, since a dialer would then stay with one of them.
func (l *listener) keeperFor(hello greeting) keeper {
	if !hello.reuse || l.address.ReusePort {
		return nil
	}
	return &dialerKeeper{l, hello, os.Geteuid()}
}

func (k *dialerKeeper) keep(spare *conn) bool {
	l := k.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil || l.spares == maxSpares {
		return false
	}
	l.spares++
	l.running.Go(func() { k.serve(spare) })
	return true
}

// serve waits for the dialer to use a spare, and takes it to the program's Accept.
func (k *dialerKeeper) serve(c *conn) {
	l := k.listener
	asked := c.awaitAdmitted(l.ctx, spareTime, false)
	l.mu.Lock()
	l.spares--
	l.mu.Unlock()
	if !asked || !l.enterPending() {
		link.Discard(c)
		return
	}
	defer func() { <-l.pending }()
	turn := l.turns.take()
	defer l.turns.end(turn)
	if addrs, ok := k.readmit(c); ok {
		l.queue(c, addrs, turn)
	} else {
		link.Discard(c) // the dialer's next socket gets the refusal and its reason
	}
}

// readmit makes the checks of a new dialer, and answers in the state word.
func (k *dialerKeeper) readmit(c *conn) (link.Addrs, bool) {
	l, words := k.listener, reuseWordsOf(c.segment)
	if l.ctx.Err() != nil || os.Geteuid() != k.user || l.checkDialer(int(c.doorbell.fd)) != nil || c.charge(l.tenant) != nil {
		return link.Addrs{}, false
	}
	c.identity = words.identity.Load()
	addrs, err := l.addresses(c, k.hello)
	if err != nil || c.open() != nil || !c.markAdmitted(addrs.Remote.Port()) {
		return addrs, false
	}
	c.doorbell.notify(words.dialerFlags)
	return addrs, true
}
