package selftest

import (
	"bytes"
	crand "crypto/rand"
	"fmt"
	"math/bits"
	"math/rand/v2"
)

// A sequence is endless pseudo-random data. A copy of one gives the same data.
type sequence struct{ source rand.ChaCha8 }

func newSequence() sequence {
	var seed [32]byte
	_, _ = crand.Read(seed[:]) // never fails
	return sequence{*rand.NewChaCha8(seed)}
}

// fill stores the next bytes in p, and returns p.
func (s *sequence) fill(p []byte) []byte {
	_, _ = s.source.Read(p) // never fails
	return p
}

// size returns a number from 1 to most, which is a power of two. Every order of
// magnitude is as likely as any other, so each way of sending gets its turn.
func (s *sequence) size(most int) int {
	r := rand.New(&s.source)
	return 1 + r.IntN(1<<r.IntN(bits.Len(uint(most))))
}

// compare says how got differs from want, which starts at offset in what.
func compare(what string, offset int64, got, want []byte) error {
	if len(got) != len(want) {
		return fmt.Errorf("damaged data: %s has %d bytes, not %d", what, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	first, wrong := -1, 0
	for i := range got {
		if got[i] != want[i] {
			if wrong++; first < 0 {
				first = i
			}
		}
	}
	return fmt.Errorf("damaged data: byte %d of %s is %#02x, not %#02x, and %d of %d bytes there are wrong",
		offset+int64(first), what, got[first], want[first], wrong, len(got))
}
