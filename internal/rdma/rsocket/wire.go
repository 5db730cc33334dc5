package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/immediate"
)

// The immediate value of a message has its type in the top three bits.
const (
	typeMask    = 7 << 29
	typeData    = 0 << 29 // the rest is the number of bytes
	typeCredit  = 4 << 29 // the low 16 bits are the new limit
	typeControl = 7 << 29

	controlDisconnect = typeControl
	controlKeepalive  = typeControl | 1
	controlShutdown   = typeControl | 2
)

const (
	version       = 1
	greetingSize  = 40
	flagBigEndian = 1 // the byte order of the sender's table

	descriptorSize = 16
	tableEntries   = 2
)

// A greeting is the private data of a request or a reply.
type greeting struct {
	bigEndian bool
	credits   uint16
	table     link.Key // where the peer writes the descriptors of its buffers
	entries   uint32
	buffer    immediate.Buffer // the first receive buffer
}

func (g greeting) encode() []byte {
	b := make([]byte, greetingSize)
	if b[0] = version; g.bigEndian {
		b[1] = flagBigEndian
	}
	binary.BigEndian.PutUint16(b[2:], g.credits)
	table := encodeDescriptor(immediate.Buffer{Addr: g.table.Addr, Key: g.table.RKey, Length: g.entries}, true)
	buffer := encodeDescriptor(g.buffer, true)
	copy(b[8:], table[:])
	copy(b[24:], buffer[:])
	return b
}

// parseGreeting ignores the padding, and the iomap table that may be announced.
func parseGreeting(b []byte) (greeting, error) {
	if len(b) < greetingSize || b[0] != version {
		return greeting{}, rdma.ErrOtherProtocol
	}
	table := parseDescriptor(b[8:], binary.BigEndian)
	g := greeting{
		bigEndian: b[1]&flagBigEndian != 0,
		credits:   binary.BigEndian.Uint16(b[2:]),
		table:     link.Key{Addr: table.Addr, RKey: table.Key},
		entries:   table.Length,
		buffer:    parseDescriptor(b[24:], binary.BigEndian),
	}
	switch {
	case g.credits == 0:
		return greeting{}, errors.New("the peer's rsocket greeting gives no credits")
	case g.entries < tableEntries || g.table.Addr+uint64(g.entries)*descriptorSize < g.table.Addr:
		return greeting{}, fmt.Errorf("the peer's rsocket greeting has a table of %d entries at address %#x", g.entries, g.table.Addr)
	}
	if err := g.buffer.Check(); err != nil {
		return greeting{}, fmt.Errorf("the peer's rsocket greeting is wrong: %w", err)
	}
	return g, nil
}

func encodeDescriptor(buffer immediate.Buffer, bigEndian bool) (b [descriptorSize]byte) {
	// No variable holds the byte order, since b would then escape to the heap.
	if bigEndian {
		binary.BigEndian.PutUint64(b[0:], buffer.Addr)
		binary.BigEndian.PutUint64(b[8:], uint64(buffer.Key)<<32|uint64(buffer.Length))
	} else {
		binary.LittleEndian.PutUint64(b[0:], buffer.Addr)
		binary.LittleEndian.PutUint64(b[8:], uint64(buffer.Length)<<32|uint64(buffer.Key))
	}
	return b
}

func parseDescriptor(b []byte, order binary.ByteOrder) immediate.Buffer {
	return immediate.Buffer{Addr: order.Uint64(b), Key: order.Uint32(b[8:]), Length: order.Uint32(b[12:])}
}
