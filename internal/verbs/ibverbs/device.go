//go:build linux && cgo

package ibverbs

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

type device struct {
	context   *C.struct_vl_context
	host      host
	info      verbs.DeviceInfo
	limits    verbs.Limits
	semaphore semaphore

	// C may not hold Go pointers, so events name a CQ by a key that is never reused.
	mu      sync.RWMutex
	cqs     map[C.uintptr_t]*cq
	lastKey C.uintptr_t
}

func openDevice(h host, info verbs.DeviceInfo) (verbs.Device, error) {
	name := C.CString(info.Name)
	defer C.free(unsafe.Pointer(name))
	var context *C.struct_vl_context
	if err := failure("ibv_open_device", C.vl_open(name, &context)); errors.Is(err, fs.ErrPermission) {
		return nil, nodeError(h.node("uverbs*"), "ib_uverbs", err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", info.Name, err)
	}
	d := &device{context: context, host: h, info: info, semaphore: newSemaphore(), cqs: make(map[C.uintptr_t]*cq)}
	if err := d.setUp(); err != nil {
		_ = d.Close()
		return nil, fmt.Errorf("%s: %w", info.Name, err)
	}
	return d, nil
}

func (d *device) setUp() error {
	if err := unix.SetNonblock(int(d.context.async_fd), true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	var attr C.struct_vl_device_attr
	if err := failure("ibv_query_device", C.vl_query_device(d.context, &attr)); err != nil {
		return err
	}
	d.limits = verbs.Limits{
		MaxCQEntries:       int(attr.max_cqe),
		MaxQPRequests:      int(attr.max_qp_wr),
		CompletionVectors:  max(1, int(d.context.num_comp_vectors)),
		ResponderResources: int(attr.max_qp_rd_atom),
		InitiatorDepth:     int(attr.max_qp_init_rd_atom),
		MaxMessage:         math.MaxUint32,
		Atomics:            attr.atomic_cap != 0,
	}
	for i, port := range d.info.Ports {
		port, maxMessage, err := d.queryPort(port.Number)
		if err != nil {
			return err
		}
		d.info.Ports[i] = port
		if maxMessage != 0 {
			d.limits.MaxMessage = min(d.limits.MaxMessage, maxMessage)
		}
	}
	return nil
}

// control makes a call that may sleep in the kernel.
func (d *device) control(verb string, call func() C.int) error {
	d.semaphore.acquire()
	defer d.semaphore.release()
	return failure(verb, call())
}

// destroy is control for an object's end. EIO means that the device was
// removed, and the kernel has destroyed the object itself.
func (d *device) destroy(verb string, call func() C.int) error {
	if err := d.control(verb, call); !errors.Is(err, unix.EIO) {
		return err
	}
	return nil
}

func (d *device) Info() verbs.DeviceInfo {
	info := d.info
	info.Ports = slices.Clone(info.Ports)
	return info
}

func (d *device) Limits() verbs.Limits        { return d.limits }
func (d *device) Counters() map[string]uint64 { return d.host.counters(d.info.Name) }
func (d *device) Subscribe(func()) int        { return int(d.context.async_fd) }

func (d *device) QueryPort(number uint8) (verbs.Port, error) {
	port, _, err := d.queryPort(number)
	return port, err
}

func (d *device) queryPort(number uint8) (port verbs.Port, maxMessage uint32, err error) {
	var attr C.struct_vl_port_attr
	if err := d.control("ibv_query_port", func() C.int { return C.vl_query_port(d.context, C.uint8_t(number), &attr) }); err != nil {
		return port, 0, err
	}
	return verbs.Port{
		Number:    number,
		Active:    attr.state == C.VL_PORT_ACTIVE,
		MTU:       mtuBytes(uint32(attr.active_mtu)),
		Interface: d.host.netdev(d.info.Name, number),
	}, uint32(attr.max_msg_sz), nil
}

func (d *device) NextEvent() (verbs.AsyncEvent, bool, error) {
	raw := C.vl_next_async(d.context)
	if unix.Errno(raw.error) == unix.EAGAIN {
		return verbs.AsyncEvent{}, false, nil
	} else if raw.error != 0 {
		return verbs.AsyncEvent{}, false, failure("ibv_get_async_event", raw.error)
	}
	event := verbs.AsyncEvent{Type: verbs.AsyncType(raw.kind), Port: uint8(raw.port), QP: uint32(raw.qp)}
	if queue := d.findCQ(raw.cq); queue != nil {
		event.CQ = queue
	}
	return event, true, nil
}

func (d *device) Close() error {
	return d.destroy("ibv_close_device", func() C.int { return C.vl_close(d.context) })
}
