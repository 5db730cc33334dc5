// Package onesided is one-sided access to a peer's memory over an RDMA endpoint:
// the registrations of users' memory, and the queue of READs, WRITEs and atomics.
package onesided

import (
	"errors"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs"
)

// A Domain is a connection's first device, its home, as a link.Domain. A
// connection keeps its Domain, and so its keys, when it moves to another device.
// Each registration is then pinned on that device too, when it is first used there.
type Domain struct{ Device *rdma.Device }

// A registration is a user's memory, pinned for all connections of a device.
type registration struct {
	domain Domain
	bytes  []byte
	rights link.Rights
	key    link.Key
	home   *rdma.Memory // nil if the home device had gone
	closed atomic.Bool

	pinning sync.Mutex // held while away changes, which is slow
	away    atomic.Pointer[map[*rdma.Device]*rdma.Memory]
}

// exposed maps an exposedKey to its *registration, for those that peers may use.
var exposed sync.Map

type exposedKey struct {
	domain Domain
	key    link.Key
}

var errNotRegistered = errors.New("the memory is no longer registered")

// Atomics implements link.Domain.
func (d Domain) Atomics() bool { return d.Device.Limits.Atomics }

// Register implements link.Domain.
func (d Domain) Register(mem []byte, rights link.Rights) (link.Registration, error) {
	if len(mem) == 0 {
		return nil, errors.New("cannot register 0 bytes")
	}
	r := &registration{domain: d, bytes: mem, rights: rights}
	var err error
	switch r.home, err = r.pin(d.Device); {
	case err == nil:
		r.key = r.home.Key()
	case d.Device.Gone(): // no device will see this key, so it only has to name the registration
		r.key = link.Key{Addr: pool.Addr(mem), RKey: rand.Uint32()}
	default:
		return nil, err
	}
	if rights&(link.PeerRead|link.PeerWrite) != 0 {
		exposed.Store(exposedKey{d, r.key}, r)
	}
	return r, nil
}

// KeyOn returns the key on device of the registration that has key at home. It may block.
func (d Domain) KeyOn(device *rdma.Device, key link.Key) (link.Key, Translation) {
	r, ok := exposed.Load(exposedKey{d, key})
	if !ok {
		return link.Key{}, Revoked
	}
	switch memory, err := r.(*registration).pinOn(device); {
	case err == nil:
		return memory.Key(), Found
	case errors.Is(err, errNotRegistered):
		return link.Key{}, Revoked
	}
	return link.Key{}, NotPinned
}

func (r *registration) pin(device *rdma.Device) (*rdma.Memory, error) {
	var access verbs.Access
	if r.rights&link.Sink != 0 {
		access |= device.ReadSink()
	}
	if r.rights&link.PeerRead != 0 {
		access |= verbs.RemoteRead
	}
	if r.rights&link.PeerWrite != 0 {
		access |= verbs.LocalWrite | verbs.RemoteWrite
		// Atomics are atomic only within one device, so only the home adapter runs them.
		if device.Limits.Atomics && device.Name == r.domain.Device.Name {
			access |= verbs.RemoteAtomic
		}
	}
	if access&verbs.LocalWrite == 0 { // no two writes can then change places
		access |= verbs.RelaxedOrdering
	}
	return device.Register(r.bytes, access)
}

// on returns the memory as it is pinned on device, or nil if it is not yet.
func (r *registration) on(device *rdma.Device) *rdma.Memory {
	if device == r.domain.Device {
		return r.home
	}
	if away := r.away.Load(); away != nil {
		return (*away)[device]
	}
	return nil
}

// pinOn is on, but pins the memory if that is needed.
func (r *registration) pinOn(device *rdma.Device) (*rdma.Memory, error) {
	r.pinning.Lock()
	defer r.pinning.Unlock()
	if r.closed.Load() {
		return nil, errNotRegistered
	}
	if memory := r.on(device); memory != nil {
		return memory, nil
	}
	memory, err := r.pin(device)
	if err != nil {
		return nil, err
	}
	away := map[*rdma.Device]*rdma.Memory{device: memory}
	if old := r.away.Load(); old != nil {
		maps.Copy(away, *old)
		maps.DeleteFunc(away, func(d *rdma.Device, m *rdma.Memory) bool { return d != device && !m.PinnedOn(d) })
	}
	r.away.Store(&away)
	return memory, nil
}

// Key implements link.Registration.
func (r *registration) Key() link.Key { return r.key }

// Close implements link.Registration.
func (r *registration) Close() (err error) {
	r.pinning.Lock()
	defer r.pinning.Unlock()
	r.closed.Store(true)
	exposed.CompareAndDelete(exposedKey{r.domain, r.key}, r)
	if r.home != nil {
		err = r.home.Deregister()
	}
	if away := r.away.Load(); away != nil {
		for _, memory := range *away {
			err = errors.Join(err, memory.Deregister())
		}
	}
	return err
}
