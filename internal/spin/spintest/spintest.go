// Package spintest serves the tests of packages that wait through package spin.
package spintest

import "github.com/verbline/verbline/internal/spin"

// EndParking lets the next wait poll. A stall in an earlier test may have left
// the whole process parking at once for some waits, which this uses up.
func EndParking() {
	for range 1 << 20 {
		if new(spin.Waiter).Spin(func() bool { return true }) {
			return
		}
	}
}
