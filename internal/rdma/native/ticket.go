package native

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma/tunnel"
)

// The layouts here are those of "Resuming" in docs/wire/rdma.md.
const (
	resumeMagic = "VBLM"
	requestSize = tunnel.HelloSize
	macSize     = 16
	joinSize    = 4 + macSize
	ticketSize  = 28
	railSize    = 18
	maxRails    = 7

	// What a MAC is for, so that none can stand in for another.
	macRequest = 'Q'
	macReply   = 'R'
	macFrame   = 'F'
	macJoin    = 'J'
)

var errUnknownConnection = errors.New("the request is not from the dialer of an open connection")

// A ticket is what a listener gives a dialer, so that it can resume.
type ticket struct {
	number  uint64
	secret  [16]byte
	port    uint16           // takes resumes over RDMA, on the address that was dialed
	tcpPort uint16           // takes them over TCP there, unless it is 0
	rails   []netip.AddrPort // other addresses that take them over RDMA
}

func (t *ticket) append(b []byte) []byte {
	b = append(order.AppendUint64(b, t.number), t.secret[:]...)
	b = order.AppendUint16(order.AppendUint16(b, t.port), t.tcpPort)
	for _, rail := range t.rails {
		ip := rail.Addr().As16()
		b = order.AppendUint16(append(b, ip[:]...), rail.Port())
	}
	return b
}

func parseTicket(b []byte) (t ticket, _ error) {
	if len(b) < ticketSize {
		return t, fmt.Errorf("the listener's ticket has %d bytes and needs %d", len(b), ticketSize)
	}
	t = ticket{number: order.Uint64(b), secret: [16]byte(b[8:]), port: order.Uint16(b[24:]), tcpPort: order.Uint16(b[26:])}
	for b = b[ticketSize:]; len(b) >= railSize; b = b[railSize:] {
		t.rails = append(t.rails, netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), order.Uint16(b[16:])))
	}
	return t, nil
}

// sign appends the MAC of b.
func (t *ticket) sign(purpose byte, b []byte) []byte {
	mac := hmac.New(sha256.New, t.secret[:])
	mac.Write([]byte{purpose})
	mac.Write(b)
	return append(b, mac.Sum(nil)[:macSize]...)
}

// signed reports whether b ends with the MAC of the rest.
func (t *ticket) signed(purpose byte, b []byte) bool {
	body := b[: len(b)-macSize : len(b)-macSize]
	return hmac.Equal(t.sign(purpose, body), b)
}

// The bits of resumeGreeting.place.
const (
	placeHome    = 1 << iota // the sender is on the opening of the device that it began on
	placeAdapter             // it is on that adapter, perhaps opened afresh
	placeChosen              // the dialer leaves the first rail only in order to spread
	placeStripe              // the queue pair is to be a stripe, and epoch is its number
)

// A resumeGreeting is the private data of a request to resume, and of its reply.
type resumeGreeting struct {
	receives uint8
	mtu      int
	place    uint8
	beacon   link.Key
	number   uint64
	epoch    uint32 // rises with every request, and the reply repeats it
}

func (g resumeGreeting) encode(t *ticket, purpose byte) []byte {
	b := append([]byte(resumeMagic), wireVersion, g.receives, uint8(bits.TrailingZeros(uint(g.mtu))), g.place)
	b = order.AppendUint64(order.AppendUint32(b, g.beacon.RKey), g.beacon.Addr)
	return t.sign(purpose, order.AppendUint32(order.AppendUint64(b, g.number), g.epoch))
}

// parseResumeGreeting checks all but the MAC, which needs the connection's secret.
func parseResumeGreeting(b []byte) (resumeGreeting, error) {
	if len(b) < requestSize || string(b[:4]) != resumeMagic || b[4] != wireVersion {
		return resumeGreeting{}, errors.New("the private data is not that of a resume")
	}
	g := resumeGreeting{
		receives: b[5], mtu: 1 << b[6], place: b[7],
		beacon: link.Key{RKey: order.Uint32(b[8:]), Addr: order.Uint64(b[12:])},
		number: order.Uint64(b[20:]), epoch: order.Uint32(b[28:]),
	}
	if g.receives < minDepth || g.receives > sendBuffers || g.mtu < minMTU || g.mtu > maxMTU {
		return resumeGreeting{}, fmt.Errorf("a resume names %d receives and an MTU of 2^%d bytes", b[5], b[6])
	}
	return g, nil
}

// The bits of positions.seen.
const (
	seenEnd = 1 << iota
	seenClose
	seenAnswer // Accepted or Declined
)

// positions is the payload of a Resume frame: what its sender has received.
type positions struct {
	received                       uint64 // stream bytes
	controlReceived, controlTaken  uint8  // control messages, modulo 256
	switchesReceived, switchesSent uint8  // likewise
	seen                           uint8
	epoch                          uint32
}

const (
	positionsBody = 17
	positionsSize = positionsBody + macSize
)

func (p positions) encode(t *ticket) []byte {
	b := append(order.AppendUint64(nil, p.received), p.controlReceived, p.controlTaken, p.switchesReceived, p.switchesSent, p.seen)
	return t.sign(macFrame, order.AppendUint32(b, p.epoch))
}

func parsePositions(b []byte) positions {
	return positions{order.Uint64(b), b[8], b[9], b[10], b[11], b[12], order.Uint32(b[13:])}
}
