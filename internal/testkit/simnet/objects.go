package simnet

import (
	"fmt"
	"slices"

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

	failIn    int // allocations up to and including the one that fails
	failKinds []softroce.Kind
	failWith  error
}

func (h *hooks) Allocate(k softroce.Kind, bytes int) error {
	if h.failIn > 0 && (len(h.failKinds) == 0 || slices.Contains(h.failKinds, k)) {
		if h.failIn--; h.failIn == 0 {
			return fmt.Errorf("%s: allocate a %v: %w", softroce.DeviceName, k, h.failWith)
		}
	}
	*h.live.count(k)++
	h.live.RegisteredBytes += bytes
	return nil
}

func (h *hooks) Release(k softroce.Kind, bytes int) {
	*h.live.count(k)--
	h.live.RegisteredBytes -= bytes
}

func (h *hooks) WithholdsFlushes() bool { return h.withholdFlushes }
