// Package region keeps the memory that a Node offers to its peers: the
// mapping, the handles that name it, its registrations with devices, and the
// view that a process on the same host maps.
package region

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/quota"
)

// The ways in which an access is refused.
var (
	ErrRevoked    = errors.New("the region or lease has been revoked, or does not belong to this peer")
	ErrReadOnly   = errors.New("the memory is read-only")
	ErrOutOfRange = errors.New("the range is outside the region")
)

// Rights say what a handle's holder may do. The values are on the wire.
type Rights uint8

// The rights.
const (
	ReadOnly Rights = iota + 1
	ReadWrite
)

// Check returns an error unless r is one of the constants.
func (r Rights) Check() error {
	if r != ReadOnly && r != ReadWrite {
		return fmt.Errorf("rights %d are neither ReadOnly nor ReadWrite", r)
	}
	return nil
}

// memory is a mapping and what lies behind it.
type memory struct {
	bytes    []byte
	writable bool
	file     *os.File // one that cannot shrink, which other processes may map; or nil
	source   *source  // of a mapped file; or nil
	unmap    func() error
}

func (m *memory) close() error {
	if m.file != nil {
		_ = m.file.Close()
	}
	if m.source != nil {
		return errors.Join(m.source.close(), m.unmap())
	}
	return m.unmap()
}

// A Watcher hears that its use of a grant has ended. Its methods must not block.
type Watcher interface {
	Revoked(id uint64)
	// UsesKeys reports whether its peer reaches the region through a device. Such
	// a use also ends when the region's file is rewritten.
	UsesKeys() bool
}

type watch struct {
	watcher Watcher
	id      uint64
}

// A Region is memory that peers reach through its grants.
type Region struct {
	registry *Registry
	mem      memory
	grants   []Grant // by Rights-1, up to the most that the region allows
	charge   *quota.Charge
	holds    holds // of the mapping: one until Close, and one for each Pin
	closed   atomic.Bool

	// access is read-locked during each emulated operation, so that none is
	// under way when Revoke returns.
	access  sync.RWMutex
	revoked bool // written under both access and mu

	mu            sync.Mutex
	retired       bool // no more registrations, even for local use
	registrations map[registrationKey]link.Registration
	watches       map[watch]struct{}
	sourceCheck   *time.Timer // set while checkSource is due
	flag          *memory     // a page whose first word tells views of revocation; nil until shared
}

// New allocates a zeroed region, whose handles may grant up to rights.
func (g *Registry) New(size int, rights Rights, payer *quota.Group) (*Region, error) {
	if size <= 0 {
		return nil, fmt.Errorf("cannot allocate a region of %d bytes: the size must be positive", size)
	}
	return g.create(size, rights, payer, func() (memory, error) { return allocate(size, rights) })
}

// Map makes a region of the whole of f, which the caller may then close.
func (g *Registry) Map(f *os.File, rights Rights, payer *quota.Group) (*Region, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := int(info.Size())
	if !info.Mode().IsRegular() || size <= 0 || int64(size) != info.Size() {
		return nil, fmt.Errorf("cannot map %q: it must be a regular file that is not empty and fits the address space", f.Name())
	}
	return g.create(size, rights, payer, func() (memory, error) { return mapFile(f, size, rights) })
}

func (g *Registry) create(size int, rights Rights, payer *quota.Group, obtain func() (memory, error)) (*Region, error) {
	if err := rights.Check(); err != nil {
		return nil, err
	}
	charge, err := payer.Charge("shm", quota.SharedBytes, int64(size))
	if err != nil {
		return nil, err
	}
	var mem memory
	// The program has asked for the pages, so only the mapping must leave a reserve.
	err = sys.Spend(sys.Cost{Mappings: 1}, func() (err error) {
		mem, err = obtain()
		return err
	})
	if err != nil {
		charge.Release()
		return nil, fmt.Errorf("cannot map a region of %s: %w", units.Bytes(int64(size)), err)
	}
	r := &Region{
		registry: g, mem: mem, charge: charge, grants: make([]Grant, rights),
		registrations: map[registrationKey]link.Registration{}, watches: map[watch]struct{}{},
	}
	r.holds.Store(1)
	g.add(r)
	return r, nil
}

// Bytes returns the memory, or nil after Close.
func (r *Region) Bytes() []byte {
	if r.closed.Load() {
		return nil
	}
	return r.mem.bytes
}

// Handle returns the handle that grants rights.
func (r *Region) Handle(rights Rights) ([]byte, error) {
	grant, err := r.Grant(rights)
	if err != nil {
		return nil, err
	}
	return grant.token.Handle(), nil
}

// BelongsTo reports whether the region is one of g's.
func (r *Region) BelongsTo(g *Registry) bool { return r.registry == g }

// Grant returns the grant with those rights, unless the region has been revoked.
func (r *Region) Grant(rights Rights) (*Grant, error) {
	if err := rights.Check(); err != nil {
		return nil, err
	}
	if int(rights) > len(r.grants) {
		return nil, fmt.Errorf("%w: make the region with ReadWrite to let peers write", ErrReadOnly)
	}
	r.access.RLock()
	defer r.access.RUnlock()
	if r.revoked {
		return nil, ErrRevoked
	}
	return &r.grants[rights-1], nil
}

// Revoke ends every grant, for good. The memory stays.
func (r *Region) Revoke() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.revoked {
		return nil
	}
	r.access.Lock()
	r.revoked = true
	r.access.Unlock()
	r.registry.forget(r.grants)
	for w := range r.watches {
		w.watcher.Revoked(w.id)
	}
	clear(r.watches)
	var err error
	if r.flag != nil {
		revokedWord(r.flag.bytes).Store(1)
		err = r.flag.close()
		r.flag = nil
	}
	return errors.Join(err, r.deregister(func(rights link.Rights) bool { return rights&link.PeerRead != 0 }))
}

// Retire revokes the region and takes it from every device. The memory stays.
func (r *Region) Retire() error {
	err := r.Revoke()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retired = true
	return errors.Join(err, r.deregister(func(link.Rights) bool { return true }))
}

// Close revokes the region, and unmaps it once no operation has it pinned.
// Later calls do nothing.
func (r *Region) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	return errors.Join(r.Revoke(), r.drop())
}

func (r *Region) drop() error {
	if !r.holds.drop() {
		return nil
	}
	r.registry.remove(r)
	defer r.charge.Release()
	return errors.Join(r.Retire(), r.mem.close())
}

// holds counts the users of a mapping. Once it is zero it stays so.
type holds struct{ atomic.Int64 }

func (h *holds) take() bool {
	for {
		n := h.Load()
		if n == 0 {
			return false
		}
		if h.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

// drop reports whether the last user has gone.
func (h *holds) drop() bool { return h.Add(-1) == 0 }
