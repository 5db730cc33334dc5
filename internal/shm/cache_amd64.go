//go:build linux

package shm

import "unsafe"

const canBypassCache = true

// prefetchForWriting asks for b's cache lines, which the next stores then need
// not wait for. It changes no byte.
//
//go:noescape
func prefetchForWriting(b []byte)

// storeLines copies one or more lines to an aligned address, past the caches.
//
//go:noescape
func storeLines(to, from *byte, lines int)

// copyPastCache copies from, which has at least two cache lines, to memory.
func copyPastCache(to, from []byte) {
	to = to[:len(from)]
	head := int(-uintptr(unsafe.Pointer(&to[0])) % cacheLine)
	tail := len(to) - (len(to)-head)%cacheLine
	copy(to[:head], from)
	storeLines(&to[head], &from[head], (tail-head)/cacheLine)
	copy(to[tail:], from[tail:])
}
