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
	// connection moved to another link. It may have taken effect in full, in part or
	// not at all, and takes none after the call has returned. The Channel stays usable.
	ErrOutcomeUnknown = link.ErrOutcomeUnknown
	// ErrAtomicsUnavailable means that an atomic was not performed, because the
	// connection has moved away from the RDMA device on which the owner granted it.
	ErrAtomicsUnavailable = link.ErrAtomicsUnavailable
)

// Rights say what the holder of a Handle may do.
type Rights uint8

// The rights.
const (
	ReadOnly  = Rights(region.ReadOnly)  // read
	ReadWrite = Rights(region.ReadWrite) // read, write, and use atomics
)

// A Handle names a Region. Its owner sends it in a message, and the receiver
// passes it to [Channel.Attach]. It is a secret: whoever has it, and a Channel to
// the Region's Node, has its rights to the whole Region. A [Lease] has a handle
// too, for its range and its Channel alone.
type Handle []byte

// A Region is memory that peers read and write with no call by its owner's code.
// It belongs to a Node, counts towards the Node's shared bytes, and is
// registered with an RDMA device once for each kind of use, however many peers
// there are. Its methods are safe for concurrent use.
//
// The garbage collector cannot see who uses the memory, so only Close frees it.
type Region struct {
	inner  *region.Region
	disown func()
}

// NewRegion allocates size zeroed bytes outside the Go heap. rights is the most
// that its handles may grant; the owner can write to it in any case. It gets huge
// pages where the host allows them for shared memory.
func (n *Node) NewRegion(size int, rights Rights) (*Region, error) {
	return n.ownRegion(n.regions.New(size, region.Rights(rights), n.Quota()))
}

// MapRegion makes a Region of the whole of f, which the caller may then close.
// rights is the most that its handles may grant. It needs Linux.
//
// The mapping is writable only if f is open for writing and lives in memory: a
// memfd, or a file on tmpfs or hugetlbfs. Any other file must be ReadOnly, and a
// store to its Bytes is a fault.
//
// Peers on shm map f themselves if it is a memfd that can be sealed against
// shrinking. MapRegion adds that seal, and the first such read-only peer makes
// the file's mode 0400. For any other file, a goroutine of the Node serves them.
//
// On rdma the device pins the file's pages. Peers see writes to those pages, but
// truncating the file, as os.WriteFile and cp do, gives it new ones. An Attach
// after that sees the new contents. A Remote from before reads the old contents
// for about 200 ms more, and then fails with [ErrRevoked]. Do not punch holes in
// the file, which also replaces pages and is not noticed.
//
// Before Linux 6.2 the kernel cannot pin a read-only mapping. Peers on rdma then
// read a copy in memory, and any write to the file counts as a truncation. A file
// that lives in memory is not copied, and must be open for writing or sealed.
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

// Bytes returns the Region's memory, which is valid until Close, even past
// Revoke and Node.Close. It must not hold Go pointers.
func (r *Region) Bytes() []byte { return r.inner.Bytes() }

// Handle returns the handle that grants rights. It serves any number of peers.
func (r *Region) Handle(rights Rights) (Handle, error) { return r.inner.Handle(region.Rights(rights)) }

// Revoke ends every holder's access, for good; Node.Close does the same. A later
// use of the Region by a peer is an error, which on rdma may cost that peer's
// connection.
//
// On shm revocation is cooperative: a write that is under way may still land,
// and a process that does not use this library keeps its mapping. The pages are
// never used for another Region.
func (r *Region) Revoke() error { return r.inner.Revoke() }

// Close revokes the Region and frees its memory, as soon as no operation of a
// Remote is using it as a local buffer. Later calls do nothing.
func (r *Region) Close() error {
	defer r.disown()
	return r.inner.Close()
}
