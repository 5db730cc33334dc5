//go:build !amd64 && !arm64

package wait

import "time"

// pause idles for some tens of nanoseconds.
func pause() { time.Now() }
