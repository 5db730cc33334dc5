package region

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
)

// ErrNotPinnable means that the kernel will not pin a mapping of a file. Before
// Linux 6.2 it pins every registration for writing, so it refuses any mapping that
// is shared and read-only. It also refuses files on DAX, which have no page cache.
var ErrNotPinnable = errors.New("the kernel cannot pin a read-only mapping of this file for RDMA, which needs Linux 6.2 and no DAX")

// timestampStep is more than the tick by which the kernel's file times advance.
const timestampStep = 20 * time.Millisecond

// A source is the file behind a mapped region. It tells when the pages that a
// device has pinned have stopped being the file's. The region's mutex guards it.
type source struct {
	file *os.File

	// A truncation takes pages from the file and from every mapping, but not from
	// a device. It also discards the private copies of those pages. So canary is a
	// private mapping of the file's last page, and mark is what was stored in it:
	// once mark is gone, the file has been truncated, however it looks now. canary
	// is nil for a file that cannot be truncated and written again.
	canary []byte
	mark   [16]byte
	marked bool

	// changesShow says that no write can leave the modification time as it was. In
	// a file in memory, a store through a mapping does.
	changesShow bool
	unpinnable  bool
	snapshot    *pool.Segment // a copy of an unpinnable file, for peers to read
	copied      time.Time     // the modification time of what the snapshot holds
}

// changed reports whether what was pinned since the last call of prepare is out of date.
func (s *source) changed() bool {
	if s.marked {
		var found [len(s.mark)]byte
		if _, err := (&Access{Verb: link.Read, Bytes: found[:]}).perform(s.canary); err != nil || found != s.mark {
			return true
		}
	}
	if s.snapshot == nil {
		return false
	}
	info, err := s.file.Stat()
	return err != nil || !info.ModTime().Equal(s.copied)
}

// prepare starts to watch for a truncation. It comes before any pinning, and
// fails if the file is too short for the region.
func (s *source) prepare() error {
	if s.marked || s.canary == nil {
		return nil
	}
	_, err := (&Access{Verb: link.Write, Bytes: s.mark[:]}).perform(s.canary)
	s.marked = err == nil
	return err
}

// reset forgets the old contents. Nothing has them pinned any longer.
func (s *source) reset() (err error) {
	if s.snapshot != nil {
		err = s.snapshot.Close()
	}
	s.marked, s.snapshot = false, nil
	return err
}

// copyOf returns a copy of the file's mapping, which the kernel can pin.
func (s *source) copyOf(mapping []byte) ([]byte, error) {
	if s.snapshot != nil {
		return s.snapshot.Bytes(), nil
	}
	if !s.changesShow {
		return nil, fmt.Errorf("%w; open the file for writing as well, even to map it as ReadOnly", ErrNotPinnable)
	}
	info, err := s.file.Stat()
	if err == nil {
		err = sys.CheckMemory(int64(len(mapping)))
	}
	if err != nil {
		return nil, fmt.Errorf("%w, and it cannot be copied: %w", ErrNotPinnable, err)
	}
	// A write within the tick of the last one leaves the time alone, so it must precede the copy.
	time.Sleep(min(timestampStep-time.Since(info.ModTime()), timestampStep))
	snapshot, err := pool.Private(len(mapping))
	if err != nil {
		return nil, err
	}
	if _, err := (&Access{Verb: link.Read, Bytes: snapshot.Bytes()}).perform(mapping); err != nil {
		return nil, errors.Join(err, snapshot.Close())
	}
	s.snapshot, s.copied = snapshot, info.ModTime()
	return snapshot.Bytes(), nil
}
