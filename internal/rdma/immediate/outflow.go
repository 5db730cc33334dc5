package immediate

import (
	"fmt"
	"math"

	"github.com/verbline/verbline/internal/link"
)

// A Buffer is memory that its owner has published for the other side to write to.
type Buffer struct {
	Addr        uint64
	Key, Length uint32
}

// Check refuses a buffer that cannot exist.
func (b Buffer) Check() error {
	if b.Length == 0 || b.Addr > math.MaxUint64-uint64(b.Length) {
		return fmt.Errorf("it published a buffer of %d bytes at address %#x", b.Length, b.Addr)
	}
	return nil
}

// outflow is the state of the outgoing stream, in positions of that stream.
//
// Invariant: delivered <= posted <= committed <= delivered + BufferSize, and the
// targets have room for the bytes from posted to committed.
type outflow struct {
	delivered, posted, committed uint64
	// targets is what is left of the peer's buffers, in order. Those that are
	// not in use have length 0.
	targets [2]Buffer
}

// room returns the piece of the ring that the next Commit may fill. It fits one
// of the peer's buffers, so that one WRITE carries it.
func (out *outflow) room() (offset, n int) {
	waiting := out.committed - out.posted
	target := uint64(out.targets[0].Length)
	if waiting >= target {
		target += uint64(out.targets[1].Length)
	}
	offset = int(out.committed % BufferSize)
	return offset, int(min(target-waiting, out.delivered+BufferSize-out.committed, uint64(BufferSize-offset)))
}

// creditsNeeded returns the most messages that the bytes which wait to be posted
// can take: they may pass the end of the ring, and that of a target.
func (out *outflow) creditsNeeded() int {
	if out.posted == out.committed {
		return 0
	}
	return 3
}

// post takes the next piece that one WRITE can carry. It returns the piece's
// place in the ring, and where it goes.
func (out *outflow) post(limit int) (offset int, to Buffer) {
	offset, to = int(out.posted%BufferSize), out.targets[0]
	to.Length = min(to.Length, uint32(min(int(out.committed-out.posted), BufferSize-offset, limit)))
	out.posted += uint64(to.Length)
	first := &out.targets[0]
	if first.Addr, first.Length = first.Addr+uint64(to.Length), first.Length-to.Length; first.Length == 0 {
		out.targets = [2]Buffer{out.targets[1]}
	}
	return offset, to
}

// AddTarget takes a buffer that the peer has published. The protocol allows the
// peer to have most of them unfilled, which is 1 or 2.
func (s *Stream) AddTarget(b Buffer, most int) error {
	if err := b.Check(); err != nil {
		return err
	}
	for i := range most {
		if s.out.targets[i].Length == 0 {
			s.out.targets[i] = b
			s.Notify(link.Send)
			return nil
		}
	}
	return fmt.Errorf("it published a buffer while an earlier one still had room for %d bytes", s.out.targets[0].Length)
}
