// Package link is the contract between a connection and the path that carries
// it. A link is a plain pipe: it lends buffers and waits. The connection above
// it, in package stream, owns the locks, positions, deadlines, loans and closing.
package link

import (
	"fmt"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/wait"
)

// Direction is one half of a link.
type Direction uint8

// The directions.
const (
	Recv Direction = iota
	Send
)

// A Link is a reliable byte stream in each direction. The interface is the whole
// contract: nobody finds a further ability by a type assertion.
//
// A link lives through Bind, traffic, Close (which may be left out), Reset and
// Free, in that order. Only Wait and Reset block, and nothing allocates in the
// steady state.
//
// A failure matches the errno that TCP would give: EPIPE for sending to a peer
// that has closed, ECONNRESET for a peer that ended without closing, ETIMEDOUT
// for one that fell silent, and EPROTO for one that broke the rules.
type Link interface {
	Sender
	Receiver

	// Bind tells the link that a connection now owns it. It comes before any
	// traffic. On the listener's side, it means that the program has accepted the link.
	Bind(Owner)
	// Info describes the link. Any goroutine may call it at any time.
	Info() Info
	// Accepted reports whether the peer's program is known to have accepted the
	// link. It is always true on the listener's side, and with a listener that
	// cannot say. It is cheap, and any goroutine may call it until Reset.
	Accepted() bool
	// SetBuffer bounds how many bytes the link holds in one direction while nobody
	// reads them. The path may round the number. The caller holds no lock.
	SetBuffer(d Direction, bytes int)

	// Wait polls and then parks until Reserve, Peek or Delivery may have
	// something new to say, or until Wake. It may return early. One goroutine
	// at a time waits in each direction.
	Wait(Direction)
	// Wake ends the current Wait in that direction, or else the next one. Any
	// goroutine may call it at any time, also after Free.
	Wake(Direction)

	// Close starts an orderly end: the stream ends after what has been
	// committed, and the peer learns that nobody reads here any more. No other
	// call is in progress, and the caller holds no lock. Afterwards the caller
	// follows Delivery with Wait(Send), for as long as it cares to.
	Close()
	// Delivery reports how far the committed bytes have got since Close.
	Delivery() Delivery
	// Reset ends the link at once, and gives back all that it holds except for
	// mapped memory, so loans stay valid. The peer reads what was delivered, and
	// then gets ECONNRESET unless the end of the stream was delivered too.
	Reset()
	// Free unmaps the link's memory. It is called once, after Reset and the last loan.
	Free()
}

// A Sender is the sending half of a Link. The caller holds Owner.SendLock
// around each call, and may release that lock while it has a buffer on loan.
type Sender interface {
	// Reserve lends room for the stream's next bytes, at most want of them, or
	// returns nil if there is none yet. The room is shorter than want when the
	// path cannot offer that much in one piece now. It holds no bytes of another
	// connection. The loan lasts until Commit.
	Reserve(want int) ([]byte, error)
	// Fill copies p into room that Reserve has lent, as the built-in copy does.
	// A path may know a faster way to copy into its own memory.
	Fill(room, p []byte) int
	// Commit sends the first n bytes of the loan; 0 only ends the loan. With
	// more, the path may hold the bytes back until the next Commit without it,
	// or a Reserve that returns nil.
	Commit(n int, more bool) error
	// CloseWrite ends the stream after what has been committed, and voids any
	// loan. It needs no room.
	CloseWrite() error

	// Put is a shortcut for Reserve, Fill and Commit of the framing's prefix and all of p,
	// for writes so small that a call costs as much as the copy. A shortcut that reports
	// false has done nothing, and says nothing about the link.
	Put(f Framing, p []byte) bool
}

// A Receiver is the receiving half of a Link. The caller holds Owner.RecvLock around
// each call, and may release that lock while it has bytes on loan.
type Receiver interface {
	// Peek lends the stream's next bytes, or returns nil if none has arrived.
	// The bytes of one Commit are never split between Peeks, except by a partial
	// Release. A peer may still change them, so read a length only once. Errors
	// come after all delivered data: io.EOF after the peer's CloseWrite or
	// Close, and otherwise the failure.
	Peek() ([]byte, error)
	// Release consumes the first n bytes that Peek lent, and ends the whole loan.
	// A caller that consumes nothing calls Release(0).
	Release(n int)

	// Get is a shortcut, like Put, for Peek, copy and Release of all that Peek would lend.
	// Those bytes must begin with the framing's prefix, and the n bytes after the prefix must
	// fit in p. Get may first poll for some microseconds, which Wake does not cut short.
	Get(f Framing, p []byte) (n int, ok bool)
}

