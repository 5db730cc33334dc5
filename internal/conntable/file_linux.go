package conntable

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

func createFile() (*os.File, error) {
	file, err := sys.NewMemfd(fileName, fileSize)
	if err == nil {
		err = file.Chmod(0o400)
	}
	return file, err
}

func mapFile(file *os.File, offset, size int) (mem []byte, unmap func(), _ error) {
	err := sys.Spend(sys.MappingCost(size), func() (err error) {
		mem, err = unix.Mmap(int(file.Fd()), int64(offset), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		return err
	})
	return mem, func() { _ = unix.Munmap(mem) }, err
}

// Processes returns the ids of the processes on this host.
func Processes() ([]int, error) {
	entries, err := os.ReadDir("/proc")
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// Read returns the tables of a process, one for each of its Nodes. The kernel
// lets only the same user and root look at the descriptors of a process.
func Read(pid int) ([]Snapshot, error) {
	folder, err := os.Open(filepath.Join("/proc", strconv.Itoa(pid), "fd"))
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(-1)
	var all []Snapshot
	for _, name := range names {
		if !isTable(int(folder.Fd()), name) {
			continue
		}
		// A descriptor that has closed meanwhile, or only looks like a table, is passed over.
		if file, err := openTable(int(folder.Fd()), name); err == nil {
			snapshot, err := parse(file)
			if _ = file.Close(); err == nil {
				all = append(all, snapshot)
			}
		}
	}
	return all, err
}

func isTable(folder int, link string) bool {
	const want = "/memfd:" + fileName + " (deleted)"
	var target [len(want) + 1]byte
	n, err := unix.Readlinkat(folder, link, target[:])
	return err == nil && string(target[:n]) == want
}

// openTable checks the file before it opens it for reading. The process could
// have put a device or a file that blocks in the table's place.
func openTable(folder int, name string) (*os.File, error) {
	handle, err := unix.Openat(folder, name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(handle)
	own := "/proc/self/fd/" + strconv.Itoa(handle)
	var stat unix.Stat_t
	if !isTable(unix.AT_FDCWD, own) {
		return nil, errors.New("not a table")
	}
	if inMemory, _ := sys.Backing(handle); !inMemory || unix.Fstat(handle, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, errors.New("not a memory file")
	}
	return os.OpenFile(own, os.O_RDONLY|unix.O_NONBLOCK, 0)
}
