//go:build linux

package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"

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
	// or broken the rules; broken says how it broke them.
	down     atomic.Bool
	broken   atomic.Pointer[error]
	closed   atomic.Bool
	doorbell doorbell

	identity  uint64
	peer      string
	transport *Transport
	poller    sharedPoller
	tenant    *quota.Group
	segment   *pool.Segment
	counted   *quota.Charge
	initial   claim
	token     int32  // its number among the hangups
	onClose   func() // may be nil
}

// A sharedPoller is a *wait.SharedPoller, or a test's stand-in.
type sharedPoller interface {
	Wait(slot *wait.Slot, word *atomic.Uint64, seen uint64, ready func() bool) bool
	Forget()
}

// newConn takes socket over and charges the tenant for a connection. From then
// on, link.Discard undoes whatever has been done.
func (t *Transport) newConn(socket *os.File, tenant *quota.Group) (*conn, error) {
	c := &conn{transport: t, tenant: tenant}
	err := c.doorbell.init(socket)
	if err == nil {
		c.counted, err = tenant.Charge(Device, quota.Conn, 1)
	}
	if err == nil {
		_, initial := plan()
		c.initial, err = t.claim(tenant, initial)
	}
	return c, err
}

// open starts the link on a segment, which it takes over.
func (c *conn) open(segment *pool.Segment, dialer bool) error {
	c.segment = segment
	lanes, err := carve(segment)
	if err != nil {
		return err
	}
	c.send.lane, c.recv.lane = lanes[0], lanes[1]
	if !dialer {
		c.send.lane, c.recv.lane = lanes[1], lanes[0]
	}
	c.send.ring, c.send.piece = c.send.rings[0], pieceSize(0)
	c.recv.ring = c.recv.rings[0]
	// The first answer waits for the listener's goroutines, which need the CPU.
	c.recv.waiter.Skip(2)
	c.doorbell.serve(link.Send, c.send.writer, c.sendable)
	c.doorbell.serve(link.Recv, c.recv.reader, c.receivable)
	poller, err := c.transport.startPoller()
	if err != nil {
		return err
	}
	c.poller = poller
	return c.transport.hangups.add(c)
}

// Bind implements link.Link.
func (c *conn) Bind(owner link.Owner) { c.send.lock = owner.SendLock }

// Info implements link.Link.
func (c *conn) Info() link.Info { return link.Info{Device: Device, Identity: c.identity, Files: c} }

// SendFile implements link.FileCarrier.
func (c *conn) SendFile(f *os.File) error {
	err := transmit(c.doorbell.socket, []byte{0}, f)
	if errors.Is(err, syscall.EPIPE) {
		return syscall.ECONNRESET // a socket cannot tell a peer that closed from one that died
	}
	return err
}

// ReceiveFile implements link.FileCarrier.
func (c *conn) ReceiveFile() (*os.File, error) {
	if file := c.doorbell.takeFile(); file != nil {
		return file, nil
	}
	return nil, errors.New("no file came from the peer: it sent none, or this process is out of descriptors")
}

// hangUp tells both directions that nothing more will come from the peer.
func (c *conn) hangUp() {
	c.down.Store(true)
	c.doorbell.wake(link.Recv)
	c.doorbell.wake(link.Send)
}

// fail ends a link whose peer has broken the rules.
func (c *conn) fail(format string, args ...any) {
	err := fmt.Errorf("%w: the peer corrupted shared memory: %s", syscall.EPROTO, fmt.Sprintf(format, args...))
	if c.broken.CompareAndSwap(nil, &err) {
		c.hangUp()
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
	c.send.lock.Lock()
	defer c.send.lock.Unlock()
	if c.broken.Load() == nil {
		// In this order, a peer that has read the end cannot write unawares.
		c.recv.reader.Store(flagClosed)
		_ = c.CloseWrite()
	}
}

// Delivery implements link.Link. What was committed is in memory that the peer
// has mapped, so there is nothing to wait for.
func (c *conn) Delivery() link.Delivery { return link.Delivery{Done: true} }

// Reset implements link.Link.
func (c *conn) Reset() {
	if lock := c.send.lock; lock != nil { // keeps the timer that shrinks the rings out
		lock.Lock()
		defer lock.Unlock()
	}
	c.closed.Store(true)
	if timer := c.send.growth.timer; timer != nil {
		timer.Stop()
	}
	c.transport.hangups.remove(c)
	c.doorbell.close()
	c.counted.Release()
	if c.onClose != nil {
		c.onClose()
	}
}

// Free implements link.Link.
func (c *conn) Free() {
	if c.poller != nil {
		c.poller.Forget() // or a scan that is under way could read the segment after it is unmapped
	}
	if c.segment != nil {
		_ = c.segment.Close()
	}
	c.transport.release(&c.initial)
	for tier := range c.send.growth.claims {
		c.transport.release(&c.send.growth.claims[tier])
	}
}

// Accepted implements link.Link.
func (c *conn) Accepted() bool { return true }

// SetBuffer implements link.Link.
func (c *conn) SetBuffer(link.Direction, int) {}
