package native

// A keepalive is a READ of one byte of the peer's beacon. The peer's device
// answers it, as its kernel would for TCP: it takes no credit and wakes nobody,
// and a peer that is stopped or not reading stays alive.
type keepalive struct{ due, posted bool }

// Tick implements rdma.Session.
func (c *conn) Tick(probe, second bool) {
	if probe && !c.keepalive.posted {
		c.keepalive.due = true
	}
	if second {
		c.tx.demand.endPeriod()
	}
}

func (c *conn) queueProbe() {
	k := &c.keepalive
	if !k.due || k.posted || c.queue.Room() == 0 {
		return
	}
	if read, ok := c.operations.Probe(); ok {
		k.due, k.posted = false, true
		read.Unhurried = !c.tx.closed // Close waits for that one
		c.queue.push(request{kind: requestProbe, through: c.tx.posted, last: c.tx.closed}, true, read)
	}
}
