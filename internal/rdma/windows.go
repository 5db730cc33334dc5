package rdma

import (
	"sync/atomic"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// NewMemory maps size fresh bytes, pins the first of them and charges the tenant.
// It is for Session.Prepare. Teardown unpins the memory, and Free unmaps it.
func (ep *Endpoint) NewMemory(size, pinned int, access verbs.Access) (*Memory, error) {
	m, err := ep.device.newMemory(ep.tenant, size, pinned, access)
	if err == nil {
		ep.Lock()
		defer ep.Unlock()
		ep.mappings[m] = ep
	}
	return m, err
}

// background runs work on another goroutine, unless the endpoint has stopped.
func (ep *Endpoint) background(work func()) {
	if ep.fault == nil {
		ep.tasks.Go(func() { ep.engine.throttled(work) })
	}
}

// Background runs work on another goroutine without the lock, and then done with
// it. work makes slow calls of the driver. Neither runs if the endpoint has stopped.
func (ep *Endpoint) Background(work, done func()) {
	ep.background(func() {
		work()
		ep.Lock()
		defer ep.Unlock()
		done()
		ep.session.Progress()
	})
}

// PinWindow pins more memory for a busy connection, in the background because
// pinning is slow. It then calls done under the lock, with nil if a limit refused.
func (ep *Endpoint) PinWindow(size int, access verbs.Access, done func(*Memory)) {
	var m *Memory
	ep.Background(func() { m = ep.device.newWindow(ep.tenant, size, access) }, func() {
		if m != nil {
			ep.mappings[m] = ep
			ep.counts.grown++
		} else {
			ep.counts.notGrown++
		}
		done(m)
	})
}

// MapBuffer maps memory that is not pinned, in the background. It then calls done
// under the lock, with nil if the process is short of memory.
func (ep *Endpoint) MapBuffer(size int, done func(*Memory)) {
	var m *Memory
	ep.Background(func() { m, _ = ep.device.mapMemory(size) }, func() {
		if m != nil {
			ep.mappings[m] = ep
		}
		done(m)
	})
}

// DropWindow unpins m in the background, and unless keepMapped also unmaps it.
// m may be nil. Once the endpoint has stopped, teardown does the work.
func (ep *Endpoint) DropWindow(m *Memory, keepMapped bool) {
	switch {
	case m == nil, ep.fault != nil && keepMapped:
		return
	case ep.finished:
		m.free()
		delete(ep.mappings, m)
	case ep.fault != nil:
		ep.dropped = append(ep.dropped, m)
	}
	ep.background(func() {
		if keepMapped {
			m.unpin()
			return
		}
		m.free()
		ep.Lock()
		defer ep.Unlock()
		delete(ep.mappings, m)
	})
}

// windowBytes is what windows and staging rings pin under the memlock limit,
// which like this count belongs to the whole process.
var windowBytes atomic.Int64

// newWindow returns a pinned ring, or nil: failing to grow is harmless.
func (d *Device) newWindow(payer *quota.Group, size int, access verbs.Access) *Memory {
	limit, limited := d.memlockLimit()
	if limited && !mayGrow(int64(size), windowBytes.Add(int64(size)), d.processPinned(), limit) {
		windowBytes.Add(-int64(size))
		return nil
	}
	// A completion announces each write to a ring, and the same bytes are written
	// again only after they were read, so the order of the writes does not matter.
	m, err := d.newMemory(payer, size, size, access|verbs.RelaxedOrdering)
	if err == nil {
		m.window = limited
	} else if limited {
		windowBytes.Add(-int64(size))
	}
	return m
}

// mayGrow keeps busy connections from using up what new ones need: windows, the
// new one included, get a third of the memlock limit, and never its last eighth.
func mayGrow(size, windows, pinned, limit int64) bool {
	return windows <= limit/3 && pinned+size <= limit-limit/8
}
