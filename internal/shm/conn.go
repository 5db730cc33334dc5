//go:build linux

package shm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/wait"
	"github.com/verbline/verbline/quota"
)

// A conn is one end of a shared-memory link.
type conn struct {
	send sender
	_    [wordSpacing]byte
	recv receiver
	_    [wordSpacing]byte

	// down is set, before both directions are woken, once the peer has hung up
	// or broken the rules. broken holds the cause, unless that is a plain hang-up.
	down     atomic.Bool
	broken   atomic.Pointer[error]
	accepted atomic.Bool // nothing is left to learn about acceptance
	doorbell doorbell

	dialer    bool
	extended  bool // both ends have featureExtended
	identity  uint64
	peer      string
	transport *Transport
	poller    sharedPoller
	tenant    *quota.Group
	segment   *pool.Segment
	counted   *quota.Charge
	head      claim
	token     int32  // its number in the Transport, or 0
	hungUp    bool   // under the Transport's lock
	onReset   func() // may be nil

	keeper       keeper // set if the link may leave a spare
	leftSpare    bool
	admission    wait.Waiter   // for a spare's next dial, or the answer to it
	segmentUsers *atomic.Int32 // the links that have not been freed

	// mu keeps Close and Reset apart from the timers, and from the other callers
	// that touch the segment without a lock of the connection.
	mu           sync.Mutex
	closed       bool // by Close or Reset
	reset        bool
	socketShared bool // it has carried a file, or the program has had it
	notAccepted  func()
}

// A sharedPoller is a *wait.SharedPoller, or a test's stand-in.
type sharedPoller interface {
	Wait(slot *wait.Slot, word *atomic.Uint64, seen uint64, ready func() bool) bool
	Forget()
}

// newConn takes socket over and charges the tenant for a connection. From then
// on, link.Discard undoes whatever has been done.
func (t *Transport) newConn(socket *os.File, tenant *quota.Group, dialer bool) (*conn, error) {
	c := &conn{transport: t, dialer: dialer, segmentUsers: new(atomic.Int32)}
	c.segmentUsers.Store(1)
	c.recv.forAnswer.Skip(2) // only the peer of a spare is likely to be awake
	if err := c.doorbell.init(socket); err != nil {
		return c, err
	}
	return c, c.charge(tenant)
}

func (c *conn) charge(tenant *quota.Group) (err error) {
	c.tenant = tenant
	if c.counted, err = tenant.Charge(Device, quota.Conn, 1); err == nil {
		c.head, err = c.transport.claim(tenant, headSize)
	}
	return err
}

func (c *conn) tiers() int {
	if c.extended {
		return extendedTiers
	}
	return basicTiers
}

// open starts the link on its segment.
func (c *conn) open() error {
	s, r := &c.send, &c.recv
	s.lane, r.lane = laneOf(c.segment.Bytes(), 1), laneOf(c.segment.Bytes(), 0)
	if c.dialer {
		s.lane, r.lane = r.lane, s.lane
	}
	s.ring, s.piece, s.growth.rings, r.ring = s.small, pieceSize(0), make([]senderRing, 1), r.small
	c.accepted.Store(!c.dialer || !c.extended)
	r.forMore.Skip(2) // the first bytes wait for the peer's goroutines, which need the CPU
	c.doorbell.serve(link.Send, s.writer, c.sendable)
	c.doorbell.serve(link.Recv, r.reader, c.receivable)
	return c.transport.add(c)
}

// Bind implements link.Link. On the listener's side, it tells the dialer of the acceptance.
func (c *conn) Bind(owner link.Owner) {
	c.send.lock, c.recv.lock = owner.SendLock, owner.RecvLock
	if c.extended && !c.dialer {
		stateWord(c.segment).Or(stateAccepted)
		c.doorbell.notify(c.recv.writer)
	}
	c.mu.Lock()
	c.notAccepted = owner.NotAccepted
	refused := c.broken.Load() == &link.ErrNotAccepted
	c.mu.Unlock()
	if refused && owner.NotAccepted != nil {
		owner.NotAccepted()
	}
}

