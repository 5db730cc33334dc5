//go:build linux

package shm

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/quota"
)

const (
	// maxDialTime bounds a dial that has no other path and no deadline, about
	// as TCP's retries do.
	maxDialTime  = 2 * time.Minute
	backlogPause = 5 * time.Millisecond
	maxTries     = 4
)

var (
	errNoListener = unavailable(report.NoListener, "%w: no Verbline listener on this host has the address", unix.ECONNREFUSED)
	errHungUp     = unavailable(report.Refused, "%w: the listener hung up without an answer", unix.ECONNREFUSED)
)

// A dial is the state of one call of Dial.
type dial struct {
	*Transport
	to       Address
	addrs    link.Addrs
	zone     uint32
	tenant   *quota.Group
	limit    time.Duration // on the wait for the listener
	deadline time.Time
	persist  bool   // no other path can serve
	keeper   keeper // set if the link should leave a spare
}

// Dial connects to a listener on this host. from may be unset, or lack its port.
// A fallbackDelay means that another path can serve, so the listener gets only that
// long to answer, and no time at all while it is known to be silent. Errors are
// *report.Unavailable.
func (t *Transport) Dial(ctx context.Context, from netip.AddrPort, to Address, tenant *quota.Group, fallbackDelay time.Duration) (link.Link, link.Addrs, error) {
	d := dial{Transport: t, to: to, tenant: tenant, limit: cmp.Or(fallbackDelay, maxDialTime), persist: fallbackDelay == 0}
	if zone := cmp.Or(to.TCP.Addr().Zone(), from.Addr().Zone()); zone != "" {
		zone, d.zone = resolveZone(zone)
		d.to.TCP, from = withZone(to.TCP, zone), withZone(from, zone)
	}
	if !d.persist && t.isSilent(d.to) {
		return nil, link.Addrs{}, errSilent
	}
	d.addrs, d.deadline = link.Addrs{Local: source(from, d.to.TCP.Addr()), Remote: d.to.TCP}, time.Now().Add(d.limit)
	c, err := d.reuse(ctx)
	if c == nil && err == nil {
		c, err = d.try(ctx)
	}
	// A listener hangs up when it closes, and another may have taken its place.
	for tries := 1; errors.Is(err, errHungUp) && tries < maxTries; tries++ {
		c, err = d.try(ctx)
	}
	if err == nil {
		return c, d.addrs, nil
	}
	if errors.Is(err, unix.ETIMEDOUT) {
		t.noteSilent(d.to)
	}
	return nil, link.Addrs{}, explain(err)
}

func (d *dial) try(ctx context.Context) (*conn, error) {
	socket, err := d.reach(ctx)
	if err != nil {
		return nil, err
	}
	c, err := d.newConn(socket, d.tenant, true)
	if err == nil {
		c.peer = d.to.String()
		err = d.greet(ctx, c)
	}
	if err != nil {
		link.Discard(c)
		return nil, err
	}
	return c, nil
}

// source picks the address from which TCP would dial a local one.
func source(from netip.AddrPort, to netip.Addr) netip.AddrPort {
	switch {
	case from.Addr().IsValid() && !from.Addr().IsUnspecified():
		return from
	case to.Is4() && to.IsLoopback():
		to = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrPortFrom(to, from.Port())
}

// greet offers the listener a new segment, and opens the link.
func (d *dial) greet(ctx context.Context, c *conn) error {
	// A version 1 listener takes only the basic segment, which otherwise never gets a page.
	basic, err := sys.NewMemfd("verbline", segmentSize(basicTiers))
	if err != nil {
		return err
	}
	defer basic.Close()
	var extended *os.File
	if err := sys.Spend(sys.MappingCost(headSize), func() (err error) {
		c.segment, extended, err = pool.CreateHead("verbline", segmentSize(extendedTiers), headSize)
		return err
	}); err != nil {
		return err
	}
	c.identity = rand.Uint64()
	err = transmit(c.doorbell.socket, greeting{c.identity, d.addrs.Local, d.addrs.Remote, true, d.zone, d.keeper != nil}.encode(), basic, extended)
	_ = extended.Close()
	if err != nil && !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) { // after those, a refusal may be waiting
		return err
	}
	reply, err := d.awaitAnswer(ctx, c)
	if err != nil {
		return err
	}
	d.addrs.Local = netip.AddrPortFrom(d.addrs.Local.Addr(), reply.port)
	if c.extended = reply.extended; c.extended {
		c.keeper = d.keeper
	} else {
		_ = c.segment.Close()
		_ = unix.Fallocate(int(basic.Fd()), 0, 0, headSize) // or else the pages come with their first use
		if c.segment, err = pool.AttachHead(basic, segmentSize(basicTiers), headSize); err != nil {
			return err
		}
	}
	return c.open()
}

func (d *dial) awaitAnswer(ctx context.Context, c *conn) (answer, error) {
	var message [answerSize]byte
	files, err := receiveFull(ctx, c.doorbell.socket, message[:], d.deadline)
	if closeFiles(files); err == nil {
		return parseAnswer(&message)
	}
	// If the listener has just admitted the link, its program will see it. Taking
	// another path then would give the server two connections for one dial.
	state := stateWord(c.segment)
	if !state.CompareAndSwap(0, stateAbandoned) && errors.Is(err, os.ErrDeadlineExceeded) {
		return answer{port: uint16(state.Load() >> statePortShift), extended: true}, nil
	}
	return answer{}, d.explainWait(ctx, err)
}

// explainWait describes a failure to read from the listener.
func (d *dial) explainWait(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return unavailable(report.Timeout, "waiting for the listener: %w", ctx.Err())
	case errors.Is(err, os.ErrDeadlineExceeded):
		return unavailable(report.Timeout, "%w: the listener gave no answer in %v: it is stopped, or not accepting", unix.ETIMEDOUT, d.limit)
	}
	return errHungUp
}
