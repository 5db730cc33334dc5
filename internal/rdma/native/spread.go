package native

import "slices"

// A dialer's connections prefer its RDMA rails in turn. Each begins on the address
// that was dialed, and goes to its own rail as it would return there after a
// failure, so a short connection never moves. Atomics run only on the device
// that a connection began on, so the first one brings it back there for good. So
// does memory that cannot be pinned on the other device.

// returnSeconds is how long such an operation waits for the first rail.
const returnSeconds = 3

// spread picks the rail that a new connection prefers.
func (r *Resumer) spread(rails []rail) int {
	n := len(rails)
	if rails[n-1].tcp {
		n--
	}
	if n == 1 {
		return 0
	}
	return int((r.spreads.Add(1) - 1) % uint32(n))
}

// queueReturn acts on an operation that needs the first rail. It reports whether it queued a frame.
func (c *conn) queueReturn() bool {
	if !c.operations.NeedsHome() || c.moving.returning > 0 {
		return false
	}
	if c.returnToFirstRail(); !c.dialer {
		c.queueFrame(header{kind: frameWish, length: wishForFirstRail})
	}
	return !c.dialer
}

// returnToFirstRail makes that rail the preferred one. A connection that had left
// it only in order to spread goes back with no hold-down.
func (c *conn) returnToFirstRail() {
	c.resume.preferred, c.moving.returning = 0, max(c.moving.returning, 1)
	if c.operations.MayReturn {
		c.request(wishReturn)
	}
}

// tickReturn runs once a second. It tries the return again, or stops waiting for it.
func (c *conn) tickReturn() {
	if m := &c.moving; m.returning > 0 && c.operations.MayReturn {
		m.returning++
		c.operations.MayReturn = m.returning <= returnSeconds+1
		c.returnToFirstRail()
	}
}

// ranking returns the indices of a dialer's rails, best first.
func (r *resumption) ranking() []int {
	order := []int{r.preferred}
	for i := range r.rails {
		if i != order[0] {
			order = append(order, i)
		}
	}
	return order
}

// rank returns how many rails are better than rail i.
func (r *resumption) rank(i int) int {
	if i == 0 && r.preferred == 0 { // the usual case, which the clock asks about for every connection
		return 0
	}
	return slices.Index(r.ranking(), i)
}
