package verbs

// QPConfig describes a queue pair. Each request has one buffer.
type QPConfig struct {
	CQ        CQ // for both queues
	SendDepth int
	RecvDepth int
	Inline    int // bytes
}

// A QP is a reliable-connection queue pair.
type QP interface {
	Number() uint32
	// Inline is the inline size granted, which may differ from the one asked.
	Inline() int
	// ECE returns the options that the QP offers or, after SetECE and a Modify,
	// has agreed to.
	ECE() ECE
	// SetECE takes the options of the peer, for the next Modify.
	SetECE(peer ECE) error
	Modify(attr *QPAttr) error
	// PostSend posts requests in order, in one call of the device and without
	// allocating, and returns how many it took. A full queue is ENOMEM. A slot
	// is free again once its completion, or a later one, has been polled.
	PostSend(requests []SendRequest) (int, error)
	// PostRecv is PostSend for the receive queue.
	PostRecv(requests []RecvRequest) (int, error)
	// Close destroys the QP. Its completions may or may not stay in the CQ.
	Close() error
}

// ECE (enhanced connection establishment) is a vendor's options that two
// adapters negotiate as they connect. The zero value is none.
type ECE struct{ Vendor, Options uint32 }

// Opcode is the operation of a send request, numbered as ibv_wr_opcode.
type Opcode uint32

// The operations.
const (
	Write          Opcode = 0
	WriteImmediate Opcode = 1 // a WRITE that also completes one of the peer's receives; not on iWARP
	Send           Opcode = 2
	Read           Opcode = 4
	CompareSwap    Opcode = 5
	FetchAdd       Opcode = 6
)

// SendFlags modify a send request, with the bits of ibv_send_flags.
type SendFlags uint32

// The flags.
const (
	Fence    SendFlags = 1 // start only after earlier READs and atomics
	Signaled SendFlags = 2 // complete on success too
	Inline   SendFlags = 8 // copy the bytes before PostSend returns
)

// A Buffer is a range of registered memory, for inline requests too.
type Buffer struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// A SendRequest is one operation on the send queue. An atomic stores the old
// value in Local, 8 bytes in host order.
type SendRequest struct {
	ID         uint64
	Local      Buffer
	Opcode     Opcode
	Flags      SendFlags
	RemoteAddr uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
	Immediate  uint32 // of a WriteImmediate; it travels big-endian
	// Unhurried lets a driver hold the request for a moment, to send it with
	// those of other QPs. Adapters gain nothing by that, and ignore it.
	Unhurried bool
}

// A RecvRequest offers a buffer to one incoming SEND. A WRITE WITH IMMEDIATE
// uses the request up too, and leaves its buffer alone.
type RecvRequest struct {
	ID    uint64
	Local Buffer
}

// QPState is numbered as ibv_qp_state.
type QPState uint32

// The states.
const (
	StateReset QPState = 0
	StateInit  QPState = 1
	StateRTR   QPState = 2
	StateRTS   QPState = 3
	StateError QPState = 6
)

// AttrMask says which fields of a QPAttr hold, with the bits of ibv_qp_attr_mask.
type AttrMask uint32

// The fields.
const (
	AttrState              AttrMask = 1 << 0
	AttrAccess             AttrMask = 1 << 3
	AttrPKeyIndex          AttrMask = 1 << 4
	AttrPort               AttrMask = 1 << 5
	AttrPath               AttrMask = 1 << 7
	AttrPathMTU            AttrMask = 1 << 8
	AttrAckTimeout         AttrMask = 1 << 9
	AttrRetryCount         AttrMask = 1 << 10
	AttrRNRRetryCount      AttrMask = 1 << 11
	AttrRecvPSN            AttrMask = 1 << 12
	AttrInitiatorDepth     AttrMask = 1 << 13
	AttrRNRTimer           AttrMask = 1 << 15
	AttrSendPSN            AttrMask = 1 << 16
	AttrResponderResources AttrMask = 1 << 17
	AttrPeerQP             AttrMask = 1 << 20
)

// QPAttr is a change to a queue pair. ID.QPAttr gives the one for each step
// of connecting.
type QPAttr struct {
	Mask               AttrMask
	State              QPState
	Access             Access
	PKeyIndex          uint16
	Port               uint8
	Path               Path
	PathMTU            int   // bytes
	AckTimeout         uint8 // 4.096 µs << AckTimeout; 0 is no timer
	RetryCount         uint8
	RNRRetryCount      uint8 // 7 is unlimited
	RNRTimer           uint8 // a code: 1 is 10 µs, 31 is 492 ms, 0 is 655 ms
	RecvPSN            uint32
	SendPSN            uint32
	InitiatorDepth     uint8
	ResponderResources uint8
	PeerQP             uint32
}

// A Path is the way to the peer's port, as ibv_ah_attr.
type Path struct {
	GID            [16]byte
	FlowLabel      uint32
	SourceGIDIndex uint8
	HopLimit       uint8
	TrafficClass   uint8
	LID            uint16
	ServiceLevel   uint8
	SourcePathBits uint8
	StaticRate     uint8
	Global         bool
	Port           uint8
}
