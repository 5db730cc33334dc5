package softroce

import "net/netip"

// A Carrier moves datagrams for one device. Outside tests it is a UDP socket.
type Carrier interface {
	// Route returns the largest path MTU towards an address, or why it is out of reach.
	Route(to netip.Addr) (mtu int, err error)
	// Reserve queues a datagram, which the caller fills in before its next
	// call, and says which IPv4 identification it will have.
	Reserve(to netip.Addr, tos uint8, size int) (packet []byte, id uint16)
	// Flush sends what is queued without waiting, and counts the datagrams
	// that it could not send.
	Flush() (failed int)
	// Serve passes incoming datagrams to deliver until Close. Each batch is
	// valid only during the call.
	Serve(deliver func([]Datagram))
	Close()
}

// CarrierInfo describes a Carrier.
type CarrierInfo struct {
	Interface string
	MTU       int  // the largest path MTU
	Buffer    int  // bytes that the kernel holds for the device, overhead included
	KnowsID   bool // Datagram.ID is the real IPv4 identification, not a guess
}

// A Datagram is an incoming UDP payload.
type Datagram struct {
	From netip.AddrPort
	ID   uint16
	Data []byte
	// Bounced marks an ICMP "port unreachable" for From. Data is then the
	// start of the packet that this device sent there.
	Bounced bool
}
