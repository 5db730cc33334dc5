//go:build amd64 || arm64

package wait

// pause idles for some tens of nanoseconds. A poll without it takes the cache
// line from a writer that has not finished with it, and slows a sibling thread.
func pause()
