package quota

import (
	"fmt"
	"math"
	"strings"

	"github.com/verbline/verbline/internal/units"
)

// A Resource is a kind of thing that can be counted and limited. The list is fixed,
// and each device has some of them.
type Resource uint8

// The resource types. Each PD, CQ, QP and MR also counts as an HCAObject.
const (
	HCAHandle   Resource = iota // open device contexts, as the kernel counts them
	HCAObject                   // verbs objects of any kind, as the kernel counts them
	PD                          // protection domains
	CQ                          // completion queues
	QP                          // queue pairs
	MR                          // memory registrations
	PinnedBytes                 // bytes registered with a device
	SharedBytes                 // bytes of memory shared with other processes
	Conn                        // connections

	numResources
)

// Max is the value of a limit that refuses nothing. The text format spells it "max".
const Max int64 = math.MaxInt64

var resourceNames = [numResources]string{
	"hca_handle", "hca_object", "pd", "cq", "qp", "mr", "pinned_bytes", "shared_bytes", "conn",
}

// String returns the resource's key in the text format, such as "hca_handle".
func (r Resource) String() string {
	if r >= numResources {
		return fmt.Sprintf("Resource(%d)", uint8(r))
	}
	return resourceNames[r]
}

// MarshalText returns the same key as String.
func (r Resource) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads a key in any letter case.
func (r *Resource) UnmarshalText(text []byte) error {
	for i, name := range resourceNames {
		// Equal lengths keep out the non-ASCII letters that fold to ASCII ones.
		if len(text) == len(name) && strings.EqualFold(string(text), name) {
			*r = Resource(i)
			return nil
		}
	}
	return fmt.Errorf("unknown resource %.40q: the resources are %s", text, allResources)
}

func (r Resource) inBytes() bool { return r == PinnedBytes || r == SharedBytes }

// amount spells n of r for people.
func (r Resource) amount(n int64) string {
	if r.inBytes() {
		return units.Bytes(n)
	}
	return fmt.Sprint(n)
}

// counts returns the resources that a charge of r is added to.
func (r Resource) counts() resourceSet {
	switch r {
	case PD, CQ, QP, MR:
		return 1<<r | 1<<HCAObject
	default:
		return 1 << r
	}
}

// A resourceSet has bit r set for each member r.
type resourceSet uint16

const allResources resourceSet = 1<<numResources - 1

func (s resourceSet) has(r Resource) bool { return s&(1<<r) != 0 }

// all yields the members in order.
func (s resourceSet) all(yield func(Resource) bool) {
	for r := range numResources {
		if s.has(r) && !yield(r) {
			return
		}
	}
}

func (s resourceSet) String() string {
	var names []string
	for r := range s.all {
		names = append(names, r.String())
	}
	return strings.Join(names, ", ")
}
