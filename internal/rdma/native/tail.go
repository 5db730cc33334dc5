package native

import (
	"time"

	"github.com/verbline/verbline/internal/roundtrip"
)

// An adapter notices a lost packet from the gap that the next one shows. If none
// follows, as with a request or a reply, it waits for its ACK timeout. So when a
// signaled request is later than the measured round trips explain, the sender
// posts a READ of the peer's beacon. The gap before that draws a NAK at once, and
// if only the acknowledgement was lost, the answer stands in for it.
const (
	// tailMargin is the least time beyond the usual round trip. It is above the
	// millisecond for which a completion may wait to be polled.
	tailMargin = 2 * time.Millisecond
	// firstTailMargin applies until a round trip has been measured.
	firstTailMargin = 100 * time.Millisecond
	// maxTailProbes is the most probes for one request. A peer that answers none
	// of them is not losing single packets.
	maxTailProbes = 3
)

// A tailWatch times one signaled request at once. A connection with quick answers
// thus reads the clock twice in each timeout, and not for each request.
type tailWatch struct {
	trips    roundtrip.Estimator
	timer    *time.Timer
	running  bool   // the timer is set
	waiting  bool   // the request has not completed
	sequence uint32 // of the request
	since    time.Time
	probes   int
}

// watchTail begins to time the newest signaled request, unless the watch is busy.
// It follows each post. On iWARP, TCP does this work.
func (c *conn) watchTail() {
	t, q := &c.tail, &c.queue
	if t.running || t.waiting || c.iwarp || q.depth-q.Room() == q.Unsignaled() {
		return
	}
	t.waiting, t.sequence, t.since, t.probes = true, q.Newest()-uint32(q.Unsignaled()), time.Now(), 0
	c.setTailTimer()
}

func (c *conn) setTailTimer() {
	t, margin := &c.tail, firstTailMargin
	if t.trips.Known() {
		margin = tailMargin
	}
	if t.running = true; t.timer == nil {
		t.timer = time.AfterFunc(t.trips.Timeout(margin), c.tailExpired)
	} else {
		t.timer.Reset(t.trips.Timeout(margin))
	}
}

// completed notes that the requests up to sequence have completed.
func (t *tailWatch) completed(sequence uint32) {
	if !t.waiting || int32(sequence-t.sequence) < 0 {
		return
	}
	known, took := t.trips.Known(), time.Since(t.since)
	if t.waiting = false; t.probes == 0 {
		t.trips.Sample(took)
	}
	if (!known || took > slowAnswer) && t.timer.Stop() { // the first timeout is too long to sit out
		t.running = false
	}
}

func (c *conn) tailExpired() {
	c.Lock()
	defer c.Unlock()
	t := &c.tail
	if t.running = false; !c.Ready() {
		return
	}
	if t.waiting && t.probes < maxTailProbes {
		t.probes++
		t.trips.BackOff()
		c.setTailTimer()
		if c.queue.Room() > 0 {
			if read, ok := c.operations.Probe(); ok {
				c.queue.push(request{kind: requestProbe, through: c.tx.posted, last: c.tx.closed}, true, read)
				c.PostSends()
			}
		}
	}
	c.watchTail()
}