// Accepted implements link.Link.
func (c *conn) Accepted() bool {
	if c.accepted.Load() {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.loadAccepted()
}

// loadAccepted is Accepted for a caller that holds mu.
func (c *conn) loadAccepted() bool {
	if !c.reset && stateWord(c.segment).Load()&stateAccepted != 0 {
		c.accepted.Store(true)
	}
	return c.accepted.Load()
}

// Info implements link.Link.
func (c *conn) Info() link.Info {
	return link.Info{Device: Device, Identity: c.identity, Files: c, Socket: c.lendSocket, Stats: c.stats}
}

// shareSocket comes before any use of the socket but wake-ups. It keeps the socket from
// going to a spare, and reports false if it is too late for that.
func (c *conn) shareSocket() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.socketShared = true
	return !c.reset
}

func (c *conn) lendSocket(use func(fd uintptr)) error {
	if !c.shareSocket() {
		return net.ErrClosed
	}
	c.showHangUp()
	return c.doorbell.lend(use)
}

// SendFile implements link.FileCarrier.
func (c *conn) SendFile(f *os.File) error {
	if !c.shareSocket() {
		return net.ErrClosed
	}
	err := transmit(c.doorbell.socket, []byte{0}, f)
	if errors.Is(err, syscall.EPIPE) {
		return syscall.ECONNRESET // a socket cannot tell a peer that closed from one that died
	}
	return err
}

// ReceiveFile implements link.FileCarrier.
func (c *conn) ReceiveFile() (*os.File, error) {
	if !c.shareSocket() {
		return nil, net.ErrClosed
	}
	if file := c.doorbell.takeFile(); file != nil {
		return file, nil
	}
	return nil, errors.New("no file came from the peer: it sent none, or this process is out of descriptors")
}

// hangUp follows the closing of the peer's socket. A listener that has gone
// without marking the link as accepted never will.
func (c *conn) hangUp() {
	c.mu.Lock()
	refused := !c.reset && !c.loadAccepted() && c.broken.CompareAndSwap(nil, &link.ErrNotAccepted)
	tell := c.notAccepted
	c.mu.Unlock()
	c.setDown()
	if refused && tell != nil {
		tell()
	}
}

// setDown tells both directions that nothing more will come from the peer.
func (c *conn) setDown() {
	c.down.Store(true)
	c.doorbell.wake(link.Recv)
	c.doorbell.wake(link.Send)
}

// fail ends a link whose peer has broken the rules.
func (c *conn) fail(format string, args ...any) {
	err := fmt.Errorf("%w: the peer corrupted shared memory: %s", syscall.EPROTO, fmt.Sprintf(format, args...))
	if c.broken.CompareAndSwap(nil, &err) {
		c.setDown()
		_ = unix.Shutdown(int(c.doorbell.fd), unix.SHUT_RDWR)
		c.transport.config.Report(report.Event{Kind: report.EventConnFailed, Device: Device, Addr: c.peer, Err: err})
	}
}

// failure says why a link is down.
func (c *conn) failure() error {
	if err := c.broken.Load(); err != nil {
		return *err
	}
	return syscall.ECONNRESET
}

// Close implements link.Link.
func (c *conn) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed, c.send.closed = true, true; c.broken.Load() == nil {
		// In this order, a peer that has read the end cannot write unawares.
		c.recv.reader.Store(flagClosed)
		_ = c.CloseWrite()
	}
}

// Delivery implements link.Link. What was committed is in memory that the peer
// can map, so there is nothing to wait for.
func (c *conn) Delivery() link.Delivery { return link.Delivery{Done: true} }

// Reset implements link.Link.
func (c *conn) Reset() {
	c.mu.Lock()
	reusable := c.reusable()
	c.closed, c.reset = true, true
	c.mu.Unlock()
	for _, timer := range [...]*time.Timer{c.send.growth.shrinker, c.recv.follower} {
		if timer != nil {
			timer.Stop()
		}
	}
	if c.dialer && c.send.closed {
		c.transport.spares.noteEnd()
	}
	if reusable {
		c.leaveSpare()
	} else {
		c.transport.remove(c)
		c.doorbell.close()
	}
	c.counted.Release()
	if c.onReset != nil {
		c.onReset()
	}
}

// Free implements link.Link.
func (c *conn) Free() {
	if c.poller != nil {
		c.poller.Forget() // or a scan that is under way could read the segment after it is unmapped
	}
	pool.Unmap(c.recv.view)
	for tier := range c.send.growth.rings {
		c.unmapRing(&c.send.growth.rings[tier])
	}
	c.transport.release(&c.head)
	c.releaseSegment()
}
