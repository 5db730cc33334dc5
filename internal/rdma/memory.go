package rdma

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/units"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// An area is mapped memory that is pinned for a time. Its methods may be called
// in any order and more than once.
type area struct {
	device     *device
	mem        []byte
	addr       uint64
	lkey, rkey uint32

	mu      sync.Mutex
	segment *pool.Segment // nil if the mapping is somebody else's
	mr      verbs.MR
	pinned  int64
	window  bool // counted in windowBytes
	charges [2]*quota.Charge
}

func (a *area) buffer(offset, n int) verbs.Buffer {
	return verbs.Buffer{Addr: a.addr + uint64(offset), Length: uint32(n), LKey: a.lkey}
}

// newArea maps size fresh bytes, and pins the first of them.
func (d *device) newArea(payer *quota.Group, size, pinned int, access verbs.Access) (*area, error) {
	segment, err := pool.Private(size)
	if err != nil {
		return nil, err
	}
	a := &area{device: d, mem: segment.Bytes(), segment: segment}
	if err := a.pin(payer, pinned, access); err != nil {
		a.free()
		return nil, err
	}
	return a, nil
}

// pin registers the first n bytes. After a failure the caller calls unpin.
func (a *area) pin(payer *quota.Group, n int, access verbs.Access) (err error) {
	d, page := a.device, int64(os.Getpagesize())
	size := (int64(n) + page - 1) / page * page
	if a.charges[0], err = payer.Charge(d.name, quota.MR, 1); err != nil {
		return err
	}
	if a.charges[1], err = payer.Charge(d.name, quota.PinnedBytes, size); err != nil {
		return err
	}
	mr, err := d.pd.RegisterMR(a.mem[:n], access)
	if err != nil {
		return fmt.Errorf("cannot pin %s on %s: %w", units.Bytes(size), d.name, d.explain(err, quota.MR, size))
	}
	a.mr, a.pinned, a.addr, a.lkey, a.rkey = mr, size, mr.Addr(), mr.LKey(), mr.RKey()
	d.pinned.Add(size)
	return nil
}

func (a *area) unpin() {
	_ = a.revoke() // only a dead device refuses, and that touches nothing
}

func (a *area) revoke() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.mr != nil {
		err = a.mr.Close()
		a.mr = nil
		a.device.pinned.Add(-a.pinned)
		if a.window {
			windowBytes.Add(-a.pinned)
		}
	}
	for i, charge := range a.charges {
		charge.Release()
		a.charges[i] = nil
	}
	return err
}

func (a *area) free() {
	a.unpin()
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = a.segment.Close() // unmapping a whole mapping does not fail
}

// windowBytes is what windows and staging rings pin under the memlock limit,
// which like this count belongs to the whole process.
var windowBytes atomic.Int64

// newWindow returns a pinned ring, or nil: failing to grow is harmless.
func (d *device) newWindow(payer *quota.Group, size int, access verbs.Access) *area {
	limit, limited := d.memlockLimit()
	if limited && !mayGrow(int64(size), windowBytes.Add(int64(size)), d.processPinned(), limit) {
		windowBytes.Add(-int64(size))
		return nil
	}
	a, err := d.newArea(payer, size, size, access)
	if err == nil {
		a.window = limited
	} else if limited {
		windowBytes.Add(-int64(size))
	}
	return a
}

// mayGrow keeps busy connections from using up what new ones need: windows, the
// new one included, get a third of the memlock limit, and never its last eighth.
func mayGrow(size, windows, pinned, limit int64) bool {
	return windows <= limit/3 && pinned+size <= limit-limit/8
}

func (d *device) memlockLimit() (limit int64, limited bool) {
	if d.info.UserSpace {
		return 0, false
	}
	return MemlockLimit()
}

func (d *device) processPinned() int64 { return max(kernelPinned(), d.pinned.Load()) }

// explain names the limit behind the errno with which the kernel refused one
// more r, of size bytes.
func (d *device) explain(err error, r quota.Resource, size int64) error {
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
	return cgroup.Explain(err, d.name, r)
}

// memlockSlack covers what an adapter pins for its queues, and what others
// have unpinned since the refusal.
const memlockSlack = maxWindow
