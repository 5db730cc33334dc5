package channel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/verbline/verbline/internal/lease"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

// leaseBit marks the grant word of a frameAccess as a lease's ID.
const leaseBit = 1 << 63

var errNoLeases = fmt.Errorf("the peer's release of Verbline has no leases; upgrade it, or use Region.Handle: %w", errors.ErrUnsupported)

// leases is a mux's part in leases, as their owner and as their holder. Each
// part is set up when it is first needed.
type leases struct {
	mu sync.Mutex

	table     *lease.Table
	gateFiles []*os.File // for the holder, until its first attachment

	gate  *lease.Gate
	bases map[uint64]leaseBase // by grant
}

// A leaseBase is a region of the peer's that has been attached for its leases. It
// serves all of them, so that only the first costs a round trip.
type leaseBase struct {
	remote *remote.Remote
	gate   *lease.Gate // nil if access is emulated
}

// Grant leases a range of r to the peer.
func (c *Channel) Grant(r *region.Region, offset, length int64, rights region.Rights) (lease.Terms, error) {
	m := c.mux
	if m.features&flagLeases == 0 {
		return lease.Terms{}, errNoLeases
	}
	if !r.BelongsTo(m.regions) {
		return lease.Terms{}, errors.New("cannot lease a region of another Node than the channel's")
	}
	grant, err := r.Grant(rights)
	if err != nil {
		return lease.Terms{}, err
	}
	if offset < 0 || length < 0 || offset > grant.Size()-length {
		return lease.Terms{}, fmt.Errorf("%w: cannot lease %d bytes at offset %d, in a region of %d", region.ErrOutOfRange, length, offset, grant.Size())
	}
	table, err := m.openTable()
	if err != nil {
		return lease.Terms{}, err
	}
	id, err := table.Grant(grant, offset, length)
	return lease.Terms{Channel: m.nonce, ID: id, Grant: grant.ID, Offset: offset, Length: length, Rights: rights}, err
}

func (m *mux) openTable() (_ *lease.Table, err error) {
	l := &m.leases
	l.mu.Lock()
	defer l.mu.Unlock()
	switch err = m.failure(); {
	case err != nil, l.table != nil:
	case m.fabric != nil:
		l.table = lease.NewAsking(func(id lease.ID) { m.post(notice{kind: frameEndLease, words: words{uint64(id)}}) })
	case m.files != nil:
		l.table, l.gateFiles, err = lease.NewShared(m.payer)
	default:
		l.table = lease.NewServed()
	}
	return l.table, err
}

// owned returns the Table, or nil if this end has granted no lease.
func (l *leases) owned() *lease.Table {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.table
}

// EndLease ends a lease that Grant returned, and waits until that is complete.
func (c *Channel) EndLease(ctx context.Context, id lease.ID) error {
	return c.mux.leases.owned().End(ctx, id)
}

// admitLease finds the grant behind a lease for the writer, which is answering a
// frameAttachLease. Before the first answer it sends the files of the Gate.
func (b *outbox) admitLease(m *mux, id lease.ID) (*region.Grant, error) {
	l := &m.leases
	l.mu.Lock()
	table, files := l.table, l.gateFiles
	l.gateFiles = nil
	l.mu.Unlock()
	if table == nil {
		return nil, nil
	}
	var err error
	if files != nil {
		err = b.announce(m, &notice{kind: frameGate, files: files})
	}
	return table.Lookup(id), err
}

// attachLease gives access to the range that a lease's handle names.
func (m *mux) attachLease(ctx context.Context, handle []byte) (remote.Part, error) {
	terms, err := lease.ParseHandle(handle)
	if err != nil {
		return remote.Part{}, err
	}
	if terms.Channel != m.peerNonce || m.features&flagLeases == 0 {
		return remote.Part{}, fmt.Errorf("%w: a lease works only on the Channel that granted it", region.ErrRevoked)
	}
	if err := cmp.Or(m.failure(), ctx.Err()); err != nil {
		return remote.Part{}, err
	}
	base := m.leases.base(terms.Grant)
	if base.remote == nil {
		if _, err := m.pipeline.Attach(ctx, m, region.Token{}, terms.ID); err != nil {
			return remote.Part{}, err
		}
		if base = m.leases.base(terms.Grant); base.remote == nil {
			return remote.Part{}, cmp.Or(m.failure(), region.ErrRevoked)
		}
	}
	return base.remote.Leased(&terms, base.gate)
}

func (l *leases) base(grant uint64) leaseBase {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bases[grant]
}

// acceptBase records the answer to a frameAttachLease.
func (m *mux) acceptBase(grant remote.Grant, o offer, accessor remote.Accessor) {
	l := &m.leases
	var base leaseBase
	if o.way&(wayFiles|wayKey) != 0 {
		base.gate = l.gate // which only the reader sets
	}
	base.remote = m.adopt(grant, accessor)
	if o.way&wayFiles != 0 && base.gate == nil {
		// The Gate's files were lost, so the owner must check each access.
		base.remote.Close()
		base.remote = m.adopt(grant, remote.Emulated(m.pipeline, m, grant.ID))
	}
	l.mu.Lock()
	_, known := l.bases[grant.ID]
	if !known {
		l.bases[grant.ID] = base
	}
	l.mu.Unlock()
	if known { // two calls asked at once
		base.remote.Close()
	}
}

// forget drops a base whose Remote has ended.
func (l *leases) forget(r *remote.Remote) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.bases[r.ID].remote == r {
		delete(l.bases, r.ID)
	}
}

// openGate makes the Gate of a holder on rdma, unless it is there.
func (m *mux) openGate() (err error) {
	if m.fabric != nil && m.leases.gate == nil {
		confirm := func(id lease.ID) { m.post(notice{kind: frameLeaseEnded, words: words{uint64(id)}}) }
		m.leases.gate, err = lease.NewGate(confirm, m.closing)
	}
	return err
}

// receiveLease handles the frames from frameAttachLease to frameLeaseEnded.
func (m *mux) receiveLease(f frame, body []byte) error {
	l := &m.leases
	if f.kind == frameGate {
		if m.files == nil || l.gate != nil {
			return protocolError("it sends a table of leases that is out of place")
		}
		if files, err := m.files.takeFiles(2); err == nil {
			l.gate, _ = lease.OpenGate(files[0], files[1]) // without it, access is emulated
		}
		return nil
	}
	id := lease.ID(word(body, 0))
	switch {
	case !id.Valid(), f.kind != frameAttachLease && m.fabric == nil:
		return protocolError("a frame of kind %d names lease %#x", f.kind, id)
	case f.kind == frameAttachLease:
		return m.owe(reply{tag: f.tag, lease: id})
	case f.kind == frameEndLease:
		if err := m.openGate(); err != nil {
			return err
		}
		l.gate.End(id)
	default:
		if table := l.owned(); table != nil {
			table.Confirm(id)
		}
	}
	return nil
}

// close ends the leases of both sides. The mux's goroutines and operations have ended.
func (l *leases) close() {
	if l.gate != nil {
		l.gate.Close()
	}
	if table := l.owned(); table != nil {
		closeFiles(l.gateFiles)
		table.Close()
	}
}
