package softroce

import (
	"math"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbline/verbline/internal/verbs"
)

type pd struct {
	dev    *device
	users  int
	closed bool
}

// An mr keeps the slice that was registered, so that a virtual address is
// only ever an offset into it and never becomes a pointer.
type mr struct {
	pd         *pd
	mem        []byte
	addr       uint64
	access     verbs.Access
	lkey, rkey uint32
	closed     bool
}

const (
	remoteAccess = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
	atomicSize   = 8
)

func (dev *device) AllocPD() (verbs.PD, error) {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	if err := dev.allocate(Object{Kind: PD}, false); err != nil {
		return nil, err
	}
	return &pd{dev: dev}, nil
}

func (p *pd) Close() error {
	p.dev.d.mu.Lock()
	defer p.dev.d.mu.Unlock()
	return p.dev.retire(Object{Kind: PD}, &p.closed, p.users)
}

func (p *pd) RegisterMR(mem []byte, access verbs.Access) (verbs.MR, error) {
	switch {
	case len(mem) == 0:
		return nil, refuse(syscall.EINVAL, "register no memory")
	case access&^(verbs.LocalWrite|remoteAccess|verbs.RelaxedOrdering) != 0:
		return nil, refuse(syscall.EINVAL, "register memory with unknown rights %#x", uint32(access))
	case access&(verbs.RemoteWrite|verbs.RemoteAtomic) != 0 && access&verbs.LocalWrite == 0:
		return nil, refuse(syscall.EINVAL, "register memory that a peer may change without the right to local writes")
	}
	if err := checkMapping(mem, access&verbs.LocalWrite != 0); err != nil {
		return nil, err
	}
	d := p.dev.d
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := p.dev.allocate(Object{Kind: MR, Size: len(mem)}, p.closed); err != nil {
		return nil, err
	}
	m := &mr{pd: p, mem: mem, addr: uint64(uintptr(unsafe.Pointer(&mem[0]))), access: access}
	m.lkey = unusedKey(d, d.keys, math.MaxUint32)
	d.keys[m.lkey] = m
	m.rkey = unusedKey(d, d.keys, math.MaxUint32)
	d.keys[m.rkey] = m
	p.users++
	return m, nil
}

func (m *mr) Addr() uint64 { return m.addr }
func (m *mr) LKey() uint32 { return m.lkey }
func (m *mr) RKey() uint32 { return m.rkey }

func (m *mr) Close() error {
	d := m.pd.dev.d
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := m.pd.dev.retire(Object{Kind: MR, Size: len(m.mem)}, &m.closed, 0); err != nil {
		return err
	}
	delete(d.keys, m.lkey)
	delete(d.keys, m.rkey)
	m.pd.users--
	m.mem = nil
	return nil
}

// local returns the memory of a work request, valid while the lock is held.
// An empty range needs no key.
func (p *pd) local(b verbs.Buffer, need verbs.Access) ([]byte, bool) {
	if m := p.dev.d.keys[b.LKey]; m != nil && m.pd == p && m.lkey == b.LKey && b.Length > 0 {
		return m.slice(b.Addr, b.Length, need)
	}
	return nil, b.Length == 0
}

// remote is local for a peer's request.
func (p *pd) remote(rkey uint32, addr uint64, length uint32, need verbs.Access) ([]byte, bool) {
	if m := p.dev.d.keys[rkey]; m != nil && m.pd == p && m.rkey == rkey && length > 0 {
		return m.slice(addr, length, need)
	}
	return nil, length == 0
}

func (m *mr) slice(addr uint64, length uint32, need verbs.Access) ([]byte, bool) {
	offset, size := addr-m.addr, uint64(len(m.mem)) // an address below the start wraps far above the end
	if m.access&need != need || offset > size || uint64(length) > size-offset {
		return nil, false
	}
	return m.mem[offset:][:length], true
}

// word views aligned memory so that a peer's atomics are atomic against the
// CPU's own, in this process or another.
func word(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&b[0])) }

// compareSwap returns the value that it found.
func compareSwap(w *atomic.Uint64, compare, swap uint64) uint64 {
	for {
		if found := w.Load(); found != compare || w.CompareAndSwap(compare, swap) {
			return found
		}
	}
}
