package stream

import (
	"context"
	"errors"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
)

const (
	// Close waits at most this many times the linger, even while bytes arrive.
	maxLingers = 12
	// backgroundTime is how long delivery goes on after Close has stopped waiting.
	backgroundTime = 2 * time.Minute
	// endOfStreamTime is how long Background.Wait waits for the end of a stream whose bytes
	// are all delivered. It allows a few retransmissions, in case that packet was lost.
	endOfStreamTime = 2 * time.Second

	// How often a closer looks without being woken: while Close waits, and afterwards.
	foregroundPoll = 5 * time.Millisecond
	backgroundPoll = 100 * time.Millisecond
)

// A closeRule says how long Close waits for delivery.
type closeRule struct {
	linger       time.Duration // without progress
	inFull       bool          // the user has set linger, so it holds even for a cancellation
	cancellation bool          // Close interrupted a blocked call, or follows a write that timed out
	abort        bool          // the link is reset at once
}

// stopsWaiting reports whether Close returns, given how long it has waited in
// all and since the last progress.
func (r closeRule) stopsWaiting(d link.Delivery, total, stalled time.Duration) bool {
	if d.Silence >= link.SilentAfter && (d.Pending == 0 || r.cancellation && !r.inFull) {
		return true
	}
	return stalled >= r.linger || total/maxLingers >= r.linger
}

// A closer ends one link in order. It follows the delivery on a goroutine of its
// own, so that it can go on when Close stops waiting.
type closer struct {
	conn *Conn
	rule closeRule
	link *heldLink // nil at first for the connection's current link, which a redial may change

	verdict  chan error // for Close; nil once Close has been answered
	start    time.Time
	progress time.Time
	pending  int
	owed     bool // the Background counts this closer's bytes as undelivered
	stop     context.CancelFunc
	release  func() // if set, tells the Background to stop waiting for the end of the stream
}

// close returns when the rule says so, and reports bytes that were not delivered by then.
func (cl *closer) close() error {
	c := cl.conn
	if cl.link == nil && c.redial.finished() == nil {
		cl.link = c.send.held.Load()
	}
	if cl.link != nil && !cl.rule.abort {
		cl.link.Close()
		if d := cl.link.Delivery(); d.Done && !cl.mayBeRefused() {
			c.discard(cl.link)
			return d.Err
		}
	}
	verdict := make(chan error, 1)
	cl.verdict, cl.start, cl.progress, cl.pending = verdict, time.Now(), time.Now(), math.MaxInt
	c.config.Background.run(func(ctx context.Context) {
		ctx, cl.stop = context.WithCancel(ctx)
		defer cl.stop()
		err := cl.deliver(ctx)
		c.discard(cl.link)
		if cl.verdict != nil {
			cl.verdict <- err
		} else if cl.owed {
			c.config.Background.settle(c, c.OpError("close", err))
		}
	})
	return <-verdict
}

// deliver returns when the link has nothing more to deliver, or when ctx ends.
func (cl *closer) deliver(ctx context.Context) (lost error) {
	c := cl.conn
	if cl.link == nil {
		lost = cl.awaitRedial(ctx)
	}
	for lost == nil && !cl.rule.abort {
		d := cl.follow(ctx)
		if cl.release != nil {
			cl.release()
		}
		switch {
		case !d.Done:
			return undelivered(d.Pending, "and were given up")
		case !cl.awaitRefusal(ctx, d) || !c.startRedial(cl.link, true):
			return d.Err
		}
		lost = cl.awaitRedial(ctx)
	}
	return lost
}

// awaitRedial waits for the redial in progress, and closes the link that it leaves.
// If the redial was abandoned, it reports the loss instead: the link may hold only the
// start of the stream, which must not end cleanly. A redial that fails by itself is a
// loss only if Close has promised the bytes, since TCP's Close reports no reset.
func (cl *closer) awaitRedial(ctx context.Context) error {
	c := cl.conn
	if cl.rule.abort {
		cl.stop()
	}
	defer context.AfterFunc(ctx, c.redial.cancel)()
	tick := time.NewTicker(foregroundPoll)
	defer tick.Stop()
	for finished := c.redial.finished(); finished != nil; finished = c.redial.finished() {
		select {
		case <-finished:
		case <-tick.C:
			cl.judge(link.Delivery{Pending: int(c.send.Position())})
		}
	}
	if cl.link = c.send.held.Load(); cl.rule.abort {
		return nil
	}
	if failed := c.redial.failure(); failed != nil && cl.owed || errors.Is(failed, context.Canceled) {
		return undelivered(int(c.send.Position()), "and were given up")
	}
	cl.link.Close()
	return nil
}

