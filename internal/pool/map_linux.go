package pool

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// Create maps a new memfd of a fixed size, and returns it for passing to other
// processes. The first allocated bytes have their pages; the rest get theirs
// from Populate. The caller closes the file, which the segment does not need.
func Create(name string, size, allocated int) (*Segment, *os.File, error) {
	return create(name, size, size, allocated)
}

// CreateHead is Create, but maps only the head that has its pages. View reaches the rest.
func CreateHead(name string, size, head int) (*Segment, *os.File, error) {
	return create(name, size, head, head)
}

func create(name string, size, head, allocated int) (segment *Segment, file *os.File, err error) {
	if file, err = sys.NewMemfd(name, size); err != nil {
		return nil, nil, err
	}
	fd := int(file.Fd())
	err = sys.AddSeals(fd, unix.F_SEAL_SEAL)
	// A signal undoes the whole of an fallocate, so a large one might never end.
	const step = 256 << 10
	for at := 0; at < allocated && err == nil; at += step {
		err = os.NewSyscallError("fallocate", retry(func() error { return unix.Fallocate(fd, 0, int64(at), int64(min(step, allocated-at))) }))
	}
	if err == nil {
		segment, err = mapHead(fd, size, head)
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return segment, file, nil
}

// Attach maps a file that another process made with Create. It refuses one
// of another size, and one that its maker could use to make this process fault.
func Attach(f *os.File, size int) (*Segment, error) { return AttachHead(f, size, size) }

// AttachHead is Attach, but maps only the first head bytes.
func AttachHead(f *os.File, size, head int) (*Segment, error) {
	fd := int(f.Fd())
	actual, err := sys.SealedSize(fd)
	if err != nil {
		return nil, err
	}
	if actual != int64(size) {
		return nil, fmt.Errorf("the peer's segment has %d bytes, not %d", actual, size)
	}
	// A hole in huge pages faults when the host has none to spare.
	if inMemory, huge := sys.Backing(fd); huge || !inMemory {
		return nil, errors.New("the peer's segment is not ordinary shared memory")
	}
	return mapHead(fd, size, head)
}

// Private maps size zeroed bytes for this process alone.
func Private(size int) (*Segment, error) { return mapSegment(-1, size) }

func mapSegment(fd, size int) (*Segment, error) {
	mem, err := sys.Map(fd, size, true)
	if err != nil {
		return nil, err
	}
	return &Segment{mem: mem}, nil
}

func unmap(mem []byte) error { return sys.Unmap(mem) }

// OmitFromDumps leaves a mapping out of core dumps.
func OmitFromDumps(mem []byte) { _ = unix.Madvise(mem, unix.MADV_DONTDUMP) }

// Populate gives pages to a page-aligned part of a segment that nobody is
// using, so that a lack of memory is an error now and not a fault later.
func Populate(b []byte) error {
	err := retry(func() error { return unix.Madvise(b, unix.MADV_POPULATE_WRITE) })
	if errors.Is(err, unix.EINVAL) {
		return populateByReading(b)
	}
	return os.NewSyscallError("madvise", err)
}

// populateByReading serves kernels before 5.14: where a store would raise
// SIGBUS, the kernel's own store gives EFAULT.
func populateByReading(b []byte) error {
	zeros, err := os.Open("/dev/zero")
	if err != nil {
		return err
	}
	defer zeros.Close()
	for len(b) > 0 {
		n, err := zeros.Read(b)
		if err != nil {
			return err
		}
		b = b[n:]
	}
	return nil
}

// Discard gives back the pages of a page-aligned part of a segment, in every
// process. The part stays mapped, and reads as zeros.
func Discard(b []byte) error {
	err := unix.Madvise(b, unix.MADV_REMOVE)
	if errors.Is(err, unix.EINVAL) { // private memory
		err = unix.Madvise(b, unix.MADV_DONTNEED)
	}
	return os.NewSyscallError("madvise", err)
}

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
