//go:build linux

package shm

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/verbline/verbline/internal/report"
)

// Both messages have a fixed size and start with the magic, a version and
// feature bits. The dialer gives the highest version that it speaks and the
// features that it offers; the listener answers with those that will be used.
const (
	magic        = "VLSM"
	version      = 1
	greetingSize = 64
	answerSize   = 16
)

// A greeting is the dialer's message, which carries the segment.
type greeting struct {
	identity uint64
	from, to netip.AddrPort // unset beside a Unix socket; from may lack its port
}

// A verdict is the listener's decision.
type verdict uint16

const (
	accepted verdict = iota
	refusedOtherwise
	refusedUser
	refusedQuota
	refusedResources
	refusedProtocol
	refusedAddress
)

// An answer is the listener's message.
type answer struct {
	verdict verdict
	port    uint16 // the dialer's
}

func preamble(size int) []byte {
	b := append(make([]byte, 0, size), magic...)
	b = binary.LittleEndian.AppendUint16(b, version)
	return binary.LittleEndian.AppendUint16(b, 0)
}

func (g greeting) encode() []byte {
	b := binary.LittleEndian.AppendUint64(preamble(greetingSize), g.identity)
	for _, end := range []netip.AddrPort{g.from, g.to} {
		ip := end.Addr().As16()
		b = binary.LittleEndian.AppendUint16(append(b, ip[:]...), end.Port())
	}
	return b[:greetingSize]
}

func parseGreeting(b *[greetingSize]byte) (greeting, error) {
	if string(b[:4]) != magic || binary.LittleEndian.Uint16(b[4:]) < version {
		return greeting{}, unavailable(report.Incompatible, "the dialer speaks another protocol")
	}
	end := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.LittleEndian.Uint16(b[16:]))
	}
	return greeting{identity: binary.LittleEndian.Uint64(b[8:]), from: end(b[16:]), to: end(b[34:])}, nil
}

func (a answer) encode() []byte {
	b := binary.LittleEndian.AppendUint16(preamble(answerSize), uint16(a.verdict))
	return binary.LittleEndian.AppendUint16(b, a.port)[:answerSize]
}

// parseAnswer returns the dialer's port, or why the listener refused.
func parseAnswer(b *[answerSize]byte) (uint16, error) {
	if string(b[:4]) != magic || binary.LittleEndian.Uint16(b[4:]) != version || binary.LittleEndian.Uint16(b[6:]) != 0 {
		return 0, unavailable(report.Incompatible, "the listener speaks another protocol")
	}
	reason, why := report.Refused, "its log has the cause"
	switch verdict(binary.LittleEndian.Uint16(b[8:])) {
	case accepted:
		return binary.LittleEndian.Uint16(b[10:]), nil
	case refusedUser:
		reason, why = report.OtherUser, "it does not share memory with this user; list each end's user in the other's VERBLINE_SHM_USERS"
	case refusedQuota:
		why = "it is at a quota limit"
	case refusedResources:
		why = "it is out of descriptors or memory"
	case refusedProtocol:
		reason, why = report.Incompatible, "it does not speak this version"
	case refusedAddress:
		reason, why = report.NoListener, "it does not serve this address"
	}
	return 0, unavailable(reason, "%w by the listener: %s", syscall.ECONNREFUSED, why)
}

func verdictFor(err error) verdict {
	switch report.ReasonOf(err) {
	case report.OtherUser:
		return refusedUser
	case report.Quota:
		return refusedQuota
	case report.Resources:
		return refusedResources
	case report.Incompatible:
		return refusedProtocol
	case report.NotLocal, report.NoListener:
		return refusedAddress
	}
	return refusedOtherwise
}
