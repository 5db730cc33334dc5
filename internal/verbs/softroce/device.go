package softroce

import (
	"os"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// An eventQueue is the state behind a verbs.Source.
type eventQueue[T any] struct {
	fifo[T]
	ready func()
}

func (q *eventQueue[T]) add(event T) {
	q.push(event)
	q.notify()
}

func (q *eventQueue[T]) notify() {
	if q.ready != nil {
		q.ready()
	}
}

// A device is one opening of the driver's device.
type device struct {
	d        *Driver
	events   eventQueue[verbs.AsyncEvent]
	children int
	fatal    bool
	removed  bool
	closed   bool
}

func (dev *device) raise(event verbs.AsyncEvent) {
	if !dev.removed && !dev.closed {
		dev.events.add(event)
	}
}

// allocate counts a new object of this device.
func (dev *device) allocate(o Object, parentClosed bool) error {
	switch {
	case dev.closed || parentClosed:
		return os.ErrClosed
	case dev.fatal || dev.removed:
		return refuse(syscall.EIO, "allocate a %v: the device has failed or is gone", o.Kind)
	}
	if err := dev.d.hooks.Allocate(o); err != nil {
		return err
	}
	dev.children++
	return nil
}

// retire closes an object of this device, unless it is closed or in use.
func (dev *device) retire(o Object, closed *bool, users int) error {
	switch {
	case *closed:
		return os.ErrClosed
	case users > 0:
		return refuse(syscall.EBUSY, "close a %v that %d objects still use", o.Kind, users)
	}
	*closed = true
	dev.d.hooks.Release(o)
	if o.Kind != Device {
		dev.children--
	}
	return nil
}

func (dev *device) Subscribe(ready func()) int {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	dev.events.ready = ready
	return -1
}

func (dev *device) NextEvent() (verbs.AsyncEvent, bool, error) {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	switch {
	case dev.closed:
		return verbs.AsyncEvent{}, false, os.ErrClosed
	case dev.events.len() > 0:
		return dev.events.pop(), true, nil
	case dev.fatal && dev.removed:
		return verbs.AsyncEvent{}, false, refuse(syscall.EIO, "the device is gone")
	}
	return verbs.AsyncEvent{}, false, nil
}

func (dev *device) Info() verbs.DeviceInfo {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	return dev.d.info()
}

func (dev *device) Limits() verbs.Limits { return dev.d.profile.limits() }

func (dev *device) Counters() map[string]uint64 { return dev.d.Counters() }

func (dev *device) QueryPort(number uint8) (verbs.Port, error) {
	dev.d.mu.Lock()
	defer dev.d.mu.Unlock()
	switch {
	case dev.closed:
		return verbs.Port{}, os.ErrClosed
	case dev.removed:
		return verbs.Port{}, refuse(syscall.EIO, "the device is gone")
	case number != portNumber:
		return verbs.Port{}, refuse(syscall.EINVAL, "no port %d", number)
	}
	return dev.d.port(), nil
}

func (dev *device) Close() error {
	dev.d.mu.Lock()
	defer dev.d.unlock()
	if err := dev.retire(Object{Kind: Device}, &dev.closed, dev.children); err != nil {
		return err
	}
	delete(dev.d.devices, dev)
	dev.d.opened(-1)
	return nil
}
