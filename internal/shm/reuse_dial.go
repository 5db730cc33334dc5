//go:build linux

package shm

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
)

// A route is all that decides which listener a dial reaches, and as whom.
// A spare serves only a dial with the route of the dial that made its socket.
type route struct {
	to          Address
	from        netip.AddrPort
	network     string // the calling thread's network namespace
	file        fileID // the socket file, if to is one
	user, group int
	groups      string // only a socket file's mode looks at these
}

// route reports false if it cannot find the dial's route.
func (d *dial) route() (route, bool) {
	r := route{to: d.to, from: d.addrs.Local, user: os.Geteuid(), group: os.Getegid()}
	if !d.to.isFile() {
		var err error
		r.network, err = os.Readlink("/proc/thread-self/ns/net") // following the link costs more
		return r, err == nil
	}
	var file unix.Stat_t
	groups, err := os.Getgroups()
	if err == nil {
		err = unix.Stat(d.to.Unix, &file)
	}
	r.file, r.groups = idOf(&file), fmt.Sprint(groups)
	return r, err == nil
}

// dialerSpares holds the spares of a Transport's dials.
type dialerSpares struct {
	mu       sync.Mutex
	all      []dialerSpare // the oldest first
	lastUsed time.Time     // when a dialled link last ended
	closed   bool
}

type dialerSpare struct {
	*conn
	route  *route
	expiry *time.Timer
}

// A routeKeeper keeps the spares of one route.
type routeKeeper struct {
	spares *dialerSpares
	route  route
}

func (k *routeKeeper) keep(spare *conn) bool {
	s := k.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(s.all) == maxSpares {
		return false
	}
	s.all = append(s.all, dialerSpare{spare, &k.route, time.AfterFunc(spareTime, func() {
		if s.take(func(other dialerSpare) bool { return other.conn == spare }) != nil {
			link.Discard(spare)
		}
	})})
	return true
}

// take removes and returns the oldest spare that is wanted, or nil.
func (s *dialerSpares) take(wanted func(dialerSpare) bool) *conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.all, wanted)
	if i < 0 {
		return nil
	}
	spare := s.all[i]
	spare.expiry.Stop()
	s.all = slices.Delete(s.all, i, i+1)
	return spare.conn
}

// noteEnd records that a dialled link has ended.
func (s *dialerSpares) noteEnd() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastUsed = time.Now()
}

// worthKeeping reports whether the program dials so often that a spare would be used.
func (s *dialerSpares) worthKeeping() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.lastUsed) < spareTime
}

func (s *dialerSpares) close() {
	s.mu.Lock()
	all := s.all
	s.all, s.closed = nil, true
	s.mu.Unlock()
	for _, spare := range all {
		spare.expiry.Stop()
		link.Discard(spare.conn)
	}
}

// reuse opens a link on a spare. It returns neither a link nor an error if the dial must
// make a socket of its own, and then arranges for that one to be kept.
func (d *dial) reuse(ctx context.Context) (*conn, error) {
	if !d.spares.worthKeeping() {
		return nil, nil
	}
	wanted, known := d.route()
	if !known {
		return nil, nil
	}
	c := d.spares.take(func(spare dialerSpare) bool {
		const bothDone = stateDialerDone | stateListenerDone
		return *spare.route == wanted && !spare.down.Load() && stateWord(spare.segment).Load()&bothDone == bothDone
	})
	if c != nil {
		opened, err := d.reopen(ctx, c)
		if opened && err == nil {
			return c, nil
		}
		if link.Discard(c); err != nil {
			return nil, err
		}
	}
	d.keeper = &routeKeeper{&d.spares, wanted}
	return nil, nil
}

// reopen makes the checks of a new dial, and asks the listener to admit the spare.
func (d *dial) reopen(ctx context.Context, c *conn) (opened bool, _ error) {
	if d.vet(int(c.doorbell.fd), Address{}, d.to) != nil || c.charge(d.tenant) != nil {
		return false, nil //nolint:nilerr // the new dial finds the error again
	}
	head, words := c.segment.Bytes(), reuseWordsOf(c.segment)
	clear(head[:stateOffset])
	clear(head[stateOffset+wordSpacing:])
	c.identity = rand.Uint64()
	words.identity.Store(c.identity)
	words.state.Store(0)
	c.doorbell.notify(words.listenerFlags)

	if !c.awaitAdmitted(ctx, time.Until(d.deadline), true) && words.state.CompareAndSwap(0, stateAbandoned) {
		if c.down.Load() {
			return false, nil
		}
		return false, d.explainWait(ctx, os.ErrDeadlineExceeded)
	}
	d.addrs.Local = netip.AddrPortFrom(d.addrs.Local.Addr(), uint16(words.state.Load()>>statePortShift))
	return true, c.open()
}
