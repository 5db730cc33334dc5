//go:build !linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/quota"
)

var errUnsupported = &report.Unavailable{
	Reason: report.Unsupported,
	Err:    fmt.Errorf("shared memory needs Linux: %w", errors.ErrUnsupported),
}

// A Transport refuses everything on this system.
type Transport struct{}

// New returns a Transport.
func New(Config) *Transport { return &Transport{} }

// Dial fails.
func (*Transport) Dial(context.Context, netip.AddrPort, Address, *quota.Group, time.Duration) (link.Link, link.Addrs, error) {
	return nil, link.Addrs{}, errUnsupported
}

// Listen returns a listener that is never live.
func (*Transport) Listen(Address, *quota.Group) link.Listener { return deadListener{} }

// SharedBytes returns 0.
func (*Transport) SharedBytes() int64 { return 0 }

// Close does nothing.
func (*Transport) Close() {}

type deadListener struct{}

func (deadListener) Accepted() <-chan link.Accepted { return nil }
func (deadListener) Live() error                    { return errUnsupported }
func (deadListener) Close()                         {}
