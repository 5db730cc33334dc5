//go:build linux && cgo

package ibverbs

/*
#cgo noescape vl_poll
#cgo nocallback vl_poll
#cgo nocallback vl_arm
#cgo nocallback vl_next_notification
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// A device may send two events for one Arm. So that those cannot pile up, Watch
// empties the channel after every emptyEvery events.
const emptyEvery = 64

type channel struct {
	device *device
	handle *C.struct_vl_comp_channel
	file   *os.File // a duplicate of the library's descriptor, in Go's netpoller
	conn   syscall.RawConn

	queues      atomic.Int64 // that have ever been made on the channel
	interrupted atomic.Bool
}

func (d *device) CreateCompChannel() (verbs.CompChannel, error) {
	var handle *C.struct_vl_comp_channel
	if err := d.control("ibv_create_comp_channel", func() C.int { return C.vl_create_channel(d.context, &handle) }); err != nil {
		return nil, err
	}
	c := &channel{device: d, handle: handle}
	if err := c.register(); err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("poll a completion channel: %w", err)
	}
	return c, nil
}

func (c *channel) register() error {
	if err := unix.SetNonblock(int(c.handle.fd), true); err != nil {
		return err
	}
	fd, err := unix.FcntlInt(uintptr(c.handle.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	c.file = os.NewFile(uintptr(fd), "completion channel")
	if c.conn, err = c.file.SyscallConn(); err != nil {
		return err
	}
	return c.file.SetReadDeadline(time.Time{}) // fails if the netpoller refused the descriptor
}

// Watch stays inside one RawConn.Read, since each call of that forgets the netpoller's
// earlier edges. With one CQ it then reads a single event and waits again: every
// event says the same, and the next one makes a new edge.
func (c *channel) Watch(notified func(verbs.CQ) bool) (failed error) {
	var events uint
	err := c.conn.Read(func(uintptr) (done bool) {
		for !c.interrupted.Load() {
			event := C.vl_next_notification(C.uintptr_t(uintptr(unsafe.Pointer(c.handle))))
			if unix.Errno(event.error) == unix.EAGAIN {
				return false
			} else if event.error != 0 {
				failed = failure("ibv_get_cq_event", event.error)
				return true
			}
			if queue := c.device.findCQ(event.cq); queue != nil && !notified(queue) {
				return true
			}
			if events++; c.queues.Load() == 1 && events%emptyEvery != 0 {
				return false
			}
		}
		return false
	})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return os.ErrClosed
	}
	return errors.Join(failed, err)
}

func (c *channel) Interrupt() {
	c.interrupted.Store(true)
	_ = c.file.SetReadDeadline(time.Unix(1, 0))
}

func (c *channel) Close() error {
	if c.file != nil {
		c.file.Close()
	}
	return c.device.destroy("ibv_destroy_comp_channel", func() C.int { return C.vl_destroy_channel(c.handle) })
}

type cq struct {
	device *device
	handle *C.struct_vl_cq
	key    C.uintptr_t

	// polling is set for erdma, whose provider frees a QP without the lock under
	// which a poll looks it up. It keeps Poll and the QP's Close apart.
	polling *sync.Mutex

	resizing sync.Mutex
	size     atomic.Int32 // stored under resizing, loaded by Size
}

func (d *device) CreateCQ(size int, notify verbs.CompChannel, vector int) (verbs.CQ, error) {
	c, ok := notify.(*channel)
	if !ok || c.device != d || size < 1 || size > math.MaxInt32 {
		return nil, os.NewSyscallError("ibv_create_cq", unix.EINVAL)
	}
	d.mu.Lock()
	d.lastKey++
	key := d.lastKey
	d.mu.Unlock()

	var handle *C.struct_vl_cq
	err := d.control("ibv_create_cq", func() C.int {
		return C.vl_create_cq(d.context, C.int(size), key, c.handle, C.int(vector), &handle)
	})
	if err != nil {
		return nil, err
	}
	c.queues.Add(1)
	q := &cq{device: d, handle: handle, key: key}
	if d.info.Driver == "erdma" {
		q.polling = new(sync.Mutex)
	}
	// The provider may report more, but bnxt_re needs the surplus for itself.
	q.size.Store(int32(size))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cqs[key] = q
	return q, nil
}

func (d *device) findCQ(key C.uintptr_t) *cq {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.cqs[key]
}

func (q *cq) Size() int { return int(q.size.Load()) }

// Resize goes only to providers that are known to leave the queue intact if the
// kernel refuses: mlx5 and Soft-RoCE. Broadcom's frees the live ring, and the next
// poll crashes. EOPNOTSUPP and ENOSYS also match errors.ErrUnsupported.
func (q *cq) Resize(size int) error {
	if info := q.device.info; !info.IsMLX5() && (info.Driver != "" || info.Transport != verbs.RoCE) {
		return fmt.Errorf("resize a CQ on %s: %w", info.Name, errors.ErrUnsupported)
	}
	if size < 1 || size > math.MaxInt32 {
		return os.NewSyscallError("ibv_resize_cq", unix.EINVAL)
	}
	q.resizing.Lock()
	defer q.resizing.Unlock()
	err := q.device.control("ibv_resize_cq", func() C.int { return C.vl_resize_cq(q.handle, C.int(size)) })
	if err == nil {
		q.size.Store(int32(size))
	}
	return err
}

func (q *cq) address() C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(q.handle))) }

func (q *cq) Poll(into []verbs.Completion) (int, error) {
	if q.polling != nil {
		q.polling.Lock()
		defer q.polling.Unlock()
	}
	result := C.vl_poll(q.address(), (*C.vl_completion)(unsafe.Pointer(unsafe.SliceData(into))), C.int(len(into)))
	return int(result.count), failure("ibv_poll_cq", result.error)
}

func (q *cq) Arm() error { return failure("ibv_req_notify_cq", C.vl_arm(q.address())) }

func (q *cq) Close() error {
	err := q.device.destroy("ibv_destroy_cq", func() C.int { return C.vl_destroy_cq(q.handle) })
	if err == nil {
		q.device.mu.Lock()
		defer q.device.mu.Unlock()
		delete(q.device.cqs, q.key)
	}
	return err
}
