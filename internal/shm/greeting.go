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

// featureExtended brings the extended segment, with its further rings and its
// state word, and open records.
const featureExtended = 1

// The messages between the listeners on one address have the size of a greeting.
const (
	magicJoin     = "VLSJ"
	magicHandOver = "VLSH"
)

func siblingMessage(magic string, worker bool) []byte {
	b := make([]byte, greetingSize)
	if copy(b, magic); worker {
		b[len(magic)] = 1
	}
	return b
}

// A greeting is the dialer's message. It carries a basic segment, and then an
// extended one if it offers that.
type greeting struct {
	identity uint64
	from, to netip.AddrPort // unset beside a Unix socket; from may lack its port
	extended bool
	zone     uint32 // the interface of a link-local address, or 0
	reuse    bool   // the dialer would like the link to leave a spare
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
	refusedPort
)

// An answer is the listener's message.
type answer struct {
	verdict  verdict
	port     uint16 // the dialer's
	extended bool
}

func preamble(size int, extended bool) []byte {
	b := append(make([]byte, 0, size), magic...)
	b = binary.LittleEndian.AppendUint16(b, version)
	if extended {
		return append(b, featureExtended, 0)
	}
	return append(b, 0, 0)
}

func (g greeting) encode() []byte {
	b := binary.LittleEndian.AppendUint64(preamble(greetingSize, g.extended), g.identity)
	for _, end := range []netip.AddrPort{g.from, g.to} {
		ip := end.Addr().As16()
		b = binary.LittleEndian.AppendUint16(append(b, ip[:]...), end.Port())
	}
	if b = binary.LittleEndian.AppendUint32(b, g.zone); g.reuse {
		b = append(b, 1)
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
	g := greeting{identity: binary.LittleEndian.Uint64(b[8:]), from: end(b[16:]), to: end(b[34:])}
	if g.extended = b[6]&featureExtended != 0; g.extended {
		g.zone, g.reuse = binary.LittleEndian.Uint32(b[52:]), b[56]&1 != 0
	}
	return g, nil
}

func (a answer) encode() []byte {
	b := binary.LittleEndian.AppendUint16(preamble(answerSize, a.extended), uint16(a.verdict))
	return binary.LittleEndian.AppendUint16(b, a.port)[:answerSize]
}

// parseAnswer returns an answer that accepts, or why the listener refused.
func parseAnswer(b *[answerSize]byte) (answer, error) {
	if string(b[:4]) != magic || binary.LittleEndian.Uint16(b[4:]) != version || binary.LittleEndian.Uint16(b[6:])&^featureExtended != 0 {
		return answer{}, unavailable(report.Incompatible, "the listener speaks another protocol")
	}
	reason, why := report.Refused, "its log has the cause"
	switch verdict(binary.LittleEndian.Uint16(b[8:])) {
	case accepted:
		return answer{port: binary.LittleEndian.Uint16(b[10:]), extended: b[6]&featureExtended != 0}, nil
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
	case refusedPort:
		why = "another of its connections comes from this local address and port"
	}
	return answer{}, unavailable(reason, "%w by the listener: %s", syscall.ECONNREFUSED, why)
}

func verdictFor(err error) verdict {
	switch report.ReasonOf(err) {
	case report.OtherUser:
		return refusedUser
	case report.Quota:
		return refusedQuota
	case report.Resources:
		return refusedResources
	case report.InUse:
		return refusedPort
	case report.Incompatible:
		return refusedProtocol
	case report.NotLocal, report.NoListener:
		return refusedAddress
	}
	return refusedOtherwise
}
