package native

import (
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma/onesided"
)

const (
	frameSize  = 1024 // one receive buffer
	headerSize = 16
	maxPayload = frameSize - headerSize
	offerSize  = 12 // of a key
	unreadSize = 4
)

// frameKind says what a frame does besides what every header does.
type frameKind uint8

const (
	frameAck     frameKind = iota + 1 // with the extension, length is receiver.held
	frameData                         // length stream bytes follow
	frameWritten                      // length stream bytes have been written to the window
	frameControl                      // a control message of length bytes follows
	frameAsk                          // asks for a window of length bytes
	frameOffer                        // grants it, with address and key; length 0 refuses
	frameSwitch                       // later bytes go to the offered window; length 0 is the base one
	frameEnd                          // the stream ends
	frameClose                        // the stream ends, and the sender reads no more

	// With the extension.
	frameAccepted // the listener's program has the connection
	frameDeclined // it never will

	// For resuming; see moving.go and replay.go.
	frameResume   // the first on a successor, with positions
	frameSwitched // confirms a Switch
	frameReset    // the sender has ended the connection, so no resume follows
	frameHold
	frameLookup // a key follows
	frameKey    // a key follows, and length is a onesided.Translation

	// For several rails; see striping.go and spread.go.
	frameWish   // from the listener; length is one of the following
	frameJoin   // the first on a stripe, with its number and a MAC
	frameParted // the sender has destroyed the stripe whose number is length
)

const (
	wishForStripes = iota + 1
	wishForFirstRail
)

const flagPartial = 1

// A header starts each SEND.
type header struct {
	kind     frameKind
	partial  bool  // the bytes stay hidden until a frame without this
	credits  uint8 // receives posted again
	taken    uint8 // control messages taken
	length   uint32
	consumed uint64 // stream bytes read so far
}

func (h header) put(b []byte) {
	b[0], b[1], b[2], b[3] = uint8(h.kind), 0, h.credits, h.taken
	if h.partial {
		b[1] = flagPartial
	}
	order.PutUint32(b[4:], h.length)
	order.PutUint64(b[8:], h.consumed)
}

// parseFrame splits a received frame, and checks all that needs no state.
func parseFrame(b []byte) (header, []byte, error) {
	if len(b) < headerSize {
		return header{}, nil, fmt.Errorf("a frame of %d bytes has no header", len(b))
	}
	h := header{
		kind:     frameKind(b[0]),
		partial:  b[1] == flagPartial,
		credits:  b[2],
		taken:    b[3],
		length:   order.Uint32(b[4:]),
		consumed: order.Uint64(b[8:]),
	}
	payload := b[headerSize:]
	var want uint32
	valid := b[1] == 0
	switch h.kind {
	case frameData:
		want, valid = h.length, h.length > 0 && b[1] <= flagPartial
	case frameWritten:
		valid = h.length > 0 && b[1] <= flagPartial
	case frameControl:
		want, valid = h.length, valid && h.length <= link.MaxControl
	case frameOffer, frameLookup:
		want = offerSize
	case frameKey:
		want, valid = offerSize, valid && h.length <= uint32(onesided.NotPinned)
	case frameJoin:
		want = joinSize
	case frameWish:
		valid = valid && (h.length == wishForStripes || h.length == wishForFirstRail)
	case frameResume:
		want = positionsSize
	case frameAck:
		if len(payload) > 0 {
			want = unreadSize
		}
	case frameAsk, frameSwitch, frameParted:
	case frameEnd, frameClose, frameAccepted, frameDeclined, frameSwitched, frameReset, frameHold:
		valid = valid && h.length == 0
	default:
		valid = false
	}
	if !valid || uint64(len(payload)) != uint64(want) {
		return header{}, nil, fmt.Errorf("malformed frame: kind %d, flags %#x, length %d, %d bytes of payload",
			h.kind, b[1], h.length, len(payload))
	}
	return h, payload, nil
}
