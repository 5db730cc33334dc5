//go:build linux

package shm

import (
	"cmp"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
)

// greetingTime is how long a dialer has to send its greeting. Tests lower it.
var greetingTime = 10 * time.Second

// receive reads what a new socket has to say. It deals a dialer to a worker or
// admits it here, and adds another listener to the siblings.
func (l *listener) receive(socket *os.File) {
	var message [greetingSize]byte
	var files []*os.File
	err := sys.WithFD(socket, l.checkDialer)
	if err == nil {
		files, err = receiveFull(l.ctx, socket, message[:], time.Now().Add(greetingTime))
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = unavailable(report.Timeout, "a dialer sent no greeting in %v", greetingTime)
	case err != nil:
	case string(message[:4]) == magicJoin && len(files) == 0:
		if err = l.addSibling(socket, message[4] != 0); err == nil {
			return
		}
	case string(message[:4]) == magic && len(files) < maxFiles && l.siblings.deal(socket, message[:], files):
		closeFiles(append(files, socket))
		return
	}
	l.admit(socket, &message, files, err)
}

// admit takes a dialer from its greeting to the program's Accept, unless it has
// already failed. It takes over the socket and the files.
func (l *listener) admit(socket *os.File, message *[greetingSize]byte, files []*os.File, failed error) {
	if failed != nil {
		l.refuse(socket, failed)
		closeFiles(append(files, socket))
		return
	}
	var addrs link.Addrs
	c, err := l.transport.newConn(socket, l.tenant, false)
	if err == nil {
		addrs, err = l.welcome(c, message, files)
	}
	closeFiles(files)
	turn := l.turns.take()
	defer l.turns.end(turn)
	if err == nil {
		err = c.sendAnswer(addrs.Remote.Port())
	}
	if err != nil {
		l.refuse(socket, err)
		link.Discard(c)
		return
	}
	l.queue(c, addrs, turn)
}

// queue waits for the program to accept a link.
func (l *listener) queue(c *conn, addrs link.Addrs, turn turn) {
	<-turn // earlier turns end when the listener closes, at the latest
	select {
	case l.accepted <- link.Accepted{Link: c, Addrs: addrs}:
	case <-l.ctx.Done():
		link.Discard(c)
	}
}

func (l *listener) refuse(socket *os.File, err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || l.ctx.Err() != nil {
		return // the dialer has chosen another path, or the listener is closing
	}
	err = explain(err)
	l.report(report.EventRefused, err)
	_ = transmit(socket, answer{verdict: verdictFor(err)}.encode())
}

// welcome checks a greeting, maps its segment and opens the link.
func (l *listener) welcome(c *conn, message *[greetingSize]byte, files []*os.File) (addrs link.Addrs, _ error) {
	hello, err := parseGreeting(message)
	if err != nil {
		return addrs, err
	}
	if c.extended = hello.extended; c.extended && len(files) > 0 {
		files = files[1:]
	}
	if len(files) == 0 {
		return addrs, unavailable(report.Incompatible, "a dialer's greeting came without a segment")
	}
	c.identity, c.keeper = hello.identity, l.keeperFor(hello)
	if addrs, err = l.addresses(c, hello); err != nil {
		return addrs, err
	}
	// The dialer has given the head its pages.
	if err := sys.Spend(sys.Cost{AddressSpace: headSize, Mappings: 1}, func() (err error) {
		c.segment, err = pool.AttachHead(files[0], segmentSize(c.tiers()), headSize)
		return err
	}); err != nil {
		return addrs, err
	}
	return addrs, c.open()
}

// sendAnswer accepts the dialer's greeting, unless the dialer has given up.
func (c *conn) sendAnswer(port uint16) error {
	if c.extended && !c.markAdmitted(port) {
		return io.EOF
	}
	err := transmit(c.doorbell.socket, answer{port: port, extended: c.extended}.encode())
	if c.extended && errors.Is(err, unix.EPIPE) && c.recv.headerWord().Load() != 0 {
		return nil // the dialer went by the state word, and has already written and gone
	}
	return err
}

// markAdmitted reports false if the dialer has given up.
func (c *conn) markAdmitted(port uint16) bool {
	return stateWord(c.segment).CompareAndSwap(0, stateAdmitted|uint32(port)<<statePortShift)
}

// addresses checks the addresses in a greeting, and gives the dialer a port.
func (l *listener) addresses(c *conn, hello greeting) (link.Addrs, error) {
	if c.peer = l.address.Unix; c.peer != "" {
		return link.Addrs{}, nil
	}
	if !l.address.serves(hello.to) {
		return link.Addrs{}, unavailable(report.NoListener, "a dialer asked for %v", hello.to)
	}
	zone := cmp.Or(l.address.TCP.Addr().Zone(), zoneOf(hello.to.Addr(), hello.zone), zoneOf(hello.from.Addr(), hello.zone))
	addrs := link.Addrs{Local: withZone(hello.to, zone), Remote: withZone(hello.from, zone)}
	if l.address.TCP.Addr().IsUnspecified() {
		if err := checkClaim(addrs.Local.Addr()); err != nil {
			return addrs, err
		}
	}
	if addrs.Remote.Addr() != addrs.Local.Addr() {
		if err := checkClaim(addrs.Remote.Addr()); err != nil {
			return addrs, err
		}
	}
	remotes := l.transport.config.Remotes
	claimed, ok := remotes.Claim(addrs.Remote)
	if !ok {
		return addrs, unavailable(report.Resources, "every port of %v is taken by a connection of this Node", claimed.Addr())
	}
	c.onReset = func() { remotes.Release(claimed) }
	if addrs.Remote.Port() != 0 && claimed != addrs.Remote {
		return addrs, unavailable(report.InUse, "%w: another connection comes from %v", unix.EADDRINUSE, addrs.Remote)
	}
	addrs.Remote, c.peer = claimed, claimed.String()
	return addrs, nil
}
