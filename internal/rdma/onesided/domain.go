// Package onesided is one-sided access to a peer's memory over an RDMA endpoint:
// the registrations of users' memory, and the queue of READs, WRITEs and atomics.
package onesided

import (
	"errors"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// A Domain is a device as a link.Domain.
type Domain struct{ Device *rdma.Device }

// A registration is a user's memory, pinned for all connections of a device.
type registration struct {
	*rdma.Memory
	access verbs.Access
}

// Atomics implements link.Domain.
func (d Domain) Atomics() bool { return d.Device.Limits.Atomics }

// Register implements link.Domain.
func (d Domain) Register(mem []byte, rights link.Rights) (link.Registration, error) {
	if len(mem) == 0 {
		return nil, errors.New("cannot register 0 bytes")
	}
	var access verbs.Access
	if rights&link.Sink != 0 {
		access |= d.Device.ReadSink()
	}
	if rights&link.PeerRead != 0 {
		access |= verbs.RemoteRead
	}
	if rights&link.PeerWrite != 0 {
		access |= verbs.LocalWrite | verbs.RemoteWrite
		if d.Atomics() {
			access |= verbs.RemoteAtomic
		}
	}
	if access&verbs.LocalWrite == 0 { // no two writes can then change places
		access |= verbs.RelaxedOrdering
	}
	memory, err := d.Device.Register(mem, access)
	if err != nil {
		return nil, err
	}
	return &registration{memory, access}, nil
}

// Close implements link.Registration.
func (r *registration) Close() error { return r.Deregister() }
