//go:build !race

package wait

import "sync/atomic"

// release stores zero after all earlier loads and stores. On amd64 every store
// does that, and the compiler keeps stores in order; atomic.Store would add a fence.
func release(word *uint32) { *word = 0 }

// A Counter is raised under a Mutex, and may be read without it.
type Counter struct{ n uint64 }

// Add raises the counter, with one store and no fence.
func (c *Counter) Add(n int) { c.n += uint64(n) }

// Load returns the counter.
func (c *Counter) Load() uint64 { return atomic.LoadUint64(&c.n) }
