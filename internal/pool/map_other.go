//go:build !linux

package pool

import (
	"errors"
	"fmt"
	"os"
)

var errNoSharing = fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported)

// Create fails: only Linux has sealed memory files.
func Create(string, int, int) (*Segment, *os.File, error) { return nil, nil, errNoSharing }

// Attach fails: only Linux has sealed memory files.
func Attach(*os.File, int) (*Segment, error) { return nil, errNoSharing }

// Private returns size zeroed bytes. No adapter reaches them on this system,
// so the heap serves.
func Private(size int) (*Segment, error) {
	if size <= 0 {
		return nil, fmt.Errorf("cannot map %d bytes", size)
	}
	page := os.Getpagesize()
	mem := make([]byte, size+page)
	start := (page - int(Addr(mem)%uint64(page))) % page
	return &Segment{mem: mem[start : start+size : start+size]}, nil
}

func unmap([]byte) error { return nil }

// OmitFromDumps does nothing: the heap cannot be left out.
func OmitFromDumps([]byte) {}

// Populate does nothing: the heap has its pages.
func Populate([]byte) error { return nil }

// Discard zeroes b.
func Discard(b []byte) error {
	clear(b)
	return nil
}
