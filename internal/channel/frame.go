package channel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
)

type frameKind uint8

// The kinds of frame that a mux exchanges. The first three appear only in framed
// mode, except for a frameClose with flagGoodbye.
const (
	frameData    frameKind = iota + 1 // bytes of the message stream
	frameCredit                       // word: how many more of them may come
	frameClose                        // the stream ends here
	frameAttach                       // token
	frameGranted                      // words: grant, size, address, key; code: rights and way
	frameAccess                       // words: grant, offset, operand or length, swap; then a write's bytes; code: verb
	frameDone                         // a read's bytes, or an atomic's old word
	frameFailed                       // text; code: cause
	frameRevoked                      // word: grant

	// With flagLeases.
	frameAttachLease // word: lease; answered like frameAttach
	frameGate        // two descriptors, for lease.OpenGate
	frameEndLease    // word: lease
	frameLeaseEnded  // word: lease

	// With flagLoans, in direct mode.
	frameSegment  // words: segment, size of its buffers; on shm, a descriptor
	frameMirrored // words: segment, address, key; code: 1 if accepted
	frameWithdraw // word: segment
	frameReturned // words: segment, mask of buffers
	frameTaking   // this end accepts segments on rdma
)

const (
	frameHeaderSize = 8
	wordSize        = 8
	fixedSize       = 4 * wordSize          // of frameGranted and frameAccess
	maxData         = 64<<10 + 2*headerSize // a default fragment and its headers
	maxText         = 512
)

// bodySizes holds the least and the most bytes that follow each kind's header.
var bodySizes = [...][2]uint32{
	frameData:    {1, maxData},
	frameCredit:  {wordSize, wordSize},
	frameClose:   {0, 0},
	frameAttach:  {2 * wordSize, 2 * wordSize},
	frameGranted: {fixedSize, fixedSize},
	frameAccess:  {fixedSize, fixedSize + remote.MaxBounced},
	frameDone:    {0, remote.MaxBounced},
	frameFailed:  {0, maxText},
	frameRevoked: {wordSize, wordSize},

	frameAttachLease: {wordSize, wordSize},
	frameGate:        {0, 0},
	frameEndLease:    {wordSize, wordSize},
	frameLeaseEnded:  {wordSize, wordSize},

	frameSegment:  {2 * wordSize, 2 * wordSize},
	frameMirrored: {3 * wordSize, 3 * wordSize},
	frameWithdraw: {wordSize, wordSize},
	frameReturned: {2 * wordSize, 2 * wordSize},
	frameTaking:   {0, 0},
}

// The bits of frameGranted's code above the rights. With neither way, the
// holder sends frameAccess.
const (
	rightsMask = 3
	wayFiles   = 4  // two descriptors come with the frame
	wayKey     = 8  // the address and key are for the device
	hasAtomics = 16 // with wayKey: the owner's device has them
)

// causes are the errors that frameFailed's code stands for.
var causes = [...]error{1: region.ErrRevoked, 2: region.ErrReadOnly, 3: region.ErrOutOfRange}

// A frame is the header of one unit on a carrier.
type frame struct {
	kind frameKind
	code uint8
	tag  uint16 // pairs a reply with its request
	size int    // of the body
}

func (f frame) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint16(append(b, byte(f.kind), f.code), f.tag)
	return binary.LittleEndian.AppendUint32(b, uint32(f.size))
}

func parseFrame(b []byte) (frame, error) {
	f := frame{kind: frameKind(b[0]), code: b[1], tag: binary.LittleEndian.Uint16(b[2:])}
	size := binary.LittleEndian.Uint32(b[4:])
	if f.kind == 0 || int(f.kind) >= len(bodySizes) || size < bodySizes[f.kind][0] || size > bodySizes[f.kind][1] {
		return frame{}, protocolError("a frame has kind %d and size %d", f.kind, size)
	}
	f.size = int(size)
	return f, nil
}

// appendFrame appends a frame whose body is some words.
func appendFrame(b []byte, f frame, words ...uint64) []byte {
	f.size += wordSize * len(words)
	return appendWords(f.append(b), words...)
}

func appendWords(b []byte, words ...uint64) []byte {
	for _, w := range words {
		b = binary.LittleEndian.AppendUint64(b, w)
	}
	return b
}

func word(b []byte, index int) uint64 { return binary.LittleEndian.Uint64(b[index*wordSize:]) }

func appendFailure(b []byte, tag uint16, err error) []byte {
	for code, cause := range causes {
		if cause != nil && errors.Is(err, cause) {
			return frame{kind: frameFailed, code: uint8(code), tag: tag}.append(b)
		}
	}
	text := err.Error()
	text = text[:min(len(text), maxText)]
	return append(frame{kind: frameFailed, tag: tag, size: len(text)}.append(b), text...)
}

func parseFailure(code uint8, text []byte) error {
	if int(code) < len(causes) && causes[code] != nil {
		return causes[code]
	}
	return fmt.Errorf("the region's owner says: %s", strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, string(text)))
}
