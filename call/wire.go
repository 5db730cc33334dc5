// Package call carries calls on a [verbline.Channel]: many goroutines send bytes
// at once, and each gets bytes or an error back. There is no schema. A caller's
// deadline and cancellation reach the handler.
//
// One end passes its Channel to [Server.Serve], and the other to [NewClient]. They
// take over its messages. Its Regions and leases stay usable, so a call can carry
// a handle in place of a large value.
package call

import (
	"encoding/binary"
	"fmt"
	"syscall"
	"time"
)

type kind uint8

// The kinds of message. docs/wire/call.md describes them.
const (
	kindHello   kind = iota + 1 // from the server; code: its limit on calls
	kindRequest                 // value: the timeout in nanoseconds, or 0
	kindCancel
	kindReply
	kindFailure // value: a cause; code and body: an Error
	kindGoodbye // the server has answered every request that it began
)

// The causes of a kindFailure.
const (
	causeHandler = iota
	causeDeadline
	causeCanceled
	causeShutdown
)

const (
	// HeaderSize is what a call adds to a request and to a reply. Each must fit
	// in the Channel's MaxMessageSize together with it.
	HeaderSize = 16

	helloMagic = "VLCALL\x00\x01"
	maxLimit   = 4096
	maxText    = 4096 // of an error
)

// A header starts every message.
type header struct {
	kind  kind
	slot  int // pairs a request with its answer; below the server's limit
	code  uint32
	value uint64
}

func (h header) put(b *[HeaderSize]byte) []byte {
	binary.LittleEndian.PutUint64(b[:], uint64(h.kind)|uint64(h.slot)<<16|uint64(h.code)<<32)
	binary.LittleEndian.PutUint64(b[8:], h.value)
	return b[:]
}

func (h header) bytes() []byte { return h.put(new([HeaderSize]byte)) }

func parse(message []byte) (h header, body []byte, _ error) {
	if len(message) < HeaderSize {
		return h, nil, protocolError("a message has only %d bytes", len(message))
	}
	word := binary.LittleEndian.Uint64(message)
	return header{kind(word), int(uint16(word >> 16)), uint32(word >> 32), binary.LittleEndian.Uint64(message[8:])}, message[HeaderSize:], nil
}

func hello(limit int) header {
	return header{kind: kindHello, code: uint32(limit), value: binary.LittleEndian.Uint64([]byte(helloMagic))}
}

// timeout encodes the time that is left, which needs no common clock.
func timeout(deadline time.Time, ok bool) uint64 {
	if !ok {
		return 0
	}
	return uint64(max(time.Until(deadline), 1))
}

func protocolError(format string, args ...any) error {
	return fmt.Errorf("the peer broke the call protocol: %s: %w", fmt.Sprintf(format, args...), syscall.EPROTO)
}
