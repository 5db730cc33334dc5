package mesh

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// doorbells wake processes and report their ends. Each process has one socket
// pair. It reads one end, its doorbell, and every peer holds a copy of the other
// end, its wakeFD. A byte written there wakes the process, and the wakeFD hangs up
// when the process closes or dies.
type doorbells struct {
	own     *os.File
	wakeFDs []int // by peer; these stay out of Go's poller, which would wake for each byte read
	hangUps *sys.Epoll

	listeners sync.WaitGroup
}

// newDoorbell returns the two ends of a process's pair.
func newDoorbell() (doorbell *os.File, wakeFD int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, -1, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "doorbell"), fds[1], nil
}

// newDoorbells takes over the descriptors, unless it fails.
func newDoorbells(own *os.File, wakeFDs []int) (*doorbells, error) {
	hangUps, err := sys.NewEpoll()
	if err != nil {
		return nil, err
	}
	for peer, fd := range wakeFDs {
		if err := hangUps.Add(fd, int32(peer), sys.HangUp); err != nil {
			hangUps.Close()
			return nil, err
		}
	}
	return &doorbells{own: own, wakeFDs: wakeFDs, hangUps: hangUps}, nil
}

// listen calls wake after each notification, and hungUp and then wake for each
// peer that ends, until close.
func (d *doorbells) listen(wake func(), hungUp func(peer int)) {
	d.listeners.Go(func() {
		var notifications [256]byte
		for {
			if _, err := d.own.Read(notifications[:]); err != nil {
				return
			}
			wake()
		}
	})
	d.listeners.Go(func() {
		d.hangUps.Serve(func(peer int32) {
			hungUp(int(peer))
			wake()
		})
	})
}

var notification = []byte{1}

// notify never blocks. It fails only if earlier notifications are unread or the
// peer has gone, and in neither case is another needed.
func (d *doorbells) notify(peer int) {
	_ = unix.Send(d.wakeFDs[peer], notification, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

func (d *doorbells) close() {
	d.hangUps.Close()
	d.own.Close()
	d.listeners.Wait()
	sys.CloseFDs(d.wakeFDs)
}
