//go:build !amd64 || race

package wait

import "sync/atomic"

func release(word *uint32) { atomic.StoreUint32(word, 0) }

// A Counter is raised under a Mutex, and may be read without it.
type Counter struct{ n atomic.Uint64 }

// Add raises the counter.
func (c *Counter) Add(n int) { c.n.Store(c.n.Load() + uint64(n)) }

// Load returns the counter.
func (c *Counter) Load() uint64 { return c.n.Load() }
