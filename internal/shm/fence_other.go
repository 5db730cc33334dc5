//go:build linux && (!amd64 || race)

package shm

import "sync/atomic"

func storeHeader(headerWord *atomic.Uint64, word uint64, _ *atomic.Uint32) { headerWord.Store(word) }
