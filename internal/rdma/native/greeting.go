package native

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"github.com/verbline/verbline/internal/rdma"
)

// The layouts here and in frame.go are those of docs/wire/rdma.md.
const (
	magic        = "VBLR"
	wireVersion  = 1
	preambleSize = 6 // magic, version and length, in every version
	greetingSize = 32
	portSize     = 2 // of the field that the extension may append
	refusalSize  = 7

	// featureSocket is the extension that makes a connection behave as a socket
	// does: acceptance, the receiver's account of its buffer, and an assigned port.
	featureSocket = 1 << 0
	// featureResume lets a connection move to another queue pair, and featureTCP
	// to one in a tunnel. Both need featureSocket.
	featureResume = 1 << 1
	featureTCP    = 1 << 2
	// featureRails says that both ends have further rails, so that the connection
	// may spread and stripe over them. It needs featureResume.
	featureRails = 1 << 3

	minMTU = 256
	maxMTU = 4096
)

var order = binary.LittleEndian

// A greeting is one side's parameters, sent in the CM's private data. The dialer
// names its newest version and all its features, and the listener answers
// with what they share.
type greeting struct {
	version   uint8
	receives  uint8  // posted, and so the peer's first credits
	mtu       int    // of the sender's port
	features  uint32 // each side ignores those that it does not know
	beaconKey uint32 // with beacon, a byte that the peer may READ as a keepalive
	beacon    uint64
	identity  uint64
	port      uint16 // if not 0, the dialer's port as the listener's user sees it
	ticket    string // in a reply with featureResume
}

func (g greeting) encode() []byte {
	b := append([]byte(magic), g.version, greetingSize, g.receives, uint8(bits.TrailingZeros(uint(g.mtu))))
	b = order.AppendUint32(b, g.features)
	b = order.AppendUint32(b, g.beaconKey)
	b = order.AppendUint64(b, g.beacon)
	b = order.AppendUint64(b, g.identity)
	if g.port != 0 || g.ticket != "" {
		b = append(order.AppendUint16(b, g.port), g.ticket...)
		b[5] = uint8(len(b))
	}
	return b
}

// checkPreamble checks that b holds a message of at least size bytes. The CM
// may have padded it, and a later version may have lengthened it.
func checkPreamble(b []byte, size int) error {
	switch {
	case len(b) < preambleSize || string(b[:len(magic)]) != magic:
		return rdma.ErrOtherProtocol
	case b[4] == 0:
		return errors.New("the peer's greeting has version 0")
	case int(b[5]) < size || int(b[5]) > len(b):
		return fmt.Errorf("the peer's greeting claims %d bytes, has %d and needs %d", b[5], len(b), size)
	}
	return nil
}

func parseGreeting(b []byte) (greeting, error) {
	if err := checkPreamble(b, greetingSize); err != nil {
		return greeting{}, err
	}
	g := greeting{
		version:   b[4],
		receives:  b[6],
		mtu:       1 << b[7],
		features:  order.Uint32(b[8:]),
		beaconKey: order.Uint32(b[12:]),
		beacon:    order.Uint64(b[16:]),
		identity:  order.Uint64(b[24:]),
	}
	if g.features&featureSocket != 0 && b[5] >= greetingSize+portSize {
		g.port, g.ticket = order.Uint16(b[greetingSize:]), string(b[greetingSize+portSize:b[5]])
	}
	switch {
	case g.receives < minDepth:
		return greeting{}, fmt.Errorf("the peer posts %d receives, and at least %d are needed", g.receives, minDepth)
	case g.mtu < minMTU || g.mtu > maxMTU:
		return greeting{}, fmt.Errorf("the peer's MTU of 2^%d bytes is impossible", b[7])
	}
	return g, nil
}

// A refusal tells a dialer why the listener rejected it.
type refusal uint8

const (
	refusedOther refusal = iota
	refusedGreeting
	refusedBacklog
	refusedQuota
	refusedMemlock
	refusedResources
)

func (r refusal) encode() []byte {
	return append([]byte(magic), wireVersion, refusalSize, uint8(r))
}

func parseRefusal(b []byte) (refusal, error) {
	if err := checkPreamble(b, refusalSize); err != nil {
		return 0, err
	}
	return refusal(b[6]), nil
}

func (r refusal) String() string {
	switch r {
	case refusedGreeting:
		return "it does not accept this greeting; run compatible releases at both ends"
	case refusedBacklog:
		return "its backlog is full; the server must call Accept sooner"
	case refusedQuota:
		return "it is at a resource limit; its log names the limit"
	case refusedMemlock:
		return "it is at its memlock limit; raise that there with ulimit -l or LimitMEMLOCK="
	case refusedResources:
		return "it is out of memory, descriptors or device resources"
	}
	return "its log has the cause"
}
