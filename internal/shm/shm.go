// Package shm is the shared-memory path: two processes on one host meet on a
// Unix socket, pass a sealed memfd over it, and from then on exchange records
// through one ring in each direction. docs/wire/shm.md has the formats.
package shm

import (
	"net/netip"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
)

// Device is the name under which shared memory is charged.
const Device = "shm"

// Config is what a Transport needs from its Node.
type Config struct {
	// Users may share memory with this process, besides its own user.
	Users  []uint32
	Report report.Reporter
	// Remotes holds the addresses of the dialers that the Node has accepted. It may be nil.
	Remotes *link.RemoteAddrs
}

// An Address is where a listener is: a Unix socket's name, or else a TCP address.
type Address struct {
	Unix   string
	TCP    netip.AddrPort
	V6Only bool // a listener on :: takes no IPv4
	// ReusePort makes a listener share dialers with the others on its address, as SO_REUSEPORT does.
	ReusePort bool
}

func (a Address) String() string {
	if a.Unix != "" {
		return a.Unix
	}
	return a.TCP.String()
}
