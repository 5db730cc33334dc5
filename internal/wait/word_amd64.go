package wait

import "sync/atomic"

// pollWord polls word, and reports whether it came to differ from seen. It keeps
// asking for the next cache line too, so that a record which spills into that
// line arrives in one trip between the cores and not in two.
//
//go:noescape
func pollWord(word *atomic.Uint64, seen uint64, polls int) bool
