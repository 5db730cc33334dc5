//go:build race

package sys

import "sync/atomic"

var raceOrder atomic.Uint32

// RaceRelease comes before bytes are published in memory that the race detector
// cannot see. Package syscall tells the detector that a read happens after the
// write whose bytes it returned, and programs rely on that order.
func RaceRelease() { raceOrder.Add(1) }

// RaceAcquire comes after bytes have been found that RaceRelease preceded.
func RaceAcquire() { raceOrder.Load() }
