package verbline

import (
	"os"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
)

// Errors of remote access. Test for them with errors.Is.
var (
	// ErrRevoked means that a Region has been revoked or closed, that a Lease has
	// ended, or that the peer never had it.
	ErrRevoked = region.ErrRevoked
	// ErrReadOnly means that a handle, Region or file does not allow writing.
	ErrReadOnly = region.ErrReadOnly
	// ErrOutOfRange means that an access does not lie within its Region.
	ErrOutOfRange = region.ErrOutOfRange
	// ErrOutcomeUnknown means that a write or an atomic was in flight when its RDMA
	// connection had to resume after an outage. It may have taken effect in full, in
	// part or not at all, but it has no further effect once the call has returned. The
	// Channel stays usable.
	ErrOutcomeUnknown = link.ErrOutcomeUnknown
	// ErrAtomicsUnavailable means that an atomic was not performed, because the
	// connection has moved away from the RDMA device on which the owner granted it.
	ErrAtomicsUnavailable = link.ErrAtomicsUnavailable
)

// Rights say what the holder of a Handle may do.
type Rights uint8

// These are the rights that a Handle can grant.
const (
	ReadOnly  = Rights(region.ReadOnly)  // read
	ReadWrite = Rights(region.ReadWrite) // read, write, and use atomics
)

// A Handle names a Region. Its owner sends it in a message, and the receiver
// passes it to [Channel.Attach]. It is a secret: whoever has it, and a Channel to
// the Region's Node, has its rights to the whole Region. A [Lease] has a handle
// too, for its range and its Channel alone.
type Handle []byte

// A Region is memory that a process, its owner, offers to peers. They read and write
// it through a [Remote], with no call by the owner's code. A Region belongs to a Node,
// and counts towards that Node's limit on shared bytes. Its cost on an RDMA device
// does not grow with the number of peers. Its methods are safe for concurrent use.
//
// The garbage collector cannot see who uses the memory, so only Close frees it.
type Region struct {
	inner  *region.Region
	disown func()
}

// NewRegion allocates size zeroed bytes outside the Go heap. The Region's handles can
// grant at most the given rights, but its owner can always write to it. It uses huge
// pages if the host allows them for shared memory.
func (n *Node) NewRegion(size int, rights Rights) (*Region, error) {
	return n.ownRegion(n.regions.New(size, region.Rights(rights), n.Quota()))
}

// MapRegion makes a Region of the whole of f, which the caller may then close. The
// Region's handles can grant at most the given rights. MapRegion needs Linux.
//
// The Region is writable only if f is open for writing and lives in memory, as a memfd
// or a file on tmpfs or hugetlbfs does. For any other file, rights must be ReadOnly,
// and writing to the Region's Bytes crashes the program.
//
// If f is a memfd that allows sealing, peers on shared memory map it themselves.
// MapRegion then seals it against shrinking, and its mode becomes 0400 when the first
// read-only peer attaches. For any other file, a goroutine of the Node serves those
// peers' requests.
//
// On RDMA, the adapter holds on to the file's pages, and peers see writes to those
// pages. Truncating the file, as os.WriteFile and cp do, gives it new pages. A peer
// that attaches afterwards sees the new contents. A Remote that was attached before
// reads the old contents for about 200 ms, and then fails with [ErrRevoked]. Do not
// punch holes in the file: that also replaces pages, and goes unnoticed.
//
// Before Linux 6.2, an adapter cannot use a read-only mapping. Peers on RDMA then read
// a copy in memory, and any write to the file counts as a truncation. A file that
// lives in memory is not copied, so it must be open for writing or sealed against
// writing.
func (n *Node) MapRegion(f *os.File, rights Rights) (*Region, error) {
	return n.ownRegion(n.regions.Map(f, region.Rights(rights), n.Quota()))
}

func (n *Node) ownRegion(inner *region.Region, err error) (*Region, error) {
	if err != nil {
		return nil, err
	}
	disown, err := n.own(n.mapped, retirement{inner})
	if err != nil {
		_ = inner.Close()
		return nil, err
	}
	return &Region{inner, disown}, nil
}

// retirement is what closing a Node does to a Region: the memory stays.
type retirement struct{ region *region.Region }

func (r retirement) Close() error { return r.region.Retire() }

// Bytes returns the Region's memory. It stays valid until Close, even after Revoke or
// Node.Close. Do not store Go pointers in it.
func (r *Region) Bytes() []byte { return r.inner.Bytes() }

// Handle returns a handle that grants the given rights to the Region. Any number of
// peers can use the same handle.
func (r *Region) Handle(rights Rights) (Handle, error) { return r.inner.Handle(region.Rights(rights)) }

// Revoke permanently ends every peer's access, as Node.Close also does. A peer that
// uses the Region afterwards gets an error, and on RDMA it may lose its connection.
//
// On shared memory, revocation relies on the peer. A write that is under way may still
// land, and a process that bypasses this package keeps its mapping. For that reason
// the pages are never used for another Region.
func (r *Region) Revoke() error { return r.inner.Revoke() }

// Close revokes the Region and frees its memory, as soon as no operation of a
// Remote is using it as a local buffer. Later calls do nothing.
func (r *Region) Close() error {
	defer r.disown()
	return r.inner.Close()
}