// follow waits until the delivery is done or ctx ends, and returns its last state.
func (cl *closer) follow(ctx context.Context) link.Delivery {
	l := cl.link
	wake := func() { l.Wake(link.Send) }
	timer := time.AfterFunc(foregroundPoll, wake)
	defer timer.Stop()
	defer context.AfterFunc(ctx, wake)()
	for {
		d := l.Delivery()
		if d.Done {
			return d
		}
		if cl.judge(d); ctx.Err() != nil {
			return d
		}
		if cl.verdict != nil {
			timer.Reset(foregroundPoll)
		} else {
			timer.Reset(backgroundPoll)
		}
		l.Wait(link.Send)
	}
}

// judge lets Close return once the rule says so, and ends the background time.
func (cl *closer) judge(d link.Delivery) {
	now := time.Now()
	if cl.verdict == nil {
		if cl.owed && d.Pending == 0 {
			cl.owed = false
			cl.conn.config.Background.settle(cl.conn, nil)
		}
		if now.Sub(cl.start) >= backgroundTime {
			cl.stop()
		}
		return
	}
	if d.Pending < cl.pending {
		cl.progress = now
	}
	cl.pending = d.Pending
	if waited := now.Sub(cl.start); cl.rule.stopsWaiting(d, waited, now.Sub(cl.progress)) {
		if d.Pending == 0 {
			cl.release = cl.conn.config.Background.hold(endOfStreamTime)
		}
		cl.answer(d.Pending, waited)
	}
}

// answer lets Close return, and starts the background time.
func (cl *closer) answer(pending int, waited time.Duration) {
	background := cl.conn.config.Background
	if background == nil {
		cl.stop() // and deliver's result is the answer
		return
	}
	if cl.owed = pending > 0; cl.owed {
		background.owe()
	}
	cl.verdict <- undelivered(pending, fmt.Sprintf("after %v, so delivery goes on in the background for up to %v", waited.Round(time.Millisecond), backgroundTime))
	cl.verdict, cl.start = nil, time.Now()
}

// mayBeRefused reports whether the written bytes may yet have to be sent again.
func (cl *closer) mayBeRefused() bool {
	return cl.link == cl.conn.send.held.Load() && cl.conn.redial.holdsBytes() && !cl.link.Accepted()
}

// awaitRefusal reports whether the listener has closed without accepting the
// link. Close does not wait for that: the bytes are in the peer's memory.
func (cl *closer) awaitRefusal(ctx context.Context, d link.Delivery) bool {
	for pause := time.Millisecond; cl.mayBeRefused() && ctx.Err() == nil; pause = min(2*pause, backgroundPoll) {
		switch {
		case cl.link.refused.Pending():
			return true
		case d.Err != nil && pause > foregroundPoll: // the refusal would have come with the failure
			return false
		case d.Err != nil:
		case cl.verdict != nil:
			cl.answer(0, 0)
		default:
			cl.judge(d)
		}
		select {
		case <-cl.link.refused:
			return true
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	return false
}

// undelivered returns the error for bytes that have not arrived, or nil for none.
func undelivered(pending int, outcome string) error {
	if pending == 0 {
		return nil
	}
	return undeliveredError(fmt.Sprintf("up to %d bytes were not delivered to the peer %s; check the peer and the network, or raise VERBLINE_LINGER", pending, outcome))
}

// An undeliveredError is a timeout.
type undeliveredError string

func (e undeliveredError) Error() string { return string(e) }
func (e undeliveredError) Unwrap() error { return syscall.ETIMEDOUT }
func (e undeliveredError) Timeout() bool { return true }
