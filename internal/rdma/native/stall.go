package native

import "time"

// A stall tells a stream position that has stopped from one that is merely slow.
// Only a reader that has stopped is worth an overflow, which copies every byte once more.
type stall struct {
	timer    *time.Timer
	position uint64
	timing   bool
	expired  bool
}

const (
	patientTrips = 4
	maxPatience  = 250 * time.Millisecond // one trip seems very long if this process was stopped during it
)

// patience returns how long a stream must stand still to count as stopped. It adds a
// few round trips to least, so that a far or slow peer does not seem to stop between its answers.
func (c *conn) patience(least time.Duration) time.Duration {
	return least + min(patientTrips*c.tail.trips.Smoothed(), maxPatience)
}

// lasted reports whether position has stayed the same for the given time. If that
// is not known yet, it starts a timer that calls c.stallExpired.
func (s *stall) lasted(c *conn, position uint64, after time.Duration) bool {
	if s.expired && position == s.position {
		return true
	}
	if s.timing {
		return false
	}
	s.position, s.timing, s.expired = position, true, false
	if s.timer != nil {
		s.timer.Reset(after)
		return false
	}
	s.timer = time.AfterFunc(after, func() {
		c.Lock()
		defer c.Unlock()
		s.timing, s.expired = false, true
		c.stallExpired()
	})
	return false
}

// stop ends the timing, and reports whether that was in time to keep the timer from firing.
func (s *stall) stop() bool {
	stopped := s.timing && s.timer.Stop()
	s.timing = s.timing && !stopped
	return stopped
}
