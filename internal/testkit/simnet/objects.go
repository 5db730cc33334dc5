package simnet

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// Objects counts what is open. It is the zero value when nothing is.
type Objects struct {
	Devices, PDs, MRs, Channels, CQs, QPs, CMs, IDs int
	RegisteredBytes                                 int
}

func (o *Objects) count(k softroce.Kind) *int {
	return map[softroce.Kind]*int{
		softroce.Device: &o.Devices, softroce.PD: &o.PDs, softroce.MR: &o.MRs, softroce.Channel: &o.Channels,
		softroce.CQ: &o.CQs, softroce.QP: &o.QPs, softroce.CM: &o.CMs, softroce.ID: &o.IDs,
	}[k]
}

// hooks implements softroce.Hooks. The driver's lock guards it.
type hooks struct {
	live            Objects
	withholdFlushes bool
	driver          string // of the profile
	rewrite         func(*verbs.CMEvent)
	pinned, memlock int // bytes; a memlock of 0 is no limit

	failIn    int // allocations up to and including the one that fails
	failKinds []softroce.Kind
	failWith  error
}

func (h *hooks) Allocate(o softroce.Object) error {
	var err error
	if h.failIn > 0 && (len(h.failKinds) == 0 || slices.Contains(h.failKinds, o.Kind)) {
		if h.failIn--; h.failIn == 0 {
			err = h.failWith
		}
	}
	if h.memlock > 0 && h.pinned+h.pins(o) > h.memlock {
		err = syscall.ENOMEM
	}
	if err != nil {
		return fmt.Errorf("%s: allocate a %v: %w", softroce.DeviceName, o.Kind, err)
	}
	h.add(o, 1)
	return nil
}

func (h *hooks) Release(o softroce.Object) { h.add(o, -1) }

func (h *hooks) add(o softroce.Object, sign int) {
	*h.live.count(o.Kind) += sign
	h.pinned += sign * h.pins(o)
	if o.Kind == softroce.MR {
		h.live.RegisteredBytes += sign * o.Size
	}
}

// pins returns what o counts against the memlock limit.
func (h *hooks) pins(o softroce.Object) int {
	if o.Kind == softroce.MR {
		return o.Size
	}
	return queueBytes(h.driver, o)
}

func (h *hooks) Event(event *verbs.CMEvent) {
	if blankDepths(h.driver, event); h.rewrite != nil {
		h.rewrite(event)
	}
}

func (h *hooks) WithholdsFlushes() bool { return h.withholdFlushes }
