// Package verbs declares RDMA verbs and the connection manager in terms that
// suit any device. Its subpackages are the drivers.
//
// Every method is safe for concurrent use, except that an object must not be
// used during or after its Close. Objects are closed before those they were
// made from. Refusals wrap the errno that the kernel would give.
package verbs

import (
	"errors"
	"net/netip"
)

// What may be missing on a host. A driver wraps one of these in an error that
// names the remedy.
var (
	ErrNoLibrary    = errors.New("no RDMA library")
	ErrNoProvider   = errors.New("no RDMA provider")
	ErrNoDevice     = errors.New("no RDMA device")
	ErrNoPermission = errors.New("no permission to use RDMA")
)

// A Driver gives access to a family of devices.
type Driver interface {
	// Devices lists the devices present now, and opens none. With no usable
	// device, the error wraps one of the ErrNo values.
	Devices() ([]DeviceInfo, error)
	// Open opens a device. It costs one hca_handle; a cgroup refuses with EAGAIN.
	Open(name string) (Device, error)
	// OpenCM opens a channel to the connection manager.
	OpenCM() (CM, error)
}

// Transport is the protocol family of a device.
type Transport uint8

// The transports.
const (
	InfiniBand Transport = iota + 1
	RoCE
	IWARP
)

// DeviceInfo is what is known of a device without opening it.
type DeviceInfo struct {
	Name      string
	GUID      uint64
	Transport Transport
	// UserSpace marks a device that runs in this process: neither the memlock
	// limit nor the rdma cgroup applies to it.
	UserSpace bool
	// Addr is the one address of a UserSpace device.
	Addr netip.Addr
	// Driver names the kernel driver of the adapter, such as "mlx5_core". It is
	// empty for a device that is not hardware.
	Driver string
	// HostHasIWARP says that this or another device of the host speaks iWARP, even
	// one that the process cannot use. The kernel's wildcard listeners reach it.
	HostHasIWARP bool
	Ports        []Port
}

// Port is the state of one port.
type Port struct {
	Number    uint8
	Active    bool
	MTU       int    // the active path MTU in bytes
	Interface string // the network interface, if there is one
}

// Limits are a device's maxima and abilities.
type Limits struct {
	MaxCQEntries       int
	MaxQPRequests      int // work requests in one queue
	CompletionVectors  int
	ResponderResources int    // READs and atomics that a QP accepts at once
	InitiatorDepth     int    // READs and atomics that a QP issues at once
	MaxMessage         uint32 // bytes in one work request
	Atomics            bool
}

// A Source has events that can be fetched without blocking, so that one
// goroutine can serve any number of them.
type Source interface {
	// Subscribe returns a descriptor that is readable while an event waits. A
	// source without one returns -1, and instead calls ready after it queues
	// each event. ready must not block or call the driver. Events may already
	// be waiting when Subscribe returns.
	Subscribe(ready func()) (fd int)
}

// A Device is an open adapter.
type Device interface {
	Source
	Info() DeviceInfo
	Limits() Limits
	// QueryPort reads the state of a port afresh.
	QueryPort(number uint8) (Port, error)
	// Counters returns the device's retransmission and error counters by name.
	Counters() map[string]uint64
	AllocPD() (PD, error)
	CreateCompChannel() (CompChannel, error)
	// CreateCQ makes a queue of at least size entries that notifies channel.
	CreateCQ(size int, channel CompChannel, vector int) (CQ, error)
	// NextEvent copies and acknowledges one asynchronous event. ok is false
	// if none waits. An error means that the device is gone.
	NextEvent() (event AsyncEvent, ok bool, err error)
	Close() error
}

// Access is a set of rights to memory, with the bits of ibv_access_flags.
type Access uint32

// The rights. RemoteWrite and RemoteAtomic need LocalWrite.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic

	// RelaxedOrdering lets the adapter reorder its accesses to the memory, if it
	// can. A completion still follows all earlier data, but WRITEs to the same
	// bytes may land in either order.
	RelaxedOrdering Access = 1 << 20
)

// A PD is a protection domain: a key made in it works on each of its QPs.
type PD interface {
	// RegisterMR pins mem, which must be a mapping and never the Go heap. Work
	// requests address it by its virtual address.
	RegisterMR(mem []byte, access Access) (MR, error)
	// CreateQP makes a reliable-connection queue pair in the RESET state. It
	// fails with EINVAL if the device refuses the inline size.
	CreateQP(config QPConfig) (QP, error)
	Close() error
}

// An MR is registered memory.
type MR interface {
	Addr() uint64
	LKey() uint32
	RKey() uint32
	// Close revokes the keys. The device does not touch the memory afterwards.
	Close() error
}
