//go:build linux && !race

package shm

import (
	"sync/atomic"
	"unsafe"
)

// storeHeader is an atomic store. Go's own is one locked instruction, which
// starts only once the payload's stores have drained; by then the polling reader
// has taken the cache line back. A plain store leaves with the payload, in order
// as all stores are on amd64, and a locked add on private memory is the fence
// that keeps the caller's next load, of the reader's flags, from passing it.
func storeHeader(headerWord *atomic.Uint64, word uint64, private *atomic.Uint32) {
	*(*uint64)(unsafe.Pointer(headerWord)) = word
	private.Add(0)
}
