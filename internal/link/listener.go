package link

import "net/netip"

// Addrs are the two ends of a link, as TCP would name them.
type Addrs struct {
	Local, Remote netip.AddrPort
}

// A Listener takes the links that dialers have committed to.
type Listener interface {
	// Accepted delivers links, which the receiver then owns. The queue behind
	// it is bounded. One link's failure is reported as an event, never here.
	Accepted() <-chan Accepted
	// Live reports whether dialers can reach the listener now. If not, it is
	// retrying in the background, and the error says why. Changes are events.
	Live() error
	// Close stops listening and resets the links that nobody has taken.
	Close()
}

// Accepted is a new link from a listener.
type Accepted struct {
	Link  Link
	Addrs Addrs
}

// Discard ends a link that no connection has owned. Its peer sees ECONNRESET,
// since a clean end would tell it that its data had been read.
func Discard(l Link) {
	l.Reset()
	l.Free()
}
