//go:build linux && !amd64

package shm

const canBypassCache = false

func prefetchForWriting([]byte) {}

func copyPastCache(to, from []byte) { copy(to, from) }
