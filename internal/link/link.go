// Package link is the contract between a connection and the path that carries
// it. A path lends buffers and waits; deadlines, closing and the errors of
// package net are written once, above it.
package link

import "net/netip"

// Direction is one half of a link.
type Direction uint8

// The directions.
const (
	Recv Direction = iota
	Send
)

// A Link is a reliable byte stream in each direction.
//
// The caller holds Guard(Send) around Reserve, Commit, CloseWrite and
// Wait(Send), and Guard(Recv) around Peek, Release and Wait(Recv). It may let
// go of a guard while it has a buffer on loan. Only Wait and Close block, and
// nothing allocates in the steady state.
//
// Failures match the errno that TCP would give: EPIPE for sending to a peer
// that has closed, ECONNRESET for one that ended without closing, ETIMEDOUT
// for one that fell silent, EPROTO for one that broke the rules.
type Link interface {
	// Guard returns a direction's lock. The path may try it for housekeeping.
	Guard(Direction) *Guard
	// Identity is a random number that both ends of this link, and no other,
	// return. It is no secret.
	Identity() uint64

	// Reserve lends room for the stream's next bytes, at most want of them,
	// or returns nil if there is none yet. The room is shorter than want when
	// the path cannot offer that much in one piece now. It holds no bytes of
	// another connection. The loan lasts until Commit.
	Reserve(want int) ([]byte, error)
	// Commit sends the first n bytes of the loan; 0 only ends the loan. With
	// more, the path may hold them back until the next Commit without it, or
	// a Reserve that returns nil.
	Commit(n int, more bool) error
	// CloseWrite ends the stream after what has been committed, and voids any
	// loan. It needs no room.
	CloseWrite() error

	// Peek lends the stream's next bytes, or returns nil if none has arrived.
	// The bytes of one Commit are never split between Peeks, except by a
	// partial Release. A peer may still change them: read a length once.
	// Errors come after all delivered data: io.EOF after the peer's
	// CloseWrite or Close, and otherwise the failure.
	Peek() ([]byte, error)
	// Release consumes the first n bytes that Peek lent, and ends their loan.
	Release(n int)

	// Wait spins and then parks until Reserve or Peek may have something new
	// to say, or until Wake. It may return early.
	Wait(Direction)
	// Wake ends the current Wait in that direction, or else the next one. Any
	// goroutine may call it at any time, also after Free.
	Wake(Direction)

	// Close ends the link, and reports a failure to deliver what had been
	// committed. It takes a bounded time. The caller holds both guards, and
	// afterwards calls only Wake and Free. Loans stay mapped.
	Close() error
	// Free unmaps the link's memory, once, after Close and the last loan.
	Free()
}

// Addrs are the two ends of a link, as TCP would name them.
type Addrs struct {
	Local, Remote netip.AddrPort
}

// A Listener takes the links that dialers have committed to.
type Listener interface {
	// Accepted delivers links, which the receiver then owns. The queue behind
	// it is bounded. One link's failure is reported as an Event, never here.
	Accepted() <-chan Accepted
	// Live reports whether dialers can reach the listener now. If not, it is
	// retrying in the background, and the error says why. Changes are Events.
	Live() error
	// Close stops listening and resets the links that nobody has taken.
	Close()
}

// Accepted is a new link from a listener.
type Accepted struct {
	Link  Link
	Addrs Addrs
}
