//go:build cgo

package ibverbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// The kernel takes a command only from a thread whose credentials are the very
// object with which the descriptor was opened. Threads share that object until
// the process changes its user, which gives each thread one of its own. After
// that only a thread's own children share it.
//
// So the first refusal starts an opener thread. It opens a new descriptor, to
// which all IDs are migrated, and every later command is written by a
// short-lived child of that thread. A process that keeps its user pays nothing.

// A cmFile is the descriptor of the connection manager. It survives changes of user.
type cmFile struct {
	path    string
	numbers func() []uint32 // lists the kernel's numbers for all IDs
	// epoll watches the descriptor, whichever that is, for Subscribe.
	epoll int

	// mu is held shared for each command, so that none is written to a
	// descriptor that has been replaced, or closed and reused.
	mu      sync.RWMutex
	fd      int   // -1 once closed
	retired []int // earlier descriptors, to which requests that were waiting still belong
	opener  *osThread
}

func openNode(path string) (fd int, err error) {
	for {
		if fd, err = unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err != unix.EINTR {
			return fd, err
		}
	}
}

// newCMFile takes over fd, which openNode returned for path.
func newCMFile(path string, fd int, numbers func() []uint32) (*cmFile, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		unix.Close(fd)
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	f := &cmFile{path: path, numbers: numbers, epoll: epoll, fd: fd}
	if err := f.watch(fd); err != nil {
		_ = f.close()
		return nil, err
	}
	return f, nil
}

// watch makes f.epoll readable while fd is.
func (f *cmFile) watch(fd int) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(f.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}))
}

// errCredentials is a refusal of the writer, as opposed to the command.
var errCredentials = errors.New("the process has changed its credentials")

// maxReopens allows for a Setgroups, a Setgid and a Setuid during one command.
const maxReopens = 4

// write sends one command, whose memory must be pinned. Its error is a bare
// errno if the kernel refused the command itself.
func (f *cmFile) write(message []byte, call *blockingCall) error {
	for range maxReopens {
		f.mu.RLock()
		fd, err := f.fd, f.writeLocked(message, call)
		f.mu.RUnlock()
		if !errors.Is(err, errCredentials) {
			return err
		}
		if err := f.reopen(fd); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: the kernel refuses %s to this process, whose credentials keep changing: %w", verbs.ErrNoPermission, f.path, unix.EACCES)
}

func (f *cmFile) writeLocked(message []byte, call *blockingCall) error {
	if f.fd < 0 {
		return os.ErrClosed
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer call.runsOn(0)
	call.runsOn(unix.Gettid())
	err := f.writeOnce(message)
	for errors.Is(err, unix.EINTR) {
		err = f.writeOnce(message)
	}
	// Binding a low port gives EACCES too. The kernel checks the credentials
	// before the length, so a message that is too short tells the two apart.
	if errors.Is(err, unix.EACCES) && errors.Is(f.writeOnce(message[:1]), unix.EACCES) {
		return errCredentials
	}
	return err
}

// writeOnce bypasses unix.Write, which would tell the race detector that it read
// the message, since blockingCall.cancel changes the message meanwhile.
func (f *cmFile) writeOnce(message []byte) error {
	var errno unix.Errno
	if f.opener == nil {
		_, _, errno = unix.Syscall(unix.SYS_WRITE, uintptr(f.fd), uintptr(unsafe.Pointer(&message[0])), uintptr(len(message)))
	} else {
		var job *C.struct_vl_write
		f.opener.run(func() {
			errno = unix.Errno(C.vl_start_write(C.int(f.fd), C.uintptr_t(uintptr(unsafe.Pointer(&message[0]))), C.size_t(len(message)), &job))
		})
		if errno == 0 {
			errno = unix.Errno(C.vl_finish_write(job))
		}
	}
	if errno != 0 {
		return errno
	}
	return nil
}

// reopen replaces the descriptor refused, unless another goroutine has done so.
func (f *cmFile) reopen(refused int) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fd != refused {
		return nil
	}
	if f.opener == nil {
		f.opener = startThread()
	}
	var fd int
	if f.opener.run(func() { fd, err = openNode(f.path) }); err != nil {
		return fmt.Errorf("%w: %w", errCredentials, nodeError(f.path, "rdma_ucm", err))
	}
	f.retired, f.fd = append(f.retired, refused), fd
	for _, number := range f.numbers() {
		f.migrateLocked(number)
	}
	// Migration wakes nobody, so the descriptor is watched only now.
	_ = unix.EpollCtl(f.epoll, unix.EPOLL_CTL_DEL, refused, nil) // it is in the set
	return f.watch(fd)
}

// adopt moves the ID of a request to the present descriptor, if it arrived on an earlier one.
func (f *cmFile) adopt(number uint32) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.fd >= 0 {
		f.migrateLocked(number)
	}
}

func (f *cmFile) migrateLocked(number uint32) {
	for _, old := range f.retired {
		var p pinned
		message := encode(cmdMigrateID, request{response: pin(&p, new(uint32)), id: number, argument: uint32(old)}, &p)
		_ = f.writeLocked(message, nil) // fails for all but the descriptor that has the ID
		p.pinner.Unpin()
	}
}

func (f *cmFile) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fd < 0 {
		return os.ErrClosed
	}
	if f.opener != nil {
		f.opener.stop()
	}
	var errs []error
	for _, fd := range append(f.retired, f.fd, f.epoll) {
		errs = append(errs, os.NewSyscallError("close", unix.Close(fd)))
	}
	f.fd = -1
	return errors.Join(errs...)
}

// An osThread runs functions on one thread.
type osThread struct {
	work chan func()
	done chan struct{}
}

func startThread() *osThread {
	t := &osThread{make(chan func()), make(chan struct{})}
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(t.done)
		for work := range t.work {
			work()
			t.done <- struct{}{}
		}
	}()
	return t
}

func (t *osThread) run(work func()) {
	t.work <- work
	<-t.done
}

func (t *osThread) stop() {
	close(t.work)
	<-t.done
}
