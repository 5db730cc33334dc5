package link

import (
	"context"
	"errors"
	"os"

	"github.com/verbline/verbline/internal/wait"
)

// A FileCarrier passes files to a peer on this host.
// Its methods need no lock.
type FileCarrier interface {
	// SendFile passes a copy of f. At most one may be waiting at the peer.
	SendFile(f *os.File) error
	// ReceiveFile takes the file that the peer sent, without waiting: the peer
	// says in the stream that it has sent one.
	ReceiveFile() (*os.File, error)
}

// MaxControl is the most bytes in a control message.
const MaxControl = 64

// A Fabric reaches the peer's memory through a link's device. Its methods need
// no lock, are safe for concurrent use, and fail once the link has closed.
type Fabric interface {
	// SendControl sends up to MaxControl bytes beside the stream. Control messages
	// are reliable and ordered, and a stream that nobody reads does not hold them up.
	SendControl(ctx context.Context, message []byte) error
	// ReceiveControl waits for the next control message and copies it to into.
	ReceiveControl(ctx context.Context, into *[MaxControl]byte) (int, error)

	// Domain returns the link's device. Links on one opening of a device
	// return equal values.
	Domain() Domain
	// Start queues an operation, and never blocks. Operations start as the device
	// has room, in order unless the link has several rails. The caller bounds how many
	// are outstanding.
	// Unless Start fails, op.Done is called exactly once, within a bounded
	// time of the link's failure or Reset at the latest. Until then the link
	// owns op and its local memory.
	Start(op *Operation) error
	// Withdraw reports true if the device is not using op's local memory, and now
	// never will. op.Done is still called, perhaps only once a paused link has moved.
	Withdraw(op *Operation) bool

	// Spin polls for completions until ready reports true or w gives up, and
	// returns which. A caller that then blocks does so between Park and Unpark,
	// which has completions dispatched as they come.
	Spin(w *wait.Waiter, ready func() bool) bool
	Park()
	Unpark()
}

// A Domain is where memory is registered, once for all links on a device.
type Domain interface {
	// Register pins mem, which is a mapping, and charges the Node for it.
	Register(mem []byte, rights Rights) (Registration, error)
	// Atomics reports whether the device has fetch-add and compare-swap.
	Atomics() bool
}

// Rights say what a registration allows, beyond being the source of a write.
type Rights uint8

// The rights.
const (
	Sink      Rights = 1 << iota // the destination of a read or an atomic's result
	PeerRead                     // peers may read
	PeerWrite                    // peers may write, and use atomics
)

// A Registration is pinned memory. A Domain whose device goes away revokes its
// registrations itself.
type Registration interface {
	// Key is what a peer needs in order to address the memory.
	Key() Key
	// Close revokes the key. The device does not touch the memory afterwards.
	Close() error
}

// A Key addresses the first byte of a peer's registration.
type Key struct {
	Addr uint64
	RKey uint32
}

// Errors of operations on a link that has moved to another queue pair.
var (
	// ErrOutcomeUnknown ends a write or an atomic that was in flight. It has taken
	// effect in full, in part or not at all, and will take no more.
	ErrOutcomeUnknown = errors.New("the connection moved to another link while the operation was in flight, so its outcome is unknown")
	// ErrAtomicsUnavailable ends an atomic, with no effect.
	ErrAtomicsUnavailable = errors.New("atomic operations are unavailable until the connection returns to the owner's RDMA device")
)

// Verb is what an Operation does.
type Verb uint8

// The verbs. An atomic stores the old value in the 8 local bytes.
const (
	Read Verb = iota + 1
	Write
	FetchAdd
	CompareSwap
)

// An Operation is one access to a peer's memory, of at most 1 GiB.
type Operation struct {
	Verb         Verb
	Local        Registration
	LocalOffset  uint64
	Remote       Key
	RemoteOffset uint64
	Length       uint32
	Operand      uint64 // what FetchAdd adds, or CompareSwap expects
	Swap         uint64
	// Attachment, unless it is 0, is the same for operations only if their Remote names
	// the same registration. A link that has moved then translates the key only once.
	Attachment uint64
	// Repeatable lets a write be sent again after a move, since nobody looks at its
	// target before it has ended.
	Repeatable bool
	// Done takes the outcome on a goroutine of the path. It must not block or
	// call the link.
	Done func(error)
	// Posted, if set, is called under the same rules once the whole operation is on
	// the send queue. The peer then sees a write before any bytes committed later.
	// A link that can resume calls it only for an Announced write.
	Posted func()
	// Announced says that bytes committed after Posted tell the peer of this write. After
	// a move, the link repeats the write ahead of those bytes, unless they had arrived.
	// Such a write is never withdrawn.
	Announced bool
	// Follower is for the link's own use. It is 0, or the stream position that the peer
	// reaches with the first byte that was posted behind an Announced write.
	Follower uint64
}
