// Package roundtrip estimates how long to wait for an acknowledgement, as TCP
// does (RFC 6298).
package roundtrip

import "time"

// maxDoublings keeps the backed-off timeout from overflowing.
const maxDoublings = 16

// An Estimator follows the round trips of one connection. The zero value has
// seen none.
type Estimator struct {
	smoothed, deviation time.Duration
	known               bool
	doublings           uint8
}

// Sample adds the round trip of a packet that was sent only once.
func (e *Estimator) Sample(took time.Duration) {
	if e.known {
		e.deviation += ((e.smoothed - took).Abs() - e.deviation) / 4
		e.smoothed += (took - e.smoothed) / 8
	} else {
		e.smoothed, e.deviation, e.known = took, took/2, true
	}
	e.doublings = 0
}

// BackOff doubles the timeout, until the next Sample.
func (e *Estimator) BackOff() { e.doublings = min(e.doublings+1, maxDoublings) }

// Known reports whether there has been a Sample.
func (e *Estimator) Known() bool { return e.known }

// Smoothed returns the usual round trip, or 0 before the first Sample.
func (e *Estimator) Smoothed() time.Duration { return e.smoothed }

// Timeout returns the smoothed round trip plus a margin, which is four deviations
// or, if that is less, floor.
func (e *Estimator) Timeout(floor time.Duration) time.Duration {
	return (e.smoothed + max(4*e.deviation, floor)) << e.doublings
}
