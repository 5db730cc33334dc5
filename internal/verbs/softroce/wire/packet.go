// Package wire encodes and decodes RoCEv2: the InfiniBand transport headers,
// the invariant CRC, and the connection manager's datagrams. It keeps no
// protocol state and does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
)

// UDPPort is the port to which every RoCEv2 packet is sent.
const UDPPort = 4791

// Sizes in bytes.
const (
	MaxMTU = 4096

	bthSize       = 12
	rethSize      = 16
	aethSize      = 4
	dethSize      = 8
	immSize       = 4
	atomicSize    = 28
	atomicAckSize = 8
	icrcSize      = 4
)

// Mask24 cuts a PSN, a message sequence number or a QP number to its width.
const Mask24 = 1<<24 - 1

const defaultPKey = 0xffff

// Opcode says what a packet is, and so which headers it has.
type Opcode uint8

// The opcodes of a reliable connection, and the one that carries the CM.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImmediate
	SendOnly
	SendOnlyImmediate
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImmediate
	WriteOnly
	WriteOnlyImmediate
	ReadRequest
	ReadFirst
	ReadMiddle
	ReadLast
	ReadOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	SendLastInvalidate Opcode = 0x16
	SendOnlyInvalidate Opcode = 0x17
	Datagram           Opcode = 0x64
)

// IsResponse reports whether the packet travels from responder to requester.
func (o Opcode) IsResponse() bool { return o >= ReadFirst && o <= AtomicAck }

// Syndromes of an acknowledgement.
const (
	SyndromeAck       = 0x1f // with no credit count
	SyndromeRNR       = 0x20 // plus the code of the time to wait
	NakSequence       = 0x60
	NakInvalidRequest = 0x61
	NakAccess         = 0x62
	NakOperation      = 0x63
	SyndromeKind      = 0xe0 // masks a syndrome to 0, SyndromeRNR or NakSequence
)

// parts is the set of things that follow the base transport header.
type parts uint8

const (
	known parts = 1 << iota
	deth
	reth
	atomic
	aeth
	atomicAck
	immediate // or a key to invalidate, which is as long
	payload
)

var layouts = [256]parts{
	SendFirst:          known | payload,
	SendMiddle:         known | payload,
	SendLast:           known | payload,
	SendLastImmediate:  known | immediate | payload,
	SendOnly:           known | payload,
	SendOnlyImmediate:  known | immediate | payload,
	WriteFirst:         known | reth | payload,
	WriteMiddle:        known | payload,
	WriteLast:          known | payload,
	WriteLastImmediate: known | immediate | payload,
	WriteOnly:          known | reth | payload,
	WriteOnlyImmediate: known | reth | immediate | payload,
	ReadRequest:        known | reth,
	ReadFirst:          known | aeth | payload,
	ReadMiddle:         known | payload,
	ReadLast:           known | aeth | payload,
	ReadOnly:           known | aeth | payload,
	Ack:                known | aeth,
	AtomicAck:          known | aeth | atomicAck,
	CompareSwap:        known | atomic,
	FetchAdd:           known | atomic,
	SendLastInvalidate: known | immediate | payload,
	SendOnlyInvalidate: known | immediate | payload,
	Datagram:           known | deth | payload,
}

func (l parts) sizeOf(part parts, size int) int {
	if l&part == 0 {
		return 0
	}
	return size
}

func (l parts) headerSize() int {
	return bthSize + l.sizeOf(deth, dethSize) + l.sizeOf(reth, rethSize) + l.sizeOf(atomic, atomicSize) +
		l.sizeOf(aeth, aethSize) + l.sizeOf(atomicAck, atomicAckSize) + l.sizeOf(immediate, immSize)
}

// A Packet is the content of one UDP datagram. Its opcode says which fields hold.
type Packet struct {
	Opcode     Opcode
	AckRequest bool
	Syndrome   uint8
	QP         uint32 // the receiver's
	PSN        uint32
	MSN        uint32
	QKey       uint32
	SourceQP   uint32
	RKey       uint32
	Length     uint32 // of the whole WRITE or READ
	Immediate  uint32
	Addr       uint64
	SwapAdd    uint64
	Compare    uint64
	Original   uint64 // what an atomic found
	Payload    []byte
}

// Why a packet is refused. They are values so that refusing allocates nothing.
var (
	errLength  = errors.New("length does not suit the opcode")
	errOpcode  = errors.New("unknown opcode")
	errVersion = errors.New("unknown transport version")
	errPKey    = errors.New("not in the default partition")
)

