package ibverbs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

type cm struct {
	host host
	list lister
	// Destroying an id can wait for the network, so it has a semaphore of its own.
	calls, destroys semaphore

	// closing is held shared for each command, so that none is written to a
	// descriptor that has been closed and reused.
	closing sync.RWMutex
	fd      int // -1 once closed

	// The kernel reuses its numbers at once, so events name an id by a uid that is never reused.
	mu      sync.Mutex
	ids     map[uint64]*id
	lastUID uint64

	namesMu sync.Mutex
	names   map[identity]string // keyed without the name
}

func openCM(h host, list lister) (verbs.CM, error) {
	path := h.node("rdma_cm")
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	for err == unix.EINTR {
		fd, err = unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		if _, cause := h.usable(list); cause != nil {
			return nil, cause
		}
		return nil, nodeError(path, "rdma_ucm", err)
	}
	return &cm{
		host: h, list: list, calls: newSemaphore(), destroys: newSemaphore(), fd: fd,
		ids: make(map[uint64]*id), names: make(map[identity]string),
	}, nil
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

// send writes one command, and unpins l, which may be nil.
func send[T any](c *cm, name string, cmd command, body T, l *pinned) error {
	message := struct {
		header header
		body   T
	}{header{command: cmd, in: uint16(unsafe.Sizeof(body))}, body}
	if l != nil {
		message.header.out = l.size
		defer l.pinner.Unpin()
	}
	return c.write(name, unsafe.Slice((*byte)(unsafe.Pointer(&message)), unsafe.Sizeof(message)))
}

func (c *cm) write(name string, message []byte) error {
	c.closing.RLock()
	defer c.closing.RUnlock()
	if c.fd < 0 {
		return os.ErrClosed
	}
	_, err := unix.Write(c.fd, message)
	for err == unix.EINTR {
		_, err = unix.Write(c.fd, message)
	}
	// Binding has an EACCES of its own, for a port below 1024.
	if err == unix.EACCES && name != "rdma_bind_addr" {
		return fmt.Errorf("%w: %w: the kernel refuses a process whose credentials have changed; start it as its final user",
			verbs.ErrNoPermission, os.NewSyscallError(name, err))
	}
	return os.NewSyscallError(name, err)
}

func (c *cm) Subscribe(func()) int {
	c.closing.RLock()
	defer c.closing.RUnlock()
	return c.fd
}

func (c *cm) newID() *id {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastUID++
	i := &id{cm: c, uid: c.lastUID}
	c.ids[i.uid] = i
	return i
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
	i := c.newID()
	var l pinned
	number := new(uint32)
	if err := send(c, "rdma_create_id", cmdCreateID, createID{uid: i.uid, response: pin(&l, number), portSpace: portSpaceTCP}, &l); err != nil {
		c.forget(i)
		return nil, err
	}
	i.number = *number
	return i, nil
}

func (c *cm) NextEvent() (verbs.CMEvent, bool, error) {
	for raw := new(eventResp); ; {
		var l pinned
		if err := send(c, "rdma_get_cm_event", cmdGetEvent, pin(&l, raw), &l); errors.Is(err, unix.EAGAIN) {
			return verbs.CMEvent{}, false, nil
		} else if err != nil {
			return verbs.CMEvent{}, false, err
		}
		event := verbs.CMEvent{Type: raw.event, Status: int(raw.status), Params: raw.param.decode()}
		owner := c.find(raw.uid)
		if raw.event == verbs.ConnectRequest {
			requested := c.newID()
			requested.number = raw.id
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

// deviceName finds a device by the kernel's index or, on an old system, by its
// GUID. The index comes first since functions of one adapter can share a GUID.
func (c *cm) deviceName(guid uint64, index int32) (string, error) {
	c.namesMu.Lock()
	defer c.namesMu.Unlock()
	key := identity{guid: guid, index: index}
	if name, ok := c.names[key]; ok && unix.Access(c.host.class("infiniband", name), unix.F_OK) == nil {
		return name, nil
	}
	known, err := c.list()
	if err != nil {
		return "", err
	}
	for _, device := range known {
		if byIndex := index >= 0 && device.index >= 0; byIndex && device.index == index || !byIndex && device.guid == guid {
			c.names[key] = device.name
			return device.name, nil
		}
	}
	// The route leads to a device that the library does not list: say why.
	candidates, _ := c.host.survey(c.list)
	for _, device := range candidates {
		if device.info.GUID == guid && device.err != nil {
			return "", device.err
		}
	}
	return "", fmt.Errorf("%w with GUID %016x: %w", verbs.ErrNoDevice, guid, unix.ENODEV)
}

func (c *cm) Close() error {
	c.closing.Lock()
	defer c.closing.Unlock()
	if c.fd < 0 {
		return os.ErrClosed
	}
	fd := c.fd
	c.fd = -1
	return os.NewSyscallError("close", unix.Close(fd))
}
