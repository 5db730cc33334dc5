package valkey

import (
	"encoding/binary"
	"fmt"

	"github.com/verbline/verbline/internal/rdma/immediate"
)

const messageSize = 32

// An opcode is the kind of a control message. The names are Valkey's.
type opcode uint16

const (
	getServerFeature opcode = iota
	setClientFeature
	keepalive
	registerXferMemory
)

// A message is one control message. Feature bits are left out, since none is defined.
type message struct {
	opcode   opcode
	selector uint16           // of the two feature messages
	buffer   immediate.Buffer // of registerXferMemory
}

var order = binary.BigEndian

func (m message) encode() (b [messageSize]byte) {
	order.PutUint16(b[0:], uint16(m.opcode))
	order.PutUint16(b[2:], m.selector)
	order.PutUint64(b[16:], m.buffer.Addr)
	order.PutUint32(b[24:], m.buffer.Length)
	order.PutUint32(b[28:], m.buffer.Key)
	return b
}

func parseMessage(b []byte) (message, error) {
	if len(b) != messageSize {
		return message{}, fmt.Errorf("it sent a control message of %d bytes, where Valkey's have %d", len(b), messageSize)
	}
	m := message{opcode: opcode(order.Uint16(b))}
	switch m.opcode {
	case getServerFeature, setClientFeature:
		m.selector = order.Uint16(b[2:])
	case keepalive:
	case registerXferMemory:
		m.buffer = immediate.Buffer{Addr: order.Uint64(b[16:]), Length: order.Uint32(b[24:]), Key: order.Uint32(b[28:])}
	default:
		return message{}, fmt.Errorf("it sent a control message with the unknown opcode %d", m.opcode)
	}
	return m, nil
}
