package native

// A keepalive is a READ of one byte of the peer's beacon. The peer's device
// answers it, as its kernel would for TCP: it takes no credit and wakes nobody,
// and a peer that is stopped or not reading stays alive.
type keepalive struct{ due, posted bool }

// Tick implements rdma.Session.
func (c *conn) Tick(probe, second bool) {
	if probe {
		c.probe()
	}
	if second {
		c.tx.demand.endPeriod()
		c.tidyOverflows()
		c.returnIdleBlock()
		c.tickResume()
		// The peer's statistics show what has not been read.
		c.ackDue = c.ackDue || c.extended && !c.rx.closed && (c.rx.consumed != c.rx.reported || c.rx.overflow.length != c.rx.toldUnread)
	}
}

// probe makes a keepalive due, unless one is outstanding.
func (c *conn) probe() { c.keepalive.due = c.keepalive.due || !c.keepalive.posted }

func (c *conn) queueProbe() {
	k := &c.keepalive
	if !k.due || k.posted || c.queue.Room() == 0 {
		return
	}
	if read, ok := c.operations.Probe(); ok {
		k.due, k.posted = false, true
		read.Unhurried = !c.tx.closing // Close waits for the answer
		c.queue.push(request{kind: requestProbe, through: c.tx.posted, last: c.tx.closed}, true, read)
	}
}
