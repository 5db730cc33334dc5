//go:build !linux

package conntable

import (
	"errors"
	"fmt"
	"os"
)

var errNotLinux = fmt.Errorf("the fast paths exist only on Linux: %w", errors.ErrUnsupported)

func createFile() (*os.File, error)                      { return nil, errNotLinux }
func mapFile(*os.File, int, int) ([]byte, func(), error) { return nil, nil, errNotLinux }

// Processes fails on this system.
func Processes() ([]int, error) { return nil, errNotLinux }

// Read fails on this system.
func Read(int) ([]Snapshot, error) { return nil, errNotLinux }
