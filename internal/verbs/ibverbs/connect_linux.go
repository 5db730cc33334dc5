//go:build cgo

package ibverbs

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// Soft-iWARP makes its TCP connection inside the connect command, which then
// lasts two minutes if the peer is silent, and returns the peer's refusal as its
// own error. So on iWARP that command runs in the background, and its failure
// becomes the event that other drivers send.

// maxConnects bounds those commands, since each holds a thread.
const maxConnects = 64

// A blockingCall is a command that may sleep for long, and can be cancelled.
type blockingCall struct {
	message   []byte
	cancelled chan struct{}
	done      chan struct{}

	mu     sync.Mutex
	thread int // that is writing the command, or 0
}

// runsOn does nothing if c is nil.
func (c *blockingCall) runsOn(thread int) {
	if c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.thread = thread
	}
}

// cancel ends the call and waits for it. A signal interrupts the write, which the
// kernel then restarts, so the message is first made one that it refuses at once.
// The runtime ignores SIGURG.
func (c *blockingCall) cancel() {
	close(c.cancelled)
	(*atomic.Uint32)(unsafe.Pointer(&c.message[0])).Store(math.MaxUint32)
	c.mu.Lock()
	if c.thread != 0 {
		_ = unix.Tgkill(os.Getpid(), c.thread, unix.SIGURG) // the thread exists while mu is held
	}
	c.mu.Unlock()
	<-c.done
}

func (i *id) connectInBackground(cmd connect) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return os.ErrClosed
	} else if i.connecting != nil {
		return os.NewSyscallError("rdma_connect", unix.EINVAL)
	}
	var p pinned
	call := &blockingCall{message: encode(cmdConnect, cmd, &p), cancelled: make(chan struct{}), done: make(chan struct{})}
	i.connecting = call
	go func() {
		defer close(call.done)
		defer p.pinner.Unpin()
		select {
		case i.cm.connects <- struct{}{}:
			defer i.cm.connects.release()
		case <-call.cancelled:
			return
		}
		if err := i.cm.file.write(call.message, call); err != nil {
			i.cm.failures.add(connectFailure(i, err))
		}
	}()
	return nil
}

func connectFailure(i *id, err error) verbs.CMEvent {
	errno := unix.EIO
	errors.As(err, &errno)
	event := verbs.CMEvent{Type: verbs.ConnectError, ID: i, Status: -int(errno)}
	switch errno {
	case unix.ECONNREFUSED, unix.ECONNRESET:
		event.Type = verbs.Rejected
	case unix.ETIMEDOUT, unix.EHOSTUNREACH:
		event.Type = verbs.Unreachable
	}
	return event
}

// An eventQueue holds events that the driver makes itself.
type eventQueue struct {
	eventfd int // counts the events

	mu     sync.Mutex
	events []verbs.CMEvent
	closed bool
}

func (q *eventQueue) add(event verbs.CMEvent) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.events = append(q.events, event)
		_, _ = unix.Write(q.eventfd, binary.NativeEndian.AppendUint64(nil, 1)) // fails only at 2^64
	}
}

func (q *eventQueue) next() (event verbs.CMEvent, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) == 0 {
		return event, false
	}
	event, q.events = q.events[0], q.events[1:]
	_, _ = unix.Read(q.eventfd, make([]byte, 8)) // takes one from the count
	return event, true
}

func (q *eventQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.closed, q.events = true, nil
		unix.Close(q.eventfd)
	}
}
