package region

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
)

const fileName = "verbline-region"

// allocate maps a new memfd and gives it its pages. If peers may only read, the
// file is sealed against every writer but this mapping.
func allocate(size int, rights Rights) (memory, error) {
	const worthChecking = 8 << 20
	if size >= worthChecking {
		if err := sys.CheckMemory(int64(size)); err != nil {
			return memory{}, err
		}
	}
	file, err := sys.NewMemfd(fileName, size)
	if err != nil {
		return memory{}, err
	}
	fd := int(file.Fd())
	mem, err := mapDescriptor(fd, size, true)
	if err != nil {
		return memory{}, errors.Join(err, file.Close())
	}
	mem.file = file
	adviseHugePages(mem.bytes)
	err = pool.Populate(mem.bytes)
	if rights == ReadOnly {
		_ = sys.AddSeals(fd, unix.F_SEAL_FUTURE_WRITE) // before Linux 5.1, only the file mode that share sets protects it
	}
	if err = errors.Join(err, sys.AddSeals(fd, unix.F_SEAL_SEAL)); err != nil {
		return memory{}, errors.Join(err, mem.close())
	}
	return mem, nil
}

func mapFile(f *os.File, size int, rights Rights) (memory, error) {
	own, err := duplicate(f)
	if err != nil {
		return memory{}, err
	}
	fd := int(own.Fd())
	mode, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	// A device that writes to a disk file's pages would bypass the kernel's writeback.
	inMemory, _ := sys.Backing(fd)
	writable := inMemory && mode&unix.O_ACCMODE == unix.O_RDWR && sys.Seals(fd)&(unix.F_SEAL_WRITE|unix.F_SEAL_FUTURE_WRITE) == 0
	if rights == ReadWrite && !writable {
		_ = own.Close()
		return memory{}, fmt.Errorf("%w: ReadWrite needs a memfd, or a file on tmpfs or hugetlbfs, that is open for reading and writing; "+
			"map %q as ReadOnly", ErrReadOnly, f.Name())
	}
	mem, err := mapDescriptor(fd, size, writable)
	if errors.Is(err, unix.EPERM) && !writable {
		// Before Linux 6.7, a write seal refuses any descriptor that could write.
		if reader := share(own, ReadOnly); reader != nil {
			mem, err = mapDescriptor(int(reader.Fd()), size, false)
			_ = reader.Close()
		}
	}
	if err != nil {
		return memory{}, errors.Join(err, own.Close())
	}
	if sys.Seals(fd)&unix.F_SEAL_SHRINK != 0 || sys.AddSeals(fd, unix.F_SEAL_SHRINK) == nil {
		mem.file = own
	} else {
		defer own.Close()
	}
	if mem.source, err = openSource(own, size, mem.file == nil); err != nil {
		return memory{}, errors.Join(err, mem.close())
	}
	return mem, nil
}

// openSource makes the source of a region of size bytes. It does not keep f.
func openSource(f *os.File, size int, mayShrink bool) (*source, error) {
	own, err := duplicate(f)
	if err != nil {
		return nil, err
	}
	fd := int(own.Fd())
	inMemory, huge := sys.Backing(fd)
	s := &source{file: own, changesShow: !inMemory || sys.Seals(fd)&unix.F_SEAL_WRITE != 0}
	// A canary in hugetlbfs would take a huge page, and write(2) cannot fill such a file again.
	if !mayShrink || huge {
		return s, nil
	}
	_, _ = rand.Read(s.mark[:]) // never fails
	page := os.Getpagesize()
	if s.canary, err = unix.Mmap(fd, int64((size-1)/page*page), page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE); err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), own.Close())
	}
	return s, nil
}

func (s *source) close() error {
	err := errors.Join(s.reset(), s.file.Close())
	if s.canary != nil {
		err = errors.Join(err, os.NewSyscallError("munmap", unix.Munmap(s.canary)))
	}
	return err
}

// adviseHugePages asks for huge pages, with which an adapter needs far fewer address
// translations. The host's shmem_enabled setting decides, and the kernel uses small
// pages where it has no huge one. The tail is left out, so no memory is wasted.
func adviseHugePages(mem []byte) {
	huge := os.Getpagesize() * os.Getpagesize() / 8 // what one page of a page table maps
	if whole := len(mem) / huge * huge; whole > 0 {
		_ = unix.Madvise(mem[:whole], unix.MADV_HUGEPAGE) // fails on a kernel that has none
	}
}

// mapShared maps a peer's file, if the peer cannot cut it short.
func mapShared(f *os.File, size int64, rights Rights, allowHuge bool) (memory, error) {
	fd := int(f.Fd())
	actual, err := sys.SealedSize(fd)
	if err != nil {
		return memory{}, err
	}
	if _, huge := sys.Backing(fd); huge && !allowHuge {
		return memory{}, errors.New("the owner's revocation flag is in huge pages, where a load can fault")
	}
	if size <= 0 || size > actual || size != int64(int(size)) {
		return memory{}, fmt.Errorf("cannot map %d bytes of the owner's file, which has %d", size, actual)
	}
	return mapDescriptor(fd, int(size), rights == ReadWrite)
}

func mapDescriptor(fd, size int, writable bool) (memory, error) {
	bytes, err := sys.Map(fd, size, writable)
	if err != nil {
		if _, huge := sys.Backing(fd); huge && errors.Is(err, unix.ENOMEM) {
			err = fmt.Errorf("too few huge pages are free; raise vm.nr_hugepages: %w", err)
		}
		return memory{}, err
	}
	unmap := sync.OnceValue(func() error { return sys.Unmap(bytes) })
	return memory{bytes: bytes, writable: writable, unmap: unmap}, nil
}

// share returns a descriptor of f with no more than rights, or nil.
func share(f *os.File, rights Rights) *os.File {
	if rights == ReadWrite {
		shared, _ := duplicate(f)
		return shared
	}
	// A memfd starts with mode 0777, which would let the holder of a read-only
	// descriptor open it again for writing through /proc.
	if f.Chmod(0o400) != nil {
		return nil
	}
	shared, _ := os.Open("/proc/self/fd/" + strconv.Itoa(int(f.Fd())))
	return shared
}

func duplicate(f *os.File) (own *os.File, err error) {
	err = sys.WithFD(f, func(old int) error {
		fd, err := unix.FcntlInt(uintptr(old), unix.F_DUPFD_CLOEXEC, 0)
		if err == nil {
			own = os.NewFile(uintptr(fd), fileName)
		}
		return os.NewSyscallError("dup", err)
	})
	return own, err
}
