package simnet

import (
	"net/netip"
	"slices"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// A Profile gives a device the limits of some adapter.
type Profile = softroce.Profile

// None is the limit that allows nothing, since zero means the default.
const None = softroce.None

// A Device is a software device that a test can inspect and break. It
// implements [verbs.Driver].
type Device struct {
	*softroce.Driver
	hooks hooks
}

// OnSocket starts a device on UDP port 4791 of addr, as softroce.New does.
func OnSocket(addr netip.Addr, profile Profile) (*Device, error) {
	return start(addr, profile, softroce.Options{})
}

func start(addr netip.Addr, profile Profile, o softroce.Options) (_ *Device, err error) {
	d := &Device{hooks: hooks{driver: profile.Driver}}
	o.Profile, o.Hooks = profile, &d.hooks
	if d.Driver, err = softroce.Start(addr, o); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *Device) locked(change func(softroce.State)) { softroce.WithState(d.Driver, change) }

// StandIn makes the next Node whose Config.SoftRoCE is d's address run on d. That
// Node closes d.
func (d *Device) StandIn() netip.Addr {
	softroce.StandIns.Store(d.Addr(), d.Driver)
	return d.Addr()
}

// SetMemlock refuses, with ENOMEM, the registrations and queues that would pin
// more than limit bytes in all.
func (d *Device) SetMemlock(limit int) { d.locked(func(softroce.State) { d.hooks.memlock = limit }) }

// RewriteEvents shows each event of the connection manager to rewrite, which may
// change it, and must not block or call the device.
func (d *Device) RewriteEvents(rewrite func(*verbs.CMEvent)) {
	d.locked(func(softroce.State) { d.hooks.rewrite = rewrite })
}

// Listeners counts the IDs that listen. On an iWARP adapter, each takes a TCP port.
func (d *Device) Listeners() (n int) {
	d.locked(func(s softroce.State) { n = s.Listeners() })
	return n
}

// Live counts the objects that have been made and not closed.
func (d *Device) Live() (live Objects) {
	d.locked(func(softroce.State) { live = d.hooks.live })
	return live
}

// QPs returns the numbers of the open queue pairs, in ascending order.
func (d *Device) QPs() (numbers []uint32) {
	d.locked(func(s softroce.State) { numbers = s.QPs() })
	return numbers
}

// CQs returns the open completion queues, oldest first.
func (d *Device) CQs() (all []verbs.CQ) {
	d.locked(func(s softroce.State) { all = s.CQs() })
	return all
}

// FailAllocation makes the nth allocation from now fail with err, once. If
// kinds are given, only they count. A connection request whose ID fails is
// dropped, and comes again. An n of 0 fails nothing.
//
// The result says whether the previous call's failure was still to come.
func (d *Device) FailAllocation(n int, err error, kinds ...softroce.Kind) (pending bool) {
	d.locked(func(softroce.State) {
		h := &d.hooks
		pending = h.failIn > 0
		h.failIn, h.failWith, h.failKinds = n, err, slices.Clone(kinds)
	})
	return pending
}

// WithholdFlushes keeps QPs in the error state from reporting their flushed
// requests. Turning it off delivers those of QPs that are still open.
func (d *Device) WithholdFlushes(on bool) {
	d.locked(func(s softroce.State) {
		d.hooks.withholdFlushes = on
		for _, q := range s.QPs() {
			s.FlushQP(q)
		}
	})
}

// Inject raises an asynchronous event: on the device that owns the QP or CQ
// that it names, or else on every open one. Failures have their effect too.
// QPFatal, QPRequestError and QPAccessError put the QP in the error state.
// CQError breaks the CQ and fails its QPs. DeviceFatal fails every QP, and the
// devices now open allocate nothing more. For a port's state, see SetPort.
func (d *Device) Inject(event verbs.AsyncEvent) {
	d.locked(func(s softroce.State) {
		if event.Type == verbs.CQError && slices.Contains(s.CQs(), event.CQ) {
			s.Overrun(event.CQ)
			return
		}
		s.Raise(event)
		failsQP := event.Type == verbs.QPFatal || event.Type == verbs.QPRequestError || event.Type == verbs.QPAccessError
		for _, q := range s.QPs() {
			if event.Type == verbs.DeviceFatal || failsQP && q == event.QP {
				s.FailQP(q)
			}
		}
	})
}

// SetPort pulls or plugs the cable, and raises PortError or PortActive. QPs
// survive for as long as their retries last.
func (d *Device) SetPort(active bool) {
	event := verbs.AsyncEvent{Type: verbs.PortError, Port: 1}
	if active {
		event.Type = verbs.PortActive
	}
	d.locked(func(s softroce.State) {
		if s.SetPort(active) {
			s.Raise(event)
		}
	})
}

// Remove takes the device away as Linux does Soft-RoCE: IDs that are bound to
// it get DeviceRemoval, wildcard listeners survive, no asynchronous event comes
// and nothing is flushed. What is open stays dead even after Restore.
//
// To lose it as an adapter is lost, inject DeviceFatal first. NextEvent then
// fails once it has delivered that.
func (d *Device) Remove() { d.locked(softroce.State.Remove) }

// Restore brings a removed device back, to be opened afresh.
func (d *Device) Restore() { d.locked(softroce.State.Restore) }
