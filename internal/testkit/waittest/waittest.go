// Package waittest serves the tests of packages that wait through package wait.
package waittest

import "github.com/verbline/verbline/internal/wait"

// EndParking lets the next wait poll. A stall in an earlier test may have left
// the whole process parking at once for some waits, which this uses up.
func EndParking() {
	for range 1 << 20 {
		if new(wait.Waiter).Spin(func() bool { return true }) {
			return
		}
	}
}
