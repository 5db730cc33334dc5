package wait

import "context"

// A Signal is how one goroutine parks until another in the same process has
// news for it. It remembers one notification, so news that comes before the wait
// is not lost. A waiter looks at the state that it waits for after every
// wake-up. It may also receive from the Signal in a select.
type Signal chan struct{}

// NewSignal returns a Signal with no notification pending.
func NewSignal() Signal { return make(Signal, 1) }

// Notify ends the current wait, or else the next one. It never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Pending reports whether a wait would end at once. It is cheap enough to poll.
func (s Signal) Pending() bool { return len(s) > 0 }

// Clear drops a pending notification.
func (s Signal) Clear() {
	select {
	case <-s:
	default:
	}
}

// Wait parks until Notify, or returns ctx's error if ctx ends first.
func (s Signal) Wait(ctx context.Context) error {
	select {
	case <-s:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