// A Framing says what precedes the bytes that a shortcut moves. For Unframed that
// is nothing. For any other value it is the little-endian word that Prefix returns.
type Framing byte

// Unframed is the Framing of a plain stream.
const Unframed Framing = 0

// Prefix returns the word that precedes n bytes.
func (f Framing) Prefix(n int) uint64 { return uint64(n)<<8 | uint64(f) }

// Size returns the length of the prefix.
func (f Framing) Size() int {
	if f == Unframed {
		return 0
	}
	return 8
}

// ErrNotAccepted is the failure of a link whose listener closed before its program
// had accepted the link. No program has seen its bytes, so they may be sent again.
var ErrNotAccepted = fmt.Errorf("the listener closed before it accepted the connection: %w", syscall.ECONNRESET)

// An Owner is what a link knows of the connection above it.
type Owner struct {
	// SendLock is held around the calls of Sender. A link whose own timers
	// touch the sender's state takes it too, but never waits while it holds it.
	SendLock *wait.Mutex
	// RecvLock is the same for the calls of Receiver and for Wait(Recv).
	RecvLock *wait.Mutex
	// NotAccepted is called once, from any goroutine, when the link fails with
	// ErrNotAccepted. That may be in Bind or after Close, but not after Reset. It
	// does not block.
	NotAccepted func()
}

// Info describes a link. Only its Device ever changes.
type Info struct {
	// Device names what carries the link, such as "shm" or "mlx5_0".
	Device string
	// Identity is a random number that both ends of this link, and no other,
	// have. It is no secret.
	Identity uint64
	// Fabric is set if the link's device reaches the peer's memory.
	Fabric Fabric
	// StayDirect, if set, keeps the link from moving to TCP.
	StayDirect func()
	// Files is set if the peer is on this host and can be passed a descriptor.
	Files FileCarrier
	// Socket is set if a Unix socket joins the two processes. It runs use on that
	// socket, whose options and credentials use may read.
	Socket func(use func(fd uintptr)) error
	// Stats is set if the link knows its queues. Any goroutine may call it until Free.
	Stats func() Stats
	// Probe is set if the link can report its Delivery before Close too. Any
	// goroutine may call it until Free.
	Probe func() Delivery
	// NoHalfClose is set if the link's protocol cannot end one direction alone.
	// Nobody calls CloseWrite then.
	NoHalfClose bool
}

// Stats is the state of a link at one moment.
type Stats struct {
	SendQueue int // bytes committed that the peer's program has not read
	RecvQueue int // bytes that have arrived and have not been released
	Moves     int // times that the link has moved to another queue pair or socket
}

// SilentAfter is how long a probe may go unanswered before the peer counts as
// silent. With the delay of a timer, Close then waits at most 50 ms.
const SilentAfter = 45 * time.Millisecond

// Delivery is the state of the bytes that were committed before Close. A byte is
// delivered once it has reached the peer's memory, read or not.
type Delivery struct {
	// Pending counts the bytes that have not been delivered.
	Pending int
	// Done means that waiting would change nothing: the end of the stream has
	// been delivered, or the peer has closed, or the link has failed.
	Done bool
	// Err is the failure that kept the Pending bytes from a peer that had not closed.
	Err error
	// Silence is how long the peer's device has left a probe unanswered, or 0.
	// Asking for the Delivery of a link that is not Done sends such a probe. All
	// links to one peer share this knowledge.
	Silence time.Duration
}

// NoShortcuts gives a Link that embeds it a plain Fill, and shortcuts that
// always decline.
type NoShortcuts struct{}

// Fill implements Sender.
func (NoShortcuts) Fill(room, p []byte) int { return copy(room, p) }

// Put implements Sender.
func (NoShortcuts) Put(Framing, []byte) bool { return false }

// Get implements Receiver.
func (NoShortcuts) Get(Framing, []byte) (int, bool) { return 0, false }
