//go:build !linux

package mesh

import (
	"context"
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported)

// A Meeting never takes place on this system.
type Meeting struct{}

// Meet fails.
func Meet(context.Context, Invitation) (*Meeting, error) { return nil, errNotLinux }

// Leader returns no rank.
func (*Meeting) Leader() int { return -1 }

// Build fails.
func (*Meeting) Build(context.Context, []int, Plan) (*Mesh, error) { return nil, errNotLinux }

// Close does nothing.
func (*Meeting) Close() {}

type doorbells struct{}

func (*doorbells) listen(func(), func(int)) {}
func (*doorbells) notify(int)               {}
func (*doorbells) close()                   {}
