//go:build !linux

package stream

import (
	"context"
	"errors"
	"syscall"
)

// No fast path runs here, so no program gets a Conn on which to call SyscallConn.
type standIn struct{}

// SyscallConn implements syscall.Conn.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return nil, errors.ErrUnsupported }

func (*standIn) forward(context.Context, *Sender) error { return nil }
func (c *Conn) flushRaw() error                         { return nil }
func (c *Conn) drainRaw() error                         { return nil }
func (c *Conn) closeRaw()                               {}
