package region

import (
	"bytes"
	"errors"
	"fmt"
)

const (
	handleMagic   = "VLH"
	handleVersion = 1
	handleSize    = len(handleMagic) + 1 + len(Token{})
)

// A Token is the secret in a handle. Each of a region's rights has its own, so
// no change to a read-only handle makes it a read-write one.
type Token [16]byte

// Handle returns the token as it travels.
func (t Token) Handle() []byte {
	return append(append([]byte(handleMagic), handleVersion), t[:]...)
}

// ParseHandle returns a handle's token.
func ParseHandle(handle []byte) (Token, error) {
	rest, ok := bytes.CutPrefix(handle, []byte(handleMagic))
	switch {
	case !ok || len(rest) == 0:
		return Token{}, errors.New("not a handle: pass the bytes that Region.Handle returned")
	case rest[0] != handleVersion:
		return Token{}, fmt.Errorf("the handle has version %d, which this release cannot read: upgrade this end", rest[0])
	case len(handle) != handleSize:
		return Token{}, fmt.Errorf("the handle has %d bytes, not %d: pass the whole of it and nothing more", len(handle), handleSize)
	}
	return Token(rest[1:]), nil
}
