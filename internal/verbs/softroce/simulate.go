package softroce

import (
	"maps"
	"slices"
	"sync"

	"github.com/verbline/verbline/internal/verbs"
)

// This file is the seam through which package testkit/simnet injects faults.

// Kind is a type of object that the driver allocates.
type Kind string

// The kinds.
const (
	Device  Kind = "device"
	PD      Kind = "PD"
	MR      Kind = "MR"
	Channel Kind = "completion channel"
	CQ      Kind = "CQ"
	QP      Kind = "QP"
	CM      Kind = "CM channel"
	ID      Kind = "CM ID"
)

// An Object describes an allocation.
type Object struct {
	Kind Kind
	Size int // bytes of an MR, entries of a CQ
	QP   verbs.QPConfig
}

// Hooks let a test observe and overrule the driver. They run under its lock.
type Hooks interface {
	// Allocate may refuse a new object.
	Allocate(Object) error
	Release(Object)
	// WithholdsFlushes keeps failed QPs from completing their requests.
	WithholdsFlushes() bool
	// Event may change an event of the connection manager before it is queued.
	Event(*verbs.CMEvent)
}

type noHooks struct{}

func (noHooks) Allocate(Object) error  { return nil }
func (noHooks) Release(Object)         {}
func (noHooks) WithholdsFlushes() bool { return false }
func (noHooks) Event(*verbs.CMEvent)   {}

// StandIns maps a netip.Addr to the *Driver that the next New on that address returns.
var StandIns sync.Map

// State is the inside of a locked Driver.
type State struct{ d *Driver }

// WithState calls change with d locked.
func WithState(d *Driver, change func(State)) {
	d.mu.Lock()
	defer d.unlock()
	change(State{d})
}

// QPs returns the numbers of the open queue pairs, in ascending order.
func (s State) QPs() []uint32 { return slices.Sorted(maps.Keys(s.d.qps)) }

// CQs returns the open completion queues, oldest first.
func (s State) CQs() []verbs.CQ { return slices.Clone(s.d.cqs) }

// Raise queues an event on the device that owns its QP, or else on every open
// device. After DeviceFatal, those devices allocate nothing more.
func (s State) Raise(event verbs.AsyncEvent) {
	q := s.d.qps[event.QP]
	for dev := range s.d.devices {
		if q == nil || q.pd.dev == dev {
			dev.raise(event)
			dev.fatal = dev.fatal || event.Type == verbs.DeviceFatal
		}
	}
}

// Listeners counts the IDs that listen.
func (s State) Listeners() (n int) {
	for _, id := range s.d.agent.ids {
		if id.state == idListening {
			n++
		}
	}
	return n
}

// FailQP moves an open QP to the error state.
func (s State) FailQP(number uint32) { s.d.qps[number].fail() }

// FlushQP completes the requests of an open QP if it is in the error state.
func (s State) FlushQP(number uint32) { s.d.qps[number].flush() }

// Overrun breaks one of the queues that CQs returned.
func (s State) Overrun(c verbs.CQ) { c.(*cq).overrun() }

// SetPort sets the state of the port, and reports whether that changed it.
func (s State) SetPort(active bool) (changed bool) {
	changed, s.d.portDown = s.d.portDown == active, !active
	return changed
}

// Remove takes the device away.
func (s State) Remove() { s.d.remove() }

// Restore brings a removed device back, unless the driver is closed.
func (s State) Restore() { s.d.removed = s.d.closed }
