// Package report holds the words in which a path tells its Node why it could not
// be used, and what has happened to it. The root package gives them to users.
package report

import "errors"

// A Reason says in one word why a path was not used. The words are public:
// they label statistics.
type Reason string

// The reasons.
const (
	NoListener   Reason = "no_listener" // nobody serves the address on this path
	NotLocal     Reason = "not_local"   // the address is not on this host
	OtherUser    Reason = "other_user"  // the peer's user may not share memory
	NoLibrary    Reason = "no_library"
	NoProvider   Reason = "no_provider"
	NoDevice     Reason = "no_device"
	NoPermission Reason = "no_permission"
	NoRoute      Reason = "no_route" // the route leaves by an interface without RDMA
	PortDown     Reason = "port_down"
	Timeout      Reason = "timeout"
	Incompatible Reason = "incompatible" // the peer speaks another protocol, version or MTU
	Refused      Reason = "refused"      // the listener turned this connection away
	Quota        Reason = "quota"
	Memlock      Reason = "memlock"
	Resources    Reason = "resources" // out of descriptors, mappings or memory
	InUse        Reason = "in_use"    // a listener's name or port is taken
	Unsupported  Reason = "unsupported"
	Failed       Reason = "failed" // anything else
)

// Reasons lists every Reason, for metrics that start at zero.
var Reasons = []Reason{
	NoListener, NotLocal, OtherUser, NoLibrary, NoProvider, NoDevice, NoPermission, NoRoute, PortDown,
	Timeout, Incompatible, Refused, Quota, Memlock, Resources, InUse, Unsupported, Failed,
}

// Unavailable is the error of a path that could not connect or listen.
type Unavailable struct {
	Reason Reason
	Err    error // names the cause and the remedy
}

func (u *Unavailable) Error() string { return u.Err.Error() }
func (u *Unavailable) Unwrap() error { return u.Err }

// ReasonOf returns the reason that err carries, or Failed.
func ReasonOf(err error) Reason {
	if u, ok := errors.AsType[*Unavailable](err); ok {
		return u.Reason
	}
	return Failed
}

// A Kind says what an Event is about. The words are public.
type Kind string

// The kinds.
const (
	EventFallback      Kind = "fallback"
	EventDeviceUp      Kind = "device_up"
	EventDeviceDown    Kind = "device_down"
	EventPortUp        Kind = "port_up"
	EventPortDown      Kind = "port_down"
	EventFabric        Kind = "fabric" // any other news from a device, unknown types too
	EventConnFailed    Kind = "conn_failed"
	EventConnSuspended Kind = "conn_suspended"
	EventConnMoved     Kind = "conn_moved"
	EventRefused       Kind = "refused" // a listener turned a connection away
	EventListenerUp    Kind = "listener_up"
	EventListenerDown  Kind = "listener_down"
)

// Kinds lists every Kind, for metrics that start at zero.
var Kinds = []Kind{
	EventFallback, EventDeviceUp, EventDeviceDown, EventPortUp, EventPortDown,
	EventFabric, EventConnFailed, EventRefused, EventListenerUp, EventListenerDown,
	EventConnSuspended, EventConnMoved,
}

// An Event is a path's news for the user. Fields that do not apply are zero.
type Event struct {
	Kind   Kind
	Device string
	Port   uint8
	Addr   string // the peer's address, or the listener's own
	Detail string
	Err    error
}

// A Reporter takes events. It never blocks and runs no user code.
type Reporter func(Event)
