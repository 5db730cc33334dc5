//go:build !linux

package lease

import (
	"errors"
	"os"

	"github.com/verbline/verbline/quota"
)

// NewShared needs Linux.
func NewShared(*quota.Group) (*Table, []*os.File, error) { return nil, nil, errors.ErrUnsupported }

// OpenGate needs Linux.
func OpenGate(_, _ *os.File) (*Gate, error) { return nil, errors.ErrUnsupported }
