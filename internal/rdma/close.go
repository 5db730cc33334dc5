package rdma

import (
	"maps"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// flushWait bounds the wait for flushes, which a dying device may never give.
	flushWait = time.Second
	// causeWait is how long the event that explains a stopped queue pair may lag.
	causeWait = 50 * time.Millisecond
)

// Close implements link.Link.
func (c *conn) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tx.ending, c.tx.closing = true, true
	c.tx.release()
	c.notes.wake()
	c.transmit()
}

// Delivery implements link.Link.
func (c *conn) Delivery() link.Delivery {
	c.mu.Lock()
	defer c.mu.Unlock()
	tx := &c.tx
	c.bells[link.Send].seen()
	d := link.Delivery{Done: tx.closeAcknowledged || c.err != nil}
	if !tx.closeAcknowledged && !c.rx.closed {
		d.Pending = int(tx.committed - max(tx.delivered, tx.consumed))
	}
	if d.Pending > 0 {
		d.Err = c.err
	}
	return d
}

// Reset implements link.Link.
func (c *conn) Reset() {
	c.fail(faultClosed)
	<-c.done
}

// Free implements link.Link.
func (c *conn) Free() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for a := range c.areas {
		a.free()
	}
	clear(c.areas)
}

func (c *conn) fail(f *fault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(f)
}

// failLocked stops the connection, and leaves all else to a goroutine. The
// first fault stands, unless it is vague and a later one says what happened.
func (c *conn) failLocked(f *fault) {
	switch {
	case c.fault == nil:
		c.fault = f
		close(c.stopping)
		go c.teardown()
	case c.err != nil || f.final || f.event != nil && c.disconnected:
	case f.clarity > c.fault.clarity:
		c.fault = f
	}
}

// conclude lets calls see the fault. The caller holds mu.
func (c *conn) conclude() {
	if c.err == nil {
		c.err = c.describe(c.fault)
	}
	c.bells[link.Recv].ring(bellNews)
	c.bells[link.Send].ring(bellNews)
	c.notes.wake()
}

// teardown gives back all that the device holds, without waiting for the user.
// Only the mappings stay, with any unread data, until Free.
func (c *conn) teardown() {
	e := c.engine
	defer e.tasks.Done()
	defer close(c.done)
	c.chores.Wait()

	if c.connected {
		c.awaitCause()
		e.control(func() {
			// Either call may fail on a device that is gone, and nothing depends on it.
			_ = c.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError})
			_ = c.id.Disconnect()
		})
		c.drain()
	}
	if c.unanswered {
		c.destroy()
	} else {
		e.control(c.destroy)
	}
	e.closeID(c.id) // may wait behind an unanswered one, and the driver bounds its threads

	c.mu.Lock()
	c.conclude()
	c.failOperations()
	owned, orderly := c.owned, c.rx.closed || c.fault == faultClosed || c.tx.closeAcknowledged
	c.mu.Unlock()

	if c.device != nil {
		c.device.leave(c)
	}
	if !owned {
		c.Free()
		if c.listener != nil {
			c.listener.abandon(c, orderly)
		}
	} else if !orderly {
		e.report(c.event(report.EventConnFailed, c.err))
	}
}

// awaitCause gives a vague fault time to be explained, before this side's own
// disconnection brings events that would pass for the peer's.
func (c *conn) awaitCause() {
	c.mu.Lock()
	if c.fault.clarity < cause && c.fault.event == nil {
		c.mu.Unlock()
		time.Sleep(causeWait)
		c.mu.Lock()
	}
	c.disconnected = true
	c.mu.Unlock()
}

// drain waits until the frames that the device has acknowledged are dispatched:
// the news of a disconnection travels apart from them, and may be faster.
func (c *conn) drain() {
	c.mu.Lock()
	skip := c.fault.final || c.credits.used == c.credits.depth
	c.mu.Unlock()
	if skip {
		return
	}
	limit := time.NewTimer(flushWait)
	defer limit.Stop()
	c.slot.Park()
	defer c.slot.Unpark()
	select {
	case <-c.drained:
	case <-limit.C:
		c.slot.Poll()
	}
}

// destroy frees the connection's objects, each before those that it uses.
func (c *conn) destroy() {
	if c.qp != nil {
		_ = c.qp.Close() // it is beyond use either way
	}
	if c.slot != nil {
		c.slot.Release()
	}
	c.mu.Lock()
	areas := slices.Collect(maps.Keys(c.areas))
	c.mu.Unlock()
	for _, a := range areas {
		a.unpin()
	}
	for _, charge := range c.charges {
		charge.Release()
	}
}
