package native

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/rdma"
)

// striping is a connection's use of its other rails for large reads and writes.
// The dialer opens a stripe on each once either end has had such an operation wait.
//
// Stripes belong to the connection's present queue pair, and are destroyed before
// it. So whatever shows that this queue pair can no longer reach memory, as a
// Resume frame does, shows the same of its stripes. When a stripe alone fails,
// each end destroys it and says so in a Parted frame.
type striping struct {
	number   uint32 // of the latest request
	gone     uint32 // the highest number of a stripe that the peer has destroyed, or will with its queue pair
	failures int    // since the connection last went relapseWithin without one
	lastFail time.Time

	// These belong to the present queue pair.
	stripes []*stripe
	wanted  bool
	wishDue bool               // the listener has yet to say so
	rest    int                // seconds until the dialer dials again
	stop    context.CancelFunc // of the goroutine that dials, while that runs
}

// mayStripe reports whether the connection can have stripes now.
func (c *conn) mayStripe() bool { return c.railsAgreed && c.Ready() && !c.rx.closed && !c.onTCP() }

// handOver passes the first operation to the stripe with the least load, if that
// has less than the connection's own queue pair.
func (c *conn) handOver() bool {
	if !c.railsAgreed || !c.operations.Surplus() {
		return false
	}
	c.wantStripes()
	var best *stripe
	least := c.operations.Load()
	for _, s := range c.striping.stripes {
		if !s.Ready() || s.operations.Load() >= least {
			continue
		}
		if s.operations.Takes(&c.operations) {
			best, least = s, s.operations.Load()
		} else if s.operations.WantsKey() {
			s.transmit()
		}
	}
	if best != nil {
		best.operations.Take(&c.operations)
		best.transmit()
	}
	return best != nil
}

func (c *conn) wantStripes() {
	if g := &c.striping; !g.wanted {
		g.wanted, g.wishDue = true, !c.dialer
		c.openStripes()
	}
}

// openStripes has a dialer dial the stripes that it lacks, if that is due.
func (c *conn) openStripes() {
	g, r := &c.striping, &c.resume
	if !c.dialer || !g.wanted || g.rest > 0 || g.stop != nil || !c.mayStripe() {
		return
	}
	var missing []int
	for i, on := range r.rails {
		if i != r.rail && !on.tcp && !slices.ContainsFunc(g.stripes, func(s *stripe) bool { return s.rail == i }) {
			missing = append(missing, i)
		}
	}
	if len(missing) == 0 {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	g.stop = stop
	r.resumer.tasks.Go(func() {
		defer stop()
		for _, i := range missing {
			// Connections share the probe, so a dead rail costs them no queue pair each.
			if on := r.rails[i]; r.resumer.answers(ctx, on, time.Second) {
				o := rdma.DialOptions{Local: netip.AddrPortFrom(on.Local, 0), FallbackDelay: lastAttempt, Resume: true}
				_, _, _ = on.Engine.Dial(ctx, stripeProtocol{c: c, rail: i}, netip.AddrPortFrom(on.Remote, on.port), o) // the connection works without it
			}
		}
		c.Lock()
		defer c.Unlock()
		g.stop, g.rest = nil, max(g.rest, returnCheck)
	})
}

// failed holds new stripes down, for longer each time that one fails soon again.
func (g *striping) failed() {
	if g.failures++; time.Since(g.lastFail) >= relapseWithin {
		g.failures = 0
	}
	g.lastFail, g.rest = time.Now(), int(firstHoldDown<<min(g.failures, maxRelapses)/time.Second)
}

// endStripes begins to destroy the stripes.
func (c *conn) endStripes() {
	if c.striping.stop != nil {
		c.striping.stop()
	}
	for _, s := range c.striping.stripes {
		s.Abandon()
	}
}

// striped reports whether the peer can still reach this end's memory through a stripe.
func (c *conn) striped() bool {
	return slices.ContainsFunc(c.striping.stripes, func(s *stripe) bool { return !s.ended })
}

// idle reports whether no operation is posted on any queue pair of the connection.
func (c *conn) idle() bool {
	return c.operations.Idle() && !slices.ContainsFunc(c.striping.stripes, func(s *stripe) bool { return !s.operations.Empty() })
}

// inheritStripes takes the operations of the stripes, which ended before the queue pair did.
func (c *conn) inheritStripes() {
	g := &c.striping
	for _, s := range g.stripes {
		c.operations.Inherit(&s.operations)
	}
	g.gone = g.number
	g.stripes, g.wanted, g.wishDue, g.rest, c.operations.ConfirmWrites = nil, false, false, 0, false
}

// queueStriping queues a frame about stripes, if one is due.
func (c *conn) queueStriping() bool {
	g := &c.striping
	if g.wishDue {
		g.wishDue = false
		c.queueFrame(header{kind: frameWish, length: wishForStripes})
		return true
	}
	for _, s := range g.stripes {
		if s.ended && !s.told {
			s.told = true
			c.queueFrame(header{kind: frameParted, length: s.number})
			c.settleStripes()
			return true
		}
	}
	return false
}

// parted takes the peer's word that it has destroyed a stripe.
func (c *conn) parted(number uint32) {
	c.striping.gone = max(c.striping.gone, number)
	for _, s := range c.striping.stripes {
		if s.number == number {
			s.peerEnded = true
			s.Abandon()
		}
	}
	c.settleStripes()
}

func (c *conn) settleStripes() {
	c.striping.stripes = slices.DeleteFunc(c.striping.stripes, (*stripe).settle)
}
