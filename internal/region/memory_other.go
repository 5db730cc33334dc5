//go:build !linux

package region

import (
	"errors"
	"fmt"
	"os"

	"github.com/verbline/verbline/internal/pool"
)

var errNoFiles = fmt.Errorf("regions of files need Linux: %w", errors.ErrUnsupported)

func allocate(size int, _ Rights) (memory, error) {
	// The heap panics at a size beyond the address space.
	if int64(size) > 1<<46 {
		return memory{}, errors.New("no host has that much memory")
	}
	segment, err := pool.Private(size)
	if err != nil {
		return memory{}, err
	}
	return memory{bytes: segment.Bytes(), writable: true, unmap: segment.Close}, nil
}

func mapFile(*os.File, int, Rights) (memory, error) { return memory{}, errNoFiles }

func mapShared(*os.File, int64, Rights, bool) (memory, error) { return memory{}, errNoFiles }

func (*source) close() error { return nil }

func share(*os.File, Rights) *os.File { return nil }
