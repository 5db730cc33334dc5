//go:build cgo

package ibverbs

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

type cm struct {
	host host
	list lister
	// Destroying an id can wait for the network, as can a connect, so each has a
	// semaphore of its own.
	calls, destroys, connects semaphore

	file     *cmFile
	failures eventQueue // of connects in the background

	// The kernel reuses its numbers at once, so events name an id by a uid that is never reused.
	mu      sync.Mutex
	ids     map[uint64]*id
	lastUID uint64

	namesMu sync.Mutex
	names   map[identity]knownDevice // keyed without the name
}

type knownDevice struct {
	name  string
	iwarp bool
}

func openCM(h host, list lister) (verbs.CM, error) {
	path := h.node("rdma_cm")
	fd, err := openNode(path)
	if err != nil {
		if _, cause := h.usable(list); cause != nil {
			return nil, cause
		}
		return nil, nodeError(path, "rdma_ucm", err)
	}
	c := &cm{
		host: h, list: list, calls: newSemaphore(), destroys: newSemaphore(), connects: make(semaphore, maxConnects),
		ids: make(map[uint64]*id), names: make(map[identity]knownDevice),
	}
	if c.file, err = newCMFile(path, fd, c.numbers); err != nil {
		return nil, err
	}
	if c.failures.eventfd, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK|unix.EFD_SEMAPHORE); err != nil {
		return nil, errors.Join(os.NewSyscallError("eventfd", err), c.file.close())
	}
	if err := c.file.watch(c.failures.eventfd); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// pinned holds memory whose address travels inside a command as a number, where
// the runtime cannot see it. It cannot move until the command has been written.
type pinned struct {
	pinner runtime.Pinner
	size   uint16 // of the response
}

func pin[T any](l *pinned, p *T) uint64 {
	l.pinner.Pin(p)
	l.size = uint16(unsafe.Sizeof(*p))
	return uint64(uintptr(unsafe.Pointer(p)))
}

// encode returns the message for a command, which p pins as well.
func encode[T any](cmd command, body T, p *pinned) []byte {
	message := &struct {
		header header
		body   T
	}{header{command: cmd, in: uint16(unsafe.Sizeof(body)), out: p.size}, body}
	p.pinner.Pin(message)
	return unsafe.Slice((*byte)(unsafe.Pointer(message)), unsafe.Sizeof(*message))
}

// send writes one command, and unpins p, which may be nil.
func send[T any](c *cm, name string, cmd command, body T, p *pinned) error {
	if p == nil {
		p = new(pinned)
	}
	defer p.pinner.Unpin()
	err := c.file.write(encode(cmd, body, p), nil)
	if errno, ok := err.(unix.Errno); ok { //nolint:errorlint // other errors already say what failed
		return os.NewSyscallError(name, errno)
	}
	return err
}

func (c *cm) Subscribe(func()) int { return c.file.epoll }

// unnumbered is the number of an ID that the kernel has not made yet.
const unnumbered = math.MaxUint32

func (c *cm) newID(number uint32) *id {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastUID++
	i := &id{cm: c, uid: c.lastUID, number: number}
	c.ids[i.uid] = i
	return i
}

func (c *cm) numbers() (all []uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, i := range c.ids {
		all = append(all, i.number)
	}
	return all
}

func (c *cm) find(uid uint64) *id {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ids[uid]
}

func (c *cm) forget(i *id) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ids, i.uid)
}

func (c *cm) CreateID() (verbs.ID, error) {
	c.calls.acquire()
	defer c.calls.release()
	i := c.newID(unnumbered)
	var l pinned
	// The kernel stores the number during the command, so no reopening can miss the ID.
	if err := send(c, "rdma_create_id", cmdCreateID, createID{uid: i.uid, response: pin(&l, &i.number), portSpace: portSpaceTCP}, &l); err != nil {
		c.forget(i)
		return nil, err
	}
	return i, nil
}

func (c *cm) NextEvent() (verbs.CMEvent, bool, error) {
	if event, ok := c.failures.next(); ok {
		return event, true, nil
	}
	for raw := new(eventResp); ; {
		var l pinned
		if err := send(c, "rdma_get_cm_event", cmdGetEvent, pin(&l, raw), &l); errors.Is(err, unix.EAGAIN) {
			return verbs.CMEvent{}, false, nil
		} else if err != nil {
			return verbs.CMEvent{}, false, err
		}
		event := verbs.CMEvent{Type: raw.event, Status: int(raw.status), Params: raw.param.decode()}
		event.Params.ECE = verbs.ECE(raw.ece)
		owner := c.find(raw.uid)
		if raw.event == verbs.ConnectRequest {
			requested := c.newID(raw.id)
			c.file.adopt(raw.id)
			if owner == nil {
				_ = requested.Close() // which rejects it
				continue
			}
			event.ID, event.Listener = requested, owner
			return event, true, nil
		}
		if owner != nil {
			event.ID = owner
			return event, true, nil
		}
	}
}

// device finds a device by the kernel's index or, on an old system, by its
// GUID. The index comes first since functions of one adapter can share a GUID.
func (c *cm) device(guid uint64, index int32) (knownDevice, error) {
	c.namesMu.Lock()
	defer c.namesMu.Unlock()
	key := identity{guid: guid, index: index}
	if d, ok := c.names[key]; ok && unix.Access(c.host.class("infiniband", d.name), unix.F_OK) == nil {
		return d, nil
	}
	known, err := c.list()
	if err != nil {
		return knownDevice{}, err
	}
	for _, device := range known {
		if byIndex := index >= 0 && device.index >= 0; byIndex && device.index == index || !byIndex && device.guid == guid {
			c.names[key] = knownDevice{device.name, c.host.describe(device.name).Transport == verbs.IWARP}
			return c.names[key], nil
		}
	}
	// The route leads to a device that the library does not list: say why.
	candidates, _ := c.host.survey(c.list)
	for _, device := range candidates {
		if device.info.GUID == guid && device.err != nil {
			return knownDevice{}, device.err
		}
	}
	return knownDevice{}, fmt.Errorf("%w with GUID %016x: %w", verbs.ErrNoDevice, guid, unix.ENODEV)
}

func (c *cm) Close() error {
	c.mu.Lock()
	ids := slices.Collect(maps.Values(c.ids))
	c.mu.Unlock()
	for _, i := range ids {
		i.cancelConnect()
	}
	c.failures.close()
	return c.file.close()
}
