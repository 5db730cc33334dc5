//go:build !linux

package sys

import "errors"

// An Epoll cannot be made on this system.
type Epoll struct{}

// NewEpoll fails.
func NewEpoll() (*Epoll, error) { return nil, errors.ErrUnsupported }

func (*Epoll) Add(int, int32, Interest) error { return errors.ErrUnsupported }
func (*Epoll) Remove(int)                     {}
func (*Epoll) Collect(bool) []int32           { return nil }
func (*Epoll) Serve(func(int32))              {}
func (*Epoll) Interrupt()                     {}
func (*Epoll) Resume()                        {}
func (*Epoll) Close()                         {}
