//go:build linux

package shm

import (
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
)

// Several listeners can have one address: workers with SO_REUSEPORT, or a server
// and its successor. One of them, the holder, has the abstract name. The others are
// its siblings, and stay connected to it. The holder deals dialers out in rotation
// among itself and the siblings that are workers. When it closes it passes the
// listening socket to a sibling, so that the name is never free.

const (
	maxSiblings = 1024
	// rejoinAfter is the pause after a holder has refused a sibling.
	rejoinAfter = time.Minute
)

// siblings is the holder's list.
type siblings struct {
	mu   sync.Mutex
	all  []sibling
	next int // the index of the next to get a dialer, or len(all) for the holder
}

type sibling struct {
	socket *os.File
	worker bool
}

// checkSibling requires this process's own user, as the kernel does for SO_REUSEPORT.
// Dialers check only the holder's user, so that must be every sibling's too.
func checkSibling(socket *os.File) error {
	return sys.WithFD(socket, func(fd int) error {
		peer, err := sys.Peer(fd)
		if err == nil && !sameID(peer.UID, uint32(os.Geteuid())) {
			err = unavailable(report.OtherUser, "another listener on this address runs as user %d", peer.UID)
		}
		return err
	})
}

// addSibling takes over a sibling's socket, unless it fails.
func (l *listener) addSibling(socket *os.File, worker bool) error {
	s := &l.siblings
	if err := checkSibling(socket); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.all) == maxSiblings || l.ctx.Err() != nil {
		return unavailable(report.Resources, "at most %d listeners share an address", maxSiblings)
	}
	if err := transmit(socket, answer{}.encode()); err != nil {
		return err
	}
	s.all = append(s.all, sibling{socket, worker})
	l.running.Go(func() {
		_, _ = socket.Read(make([]byte, 1)) // until either end closes
		s.mu.Lock()
		defer s.mu.Unlock()
		s.all = slices.DeleteFunc(s.all, func(other sibling) bool { return other.socket == socket })
		_ = socket.Close()
	})
	return nil
}

// deal passes a dialer's socket, greeting and files to the next worker. It reports
// false if the holder itself is next. A worker whose socket is full is passed over.
func (s *siblings) deal(socket *os.File, hello []byte, files []*os.File) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.next < len(s.all) {
		to := s.all[s.next]
		if s.next++; to.worker && transmit(to.socket, hello, append([]*os.File{socket}, files...)...) == nil {
			return true
		}
	}
	s.next = 0
	return false
}

// handOver passes the listening socket to the oldest sibling that takes it, and hangs up on all.
func (s *siblings) handOver(listening *os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	passed := false
	for _, to := range s.all {
		passed = passed || transmit(to.socket, siblingMessage(magicHandOver, false), listening) == nil
		shutWrite(to.socket)
		_ = to.socket.SetReadDeadline(time.Unix(1, 0))
	}
}

// join asks the holder of the name to take this listener as a sibling. It returns
// the socket to the holder, or nil.
func (l *listener) join() *os.File {
	user := os.Geteuid()
	if l.address.isFile() || user == l.refusedAs && time.Since(l.refusedAt) < rejoinAfter {
		return nil
	}
	fd, err := newSocket()
	if err != nil {
		return nil
	}
	connected, _ := connect(fd, l.address.name())
	holder := os.NewFile(uintptr(fd), "shared-memory socket")
	if connected {
		if err = checkSibling(holder); err != nil {
			l.refusedAs, l.refusedAt = user, time.Now()
		} else if transmit(holder, siblingMessage(magicJoin, l.address.ReusePort)) == nil {
			return holder
		}
	}
	_ = holder.Close()
	return nil
}

// follow admits the dialers that the holder deals out, until the holder goes. It
// returns the listening socket if the holder has passed that on.
func (l *listener) follow(holder *os.File) (listening *os.File) {
	defer holder.Close()
	user := os.Geteuid()
	var reply [answerSize]byte
	files, err := receiveFull(l.ctx, holder, reply[:], time.Time{})
	if closeFiles(files); err != nil {
		return nil
	}
	if _, err := parseAnswer(&reply); err != nil {
		l.refusedAs, l.refusedAt = user, time.Now()
		return nil
	}
	for l.enterPending() {
		var message [greetingSize]byte
		files, err := receiveFull(l.ctx, holder, message[:], time.Time{})
		switch {
		case len(files) == 1 && string(message[:4]) == magicHandOver:
			<-l.pending
			return files[0]
		case len(files) > 0:
			l.running.Go(func() {
				defer func() { <-l.pending }()
				l.admit(files[0], &message, files[1:], sys.WithFD(files[0], l.checkDialer))
			})
		case errors.Is(err, sys.ErrFDsDropped): // the dialer finds its socket closed, and dials again
			<-l.pending
			l.report(report.EventRefused, explain(unix.EMFILE))
		default:
			<-l.pending
			return nil
		}
	}
	return nil
}