var be = binary.BigEndian

// Size is the length of the encoded packet, with its padding and ICRC.
func (p *Packet) Size() int {
	return layouts[p.Opcode].headerSize() + (len(p.Payload)+3)&^3 + icrcSize
}

// Put encodes all of p but its ICRC into b, which is Size bytes long.
func (p *Packet) Put(b []byte) {
	l, pad := layouts[p.Opcode], -len(p.Payload)&3
	b[0], b[1] = byte(p.Opcode), byte(pad<<4)
	be.PutUint16(b[2:], defaultPKey)
	be.PutUint32(b[4:], p.QP&Mask24)
	be.PutUint32(b[8:], p.PSN&Mask24)
	if p.AckRequest {
		b[8] = 0x80
	}
	h := b[bthSize:l.headerSize()]
	clear(h)
	switch {
	case l&deth != 0:
		be.PutUint32(h, p.QKey)
		be.PutUint32(h[4:], p.SourceQP&Mask24)
	case l&reth != 0:
		be.PutUint64(h, p.Addr)
		be.PutUint32(h[8:], p.RKey)
		be.PutUint32(h[12:], p.Length)
	case l&atomic != 0:
		be.PutUint64(h, p.Addr)
		be.PutUint32(h[8:], p.RKey)
		be.PutUint64(h[12:], p.SwapAdd)
		be.PutUint64(h[20:], p.Compare)
	case l&aeth != 0:
		be.PutUint32(h, uint32(p.Syndrome)<<24|p.MSN&Mask24)
		if l&atomicAck != 0 {
			be.PutUint64(h[4:], p.Original)
		}
	}
	if l&immediate != 0 {
		be.PutUint32(h[len(h)-immSize:], p.Immediate)
	}
	body := b[bthSize+len(h):]
	clear(body[copy(body, p.Payload):][:pad])
}

// Parse decodes b without checking its ICRC. Payload points into b.
func (p *Packet) Parse(b []byte) error {
	if len(b) < bthSize+icrcSize || len(b)%4 != 0 {
		return errLength
	}
	l := layouts[b[0]]
	start, end := l.headerSize(), len(b)-icrcSize-int(b[1]>>4&3)
	switch {
	case l == 0:
		return errOpcode
	case b[1]&0x0f != 0:
		return errVersion
	case be.Uint16(b[2:])|0x8000 != defaultPKey: // the top bit only tells full members from limited ones
		return errPKey
	case end < start, end-start > MaxMTU, l&payload == 0 && end != start:
		return errLength
	}
	*p = Packet{
		Opcode:     Opcode(b[0]),
		QP:         be.Uint32(b[4:]) & Mask24,
		AckRequest: b[8]&0x80 != 0,
		PSN:        be.Uint32(b[8:]) & Mask24,
		Payload:    b[start:end],
	}
	h := b[bthSize:start]
	switch {
	case l&deth != 0:
		p.QKey, p.SourceQP = be.Uint32(h), be.Uint32(h[4:])&Mask24
	case l&reth != 0:
		p.Addr, p.RKey, p.Length = be.Uint64(h), be.Uint32(h[8:]), be.Uint32(h[12:])
	case l&atomic != 0:
		p.Addr, p.RKey = be.Uint64(h), be.Uint32(h[8:])
		p.SwapAdd, p.Compare = be.Uint64(h[12:]), be.Uint64(h[20:])
	case l&aeth != 0:
		p.Syndrome, p.MSN = h[0], be.Uint32(h)&Mask24
		if l&atomicAck != 0 {
			p.Original = be.Uint64(h[4:])
		}
	}
	if l&immediate != 0 {
		p.Immediate = be.Uint32(h[len(h)-immSize:])
	}
	return nil
}

// Quoted returns the opcode and the destination QP of a packet of which only
// the start may be left, as in an ICMP error.
func Quoted(b []byte) (op Opcode, qp uint32, ok bool) {
	if len(b) < bthSize {
		return 0, 0, false
	}
	return Opcode(b[0]), be.Uint32(b[4:]) & Mask24, true
}

// Distance is how far PSN a lies ahead of b; it is negative for the half of
// the circle that lies behind.
func Distance(a, b uint32) int { return int(int32((a-b)<<8) >> 8) }
