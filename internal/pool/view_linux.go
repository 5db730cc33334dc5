package pool

import (
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxStride bounds the address space that View needs for a moment, beyond the view itself.
const maxStride = 4 << 20

// canDuplicate reports whether mremap duplicates mappings here. An emulator such as
// qemu-user refuses to. A segment then maps its whole file, and views are parts of that.
var canDuplicate = sync.OnceValue(func() bool {
	mem, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_NONE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		return true // the process is out of address space, which says nothing about mremap
	}
	defer func() { _ = unix.Munmap(mem) }()
	second, err := remap(mem[:0], len(mem))
	unmapView(second)
	return err == nil
})

func mapHead(fd, size, head int) (*Segment, error) {
	if head < size && !canDuplicate() {
		head = size
	}
	return mapSegment(fd, head)
}

// View maps size bytes of a shared segment's file, from a page-aligned offset that
// may lie beyond what the segment itself maps. The view stays valid until Unmap.
// It is left out of core dumps and of mlockall, which would fill its holes.
//
// The file's descriptor is long closed, so View uses mremap: it duplicates the
// segment's first page, and moves that mapping along the file by extending its
// end and unmapping its start.
func (s *Segment) View(offset, size int) ([]byte, error) {
	if !canDuplicate() {
		return s.mem[offset:][:size:size], nil
	}
	page := os.Getpagesize()
	view, err := remap(s.mem[:0], page)
	if err != nil {
		return nil, err
	}
	_ = unix.Munlock(view)
	OmitFromDumps(view)
	for stride := maxStride; ; {
		skip, keep := min(offset, stride), page
		if skip == offset {
			keep = size
		}
		longer, err := remap(view, skip+keep)
		if err != nil {
			if stride /= 2; stride >= page {
				continue
			}
			Unmap(view)
			return nil, err
		}
		Unmap(longer[:skip])
		if view, offset = longer[skip:], offset-skip; offset == 0 {
			return view, nil
		}
	}
}

// remap resizes a mapping, or duplicates it if old is empty.
func remap(old []byte, size int) ([]byte, error) {
	at, err := unix.MremapPtr(unsafe.Pointer(unsafe.SliceData(old)), uintptr(len(old)), nil, uintptr(size), unix.MREMAP_MAYMOVE)
	if err != nil {
		return nil, os.NewSyscallError("mremap", err)
	}
	return unsafe.Slice((*byte)(at), size), nil
}

// Unmap ends a view. It does nothing with an empty one.
func Unmap(view []byte) {
	if len(view) > 0 && canDuplicate() {
		unmapView(view)
	}
}

func unmapView(view []byte) {
	if len(view) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&view[0]), uintptr(len(view)))
	}
}
