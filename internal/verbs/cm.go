package verbs

import (
	"net/netip"
	"syscall"
	"time"
)

// A CM is a channel to the RDMA connection manager, in the TCP port space.
type CM interface {
	Source
	CreateID() (ID, error)
	// NextEvent copies and acknowledges one event. ok is false if none waits.
	NextEvent() (event CMEvent, ok bool, err error)
	Close() error
}

// An ID is the connection manager's socket. It never touches a QP: its owner
// applies QPAttr at each step. No method waits for the peer.
//
//	dial:   ResolveAddr, AddrResolved, ResolveRoute, RouteResolved, QP to INIT, Connect,
//	        ConnectResponse, QP to INIT, RTR and RTS, Establish
//	listen: Bind, Listen, ConnectRequest, QP to INIT, RTR and RTS, Accept, Established
//
// On iWARP the dialer gets Established in place of ConnectResponse, with its QP
// in RTS already, and does not call Establish.
//
// After Close, calls fail with os.ErrClosed.
type ID interface {
	// SetTOS sets the traffic class, before ResolveRoute or Listen. Even 0
	// overrides the host's default.
	SetTOS(tos uint8) error
	// SetAckTimeout sets the code of QPAttr.AckTimeout, before ResolveRoute
	// or Accept. A requested ID does not inherit its listener's.
	SetAckTimeout(code uint8) error
	// Bind takes an address; port 0 picks one. 0.0.0.0 is every IPv4 address,
	// and :: every address, or with v6only every IPv6 one. A port that is
	// taken gives EADDRINUSE.
	Bind(local netip.AddrPort, v6only bool) error
	Listen(backlog int) error
	// ResolveAddr finds the device for remote. local may be the zero value.
	ResolveAddr(local, remote netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	// Route says where the ID is, as far as that is settled.
	Route() (Route, error)
	// QPAttr returns the change that takes this connection's QP to state.
	QPAttr(state QPState) (QPAttr, error)
	Connect(params ConnParams) error
	Accept(params ConnParams) error
	// Establish answers a ConnectResponse, and so commits the dialer.
	Establish() error
	Reject(private []byte) error
	// Notify passes on a CommEstablished event, in case the RTU was lost.
	Notify() error
	// Disconnect starts a disconnection or answers one. It flushes nothing.
	Disconnect() error
	Close() error
}

// A Route says which device an ID is on, and between which addresses.
type Route struct {
	Device        string // empty for a wildcard listener
	Port          uint8
	Local, Remote netip.AddrPort
}

// The most private data that every transport carries. It may arrive padded
// with zeros.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// ConnParams are one side's terms. In an event, the two depths are already
// swapped to the receiver's view. Some iWARP drivers leave them 0.
type ConnParams struct {
	QP                 uint32
	ResponderResources uint8
	InitiatorDepth     uint8
	RetryCount         uint8 // the dialer's configures both QPs
	RNRRetryCount      uint8 // configures the peer's QP
	ECE                ECE
	Private            []byte
}

// A CMEvent is news about an ID, which may have been closed meanwhile.
type CMEvent struct {
	Type CMType
	// ID is new in a ConnectRequest, and the receiver must close it.
	ID       ID
	Listener ID // of a ConnectRequest
	// Status is a negated errno or, for Rejected, a reason.
	Status int
	Params ConnParams
}

// CMType is numbered as rdma_cm_event_type.
type CMType uint32

// The types.
const (
	AddrResolved    CMType = 0
	AddrError       CMType = 1
	RouteResolved   CMType = 2
	RouteError      CMType = 3
	ConnectRequest  CMType = 4
	ConnectResponse CMType = 5
	ConnectError    CMType = 6
	Unreachable     CMType = 7
	Rejected        CMType = 8
	Established     CMType = 9
	Disconnected    CMType = 10
	DeviceRemoval   CMType = 11
	AddrChange      CMType = 14
	TimewaitExit    CMType = 15
)

// StatusProcessGone is the Status of a Disconnected event from a driver that knows
// that the peer's process has ended.
const StatusProcessGone = -int(syscall.ESRCH)

// Reasons in the Status of a Rejected event.
const (
	RejectTimeout     = 4
	RejectNoListener  = 8
	RejectStale       = 10
	RejectBadGID      = 12
	RejectBadMTU      = 26
	RejectApplication = 28
)
