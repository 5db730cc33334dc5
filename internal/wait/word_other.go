//go:build !amd64

package wait

import "sync/atomic"

// pollWord polls word, and reports whether it came to differ from seen.
func pollWord(word *atomic.Uint64, seen uint64, polls int) bool {
	return poll(polls, func() bool { return word.Load() != seen })
}
