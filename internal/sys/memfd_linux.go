package sys

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// NewMemfd returns a memory file of size bytes, which has no pages yet. Its size
// is sealed, because a peer that shrank it would cause SIGBUS in this process.
func NewMemfd(name string, size int) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err = file.Truncate(int64(size)); err == nil {
		err = AddSeals(fd, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// AddSeals adds F_SEAL_ bits to a memory file.
func AddSeals(fd, seals int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	return os.NewSyscallError("seal", err)
}

// Seals returns a file's F_SEAL_ bits. Only files in memory have any.
func Seals(fd int) int {
	seals, _ := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return max(seals, 0)
}

// Backing reports whether a file lives in memory, and whether in huge pages.
func Backing(fd int) (inMemory, huge bool) {
	var fs unix.Statfs_t
	if unix.Fstatfs(fd, &fs) != nil {
		return false, false
	}
	huge = uint32(fs.Type) == unix.HUGETLBFS_MAGIC
	return huge || fs.Type == unix.TMPFS_MAGIC, huge
}

// SealedSize returns the size of a peer's file, and fails if the peer could shrink it.
func SealedSize(fd int) (int64, error) {
	// A file with seals is in memory, so fstat cannot block.
	var stat unix.Stat_t
	if Seals(fd)&unix.F_SEAL_SHRINK == 0 || unix.Fstat(fd, &stat) != nil {
		return 0, errors.New("the peer's file is not shared memory with a sealed size")
	}
	return stat.Size, nil
}

// Map maps the first size bytes of a file, or private memory if fd is -1. A
// child process does not inherit the mapping. Unmap undoes it.
func Map(fd, size int, writable bool) ([]byte, error) {
	protection, flags := unix.PROT_READ, unix.MAP_SHARED
	if writable {
		protection |= unix.PROT_WRITE
	}
	if fd < 0 {
		flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	start, err := unix.MmapPtr(fd, 0, nil, uintptr(size), protection, flags)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	mem := unsafe.Slice((*byte)(start), size)
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(os.NewSyscallError("madvise", err), Unmap(mem))
	}
	return mem, nil
}

// Unmap undoes Map. Freeing a gigabyte takes a good part of a second, and a dial that
// cannot map its segment meanwhile falls back. So Unmap avoids unix.Munmap, which holds a
// lock of the whole process, and drops the pages in pieces, since the kernel holds one too.
func Unmap(mem []byte) error {
	const piece = 8 << 20
	for rest := mem; len(rest) > piece; rest = rest[piece:] {
		_ = unix.Madvise(rest[:piece], unix.MADV_DONTNEED) // or else munmap drops them
	}
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem))))
}
