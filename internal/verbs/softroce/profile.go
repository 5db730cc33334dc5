package softroce

import (
	"cmp"
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// None is the limit that allows nothing, since zero means the default.
const None = -1

// A Profile gives the device the limits of some adapter. The zero value is
// the device at its best.
type Profile struct {
	// Name is the device's name, in place of DeviceName.
	Name               string
	MaxCQEntries       int // 65,536
	MaxQPRequests      int // 16,384
	CompletionVectors  int // 4
	MaxInline          int // 256, or None
	ResponderResources int // 16, or None
	InitiatorDepth     int // 16, or None
	MTU                int // 256 to 4096; the largest that the interface carries

	// Driver and InfiniBand change only what the device says of itself.
	Driver     string
	InfiniBand bool
	// DefaultTOS is the traffic class of an ID that is given none.
	DefaultTOS uint8

	// TrimInline grants MaxInline to a QP that asks for more, in place of EINVAL.
	TrimInline bool
	// FixedTimer sends a packet again only on a NAK or the ACK timeout, as most adapters do.
	FixedTimer bool
	NoResize   bool
	NoAtomics  bool

	// IWARP reports that transport and applies its rules:
	//   - a SEND that finds no receive fails both QPs;
	//   - a request that the listener's side posts before the dialer's first
	//     message has arrived fails with LocalQPError;
	//   - the dialer gets Established with its QP in RTS, and the listener's
	//     side gets it on Accept, before the dialer has gotRequest;
	//   - the destination of a READ needs RemoteWrite.
	IWARP bool
}

const maxMessage = 1 << 31

// filled replaces zeros by defaults and None by zero.
func (p Profile) filled(linkMTU int) (Profile, error) {
	p.MaxCQEntries = cmp.Or(p.MaxCQEntries, 1<<16)
	p.MaxQPRequests = cmp.Or(p.MaxQPRequests, 1<<14)
	p.CompletionVectors = cmp.Or(p.CompletionVectors, 4)
	p.MaxInline = max(cmp.Or(p.MaxInline, 256), 0)
	p.ResponderResources = max(cmp.Or(p.ResponderResources, 16), 0)
	p.InitiatorDepth = max(cmp.Or(p.InitiatorDepth, 16), 0)
	p.MTU = cmp.Or(p.MTU, linkMTU)
	switch {
	case wire.MTUCode(p.MTU) == 0 || p.MTU > linkMTU:
		return p, fmt.Errorf("MTU %d is not a power of two from 256 to %d: %w", p.MTU, linkMTU, syscall.EINVAL)
	case max(p.ResponderResources, p.InitiatorDepth) > 128:
		return p, fmt.Errorf("READ depths go up to 128: %w", syscall.EINVAL)
	case min(p.MaxCQEntries, p.MaxQPRequests, p.CompletionVectors) < 0:
		return p, fmt.Errorf("a device needs CQ entries, work requests and a completion vector: %w", syscall.EINVAL)
	}
	return p, nil
}

func (p *Profile) limits() verbs.Limits {
	return verbs.Limits{
		MaxCQEntries:       p.MaxCQEntries,
		MaxQPRequests:      p.MaxQPRequests,
		CompletionVectors:  p.CompletionVectors,
		ResponderResources: p.ResponderResources,
		InitiatorDepth:     p.InitiatorDepth,
		MaxMessage:         maxMessage,
		Atomics:            !p.NoAtomics,
	}
}
