package lease

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/wait"
)

// A fence keeps the holder's operations away from a lease that has ended. The
// Table's lock is held around each call.
type fence interface {
	// open lets operations use a new lease.
	open(ID) error
	// shut begins to end a lease. Unless it is idle at once, Table.Confirm follows.
	shut(ID)
	// idle reports whether a lease that has been shut is known to have no operation.
	idle(ID) bool
	// outlivesChannel reports whether operations can go on after the channel has closed.
	outlivesChannel() bool
	free()
}

// servedFence does nothing, because Table.Do checks each access under the lock.
type servedFence struct{}

func (servedFence) open(ID) error         { return nil }
func (servedFence) shut(ID)               {}
func (servedFence) idle(ID) bool          { return true }
func (servedFence) outlivesChannel() bool { return false }
func (servedFence) free()                 {}

// askingFence asks the holder's Gate, and depends on its answer.
type askingFence struct {
	servedFence
	ask func(ID)
}

func (f askingFence) shut(id ID) { f.ask(id) }
func (askingFence) idle(ID) bool { return false }

// NewServed returns a Table for a holder whose every access goes through Do.
func NewServed() *Table { return &Table{fence: servedFence{}} }

// NewAsking returns a Table for a holder with a Gate of its own. ask must not
// block. It has the Gate's End called, whose answer is passed to Confirm.
func NewAsking(ask func(ID)) *Table { return &Table{fence: askingFence{ask: ask}} }

// A Table is the owner's record of the leases that it has granted on one channel.
type Table struct {
	mu       sync.Mutex
	fence    fence // nil once freed
	records  []record
	unused   []int32 // slots
	cutOff   bool    // the holder can reach the memory only through Do
	closed   bool
	spare    *waiter
	existing int // leases whose end is not complete
}

// A record is one slot. Its lease is complete when grant is nil.
type record struct {
	id             ID
	grant          *region.Grant
	offset, length int64
	ending         bool
	waiters        *waiter
}

// A waiter is one call of End that waits.
type waiter struct {
	complete wait.Signal
	next     *waiter
}

// Grant records a new lease on a range that the caller has checked.
func (t *Table) Grant(grant *region.Grant, offset, length int64) (ID, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
		return 0, net.ErrClosed
	case len(t.unused) > 0:
	case len(t.records) == Max:
		return 0, fmt.Errorf("the channel already has the maximum of %d leases: end some", Max)
	default:
		t.unused = append(t.unused, int32(len(t.records)))
		t.records = append(t.records, record{id: ID(len(t.records))})
	}
	r := &t.records[t.unused[len(t.unused)-1]]
	id := r.id + generationUnit
	if err := t.fence.open(id); err != nil {
		return 0, err
	}
	*r = record{id: id, grant: grant, offset: offset, length: length}
	t.unused = t.unused[:len(t.unused)-1]
	t.existing++
	return id, nil
}

// find returns the record of a lease whose end is not complete, or nil.
func (t *Table) find(id ID) *record {
	if slot := id.slot(); slot < len(t.records) && t.records[slot].id == id && t.records[slot].grant != nil {
		return &t.records[slot]
	}
	return nil
}

// Lookup returns the grant behind a lease that has not begun to end, or nil.
func (t *Table) Lookup(id ID) *region.Grant {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.find(id); r != nil && !r.ending {
		return r.grant
	}
	return nil
}

// Do checks and performs an access for the holder. Its offset is in the region.
func (t *Table) Do(id ID, a region.Access) (old uint64, _ error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.find(id)
	if r == nil || r.ending {
		return 0, region.ErrRevoked
	}
	if err := a.CheckRange(r.offset, r.length); err != nil {
		return 0, err
	}
	return r.grant.Do(a)
}

// End ends a lease, and waits until that is complete. If ctx ends first, the
// lease goes on ending, and End may be called again.
func (t *Table) End(ctx context.Context, id ID) error {
	t.mu.Lock()
	r := t.find(id)
	if r == nil || t.shut(r) {
		t.mu.Unlock()
		return nil
	}
	w := t.spare
	if t.spare = nil; w == nil {
		w = &waiter{complete: wait.NewSignal()}
	}
	w.next, r.waiters = r.waiters, w
	t.mu.Unlock()
	err := w.complete.Wait(ctx)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.spare = w
	if r = t.find(id); r == nil {
		w.complete.Clear()
		return nil
	}
	at := &r.waiters
	for *at != w {
		at = &(*at).next
	}
	*at = w.next
	return err
}

// shut begins to end r's lease if need be, and reports whether the end is complete.
func (t *Table) shut(r *record) bool {
	if !r.ending {
		r.ending = true
		t.fence.shut(r.id)
	}
	if !t.cutOff && !t.fence.idle(r.id) {
		return false
	}
	t.complete(r)
	return true
}

func (t *Table) complete(r *record) {
	for w := r.waiters; w != nil; w = w.next {
		w.complete.Notify()
	}
	*r = record{id: r.id}
	t.unused = append(t.unused, int32(r.id.slot()))
	t.existing--
	t.freeIfDone()
}

func (t *Table) freeIfDone() {
	if t.closed && t.existing == 0 && t.fence != nil {
		t.fence.free()
		t.fence, t.records, t.unused = nil, nil, nil
	}
}

// Confirm takes the holder's word that an ending lease has no operation left.
func (t *Table) Confirm(id ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.find(id); r != nil && r.ending {
		t.complete(r)
	}
}

// CutOff says that the holder has lost its own way to the memory for good, so
// that no end needs to be confirmed any more.
func (t *Table) CutOff() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cutOff = true
	for i := 0; i < len(t.records); i++ { // the last completion may free the records
		if r := &t.records[i]; r.ending {
			t.complete(r)
		}
	}
}

// Close ends every lease. The channel has closed, and its link has been reset.
// What the Table holds is freed once the last end is complete.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed, t.cutOff = true, t.cutOff || !t.fence.outlivesChannel()
	for i := 0; i < len(t.records); i++ {
		if r := &t.records[i]; r.grant != nil {
			t.shut(r)
		}
	}
	t.freeIfDone()
}
