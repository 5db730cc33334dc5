package rdma

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// Memory is mapped memory that is pinned for a time. It may be unpinned and freed
// in any order, and more than once.
type Memory struct {
	Bytes []byte

	device     *Device
	addr       uint64
	lkey, rkey uint32
	revoked    atomic.Bool

	mu      sync.Mutex
	segment *pool.Segment // nil if the mapping is somebody else's
	mr      verbs.MR
	pinned  int64
	window  bool // counted in windowBytes
	charges [2]*quota.Charge
}

// Key returns what a peer needs in order to address the memory.
func (m *Memory) Key() link.Key { return link.Key{Addr: m.addr, RKey: m.rkey} }

// Buffer describes n pinned bytes to the device.
func (m *Memory) Buffer(offset, n int) verbs.Buffer {
	return verbs.Buffer{Addr: m.addr + uint64(offset), Length: uint32(n), LKey: m.lkey}
}

// mapMemory maps size fresh bytes, if the process keeps its reserve of memory.
func (d *Device) mapMemory(size int) (m *Memory, err error) {
	err = d.engine.config.Spend(sys.MappingCost(size), func() error {
		segment, err := pool.Private(size)
		if err == nil {
			m = &Memory{device: d, Bytes: segment.Bytes(), segment: segment}
		}
		return err
	})
	return m, err
}

// newMemory maps size fresh bytes, and pins the first of them.
func (d *Device) newMemory(payer *quota.Group, size, pinned int, access verbs.Access) (*Memory, error) {
	m, err := d.mapMemory(size)
	if err != nil {
		return nil, err
	}
	if err := m.pin(payer, pinned, access); err != nil {
		m.free()
		return nil, err
	}
	return m, nil
}

// pin registers the first n bytes. After a failure the caller calls unpin.
func (m *Memory) pin(payer *quota.Group, n int, access verbs.Access) (err error) {
	d, page := m.device, int64(os.Getpagesize())
	size := (int64(n) + page - 1) / page * page
	if m.charges[0], err = payer.Charge(d.Name, quota.MR, 1); err != nil {
		return err
	}
	if m.charges[1], err = payer.Charge(d.Name, quota.PinnedBytes, size); err != nil {
		return err
	}
	mr, err := d.pd.RegisterMR(m.Bytes[:n], access)
	if err != nil {
		return fmt.Errorf("cannot pin %s on %s: %w", units.Bytes(size), d.Name, d.explain(err, quota.MR, size))
	}
	m.mr, m.pinned, m.addr, m.lkey, m.rkey = mr, size, mr.Addr(), mr.LKey(), mr.RKey()
	d.pinned.Add(size)
	return nil
}

func (m *Memory) unpin() {
	_ = m.revoke() // only a dead device refuses, and that touches nothing
}

func (m *Memory) revoke() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.revoked.Store(true)
	if m.mr != nil {
		err = m.mr.Close()
		m.mr = nil
		m.device.pinned.Add(-m.pinned)
		if m.window {
			windowBytes.Add(-m.pinned)
		}
	}
	for i, charge := range m.charges {
		charge.Release()
		m.charges[i] = nil
	}
	return err
}

func (m *Memory) free() {
	m.unpin()
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.segment.Close() // unmapping a whole mapping does not fail
}

// Register pins a user's mapping for all connections of the device, and charges
// the Node. The device revokes it on going away, if Deregister has not.
func (d *Device) Register(mem []byte, access verbs.Access) (*Memory, error) {
	if !d.hold() {
		return nil, fmt.Errorf("cannot register memory: %s is gone: %w", d.Name, syscall.ENODEV)
	}
	defer d.users.Done()
	m := &Memory{device: d, Bytes: mem}
	if err := m.pin(d.engine.config.Quota, len(mem), access); err != nil {
		m.unpin()
		return nil, err
	}
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	d.registrations[m] = struct{}{}
	return m, nil
}

// Deregister undoes Device.Register.
func (m *Memory) Deregister() error {
	err := m.revoke()
	e := m.device.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(m.device.registrations, m)
	return err
}

// PinnedOn reports whether d may use the memory.
func (m *Memory) PinnedOn(d *Device) bool { return m.device == d && !m.revoked.Load() }

func (d *Device) memlockLimit() (limit int64, limited bool) {
	if limit := d.engine.config.Memlock; limit > 0 || d.info.UserSpace {
		return limit, limit > 0
	}
	return MemlockLimit()
}

func (d *Device) processPinned() int64 { return max(kernelPinned(), d.pinned.Load()) }

// explain names the limit behind the errno with which the kernel refused one
// more r, of size bytes.
func (d *Device) explain(err error, r quota.Resource, size int64) error {
	if d.info.UserSpace {
		return err
	}
	pins := r == quota.MR || r == quota.CQ || r == quota.QP
	if pins && errors.Is(err, syscall.ENOMEM) || r == quota.MR && errors.Is(err, syscall.EPERM) {
		limit, limited := MemlockLimit()
		if pinned := d.processPinned(); limited && pinned+size+memlockSlack > limit {
			return unavailable(report.Memlock,
				"memlock limit is %s and %s is pinned; raise it with ulimit -l or LimitMEMLOCK=: %w",
				units.Bytes(limit), units.Bytes(pinned), err)
		}
	}
	return cgroup.Explain(err, d.Name, r)
}

// memlockSlack covers what an adapter pins for its queues, and what others
// have unpinned since the refusal.
const memlockSlack = 4 << 20
