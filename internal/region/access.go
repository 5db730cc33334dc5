package region

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
)

// WordSize is the size and the alignment of an atomic's target.
const WordSize = 8

var errFault = errors.New("the memory has no pages there: its file has shrunk, cannot be read, or has run out of room")

// An Access is one operation on a region.
type Access struct {
	Verb    link.Verb
	Offset  int64
	Bytes   []byte // what Read fills, or Write stores
	Operand uint64 // what FetchAdd adds, or CompareSwap expects
	Swap    uint64
}

// Atomic reports whether the access works on one word.
func (a *Access) Atomic() bool { return a.Verb == link.FetchAdd || a.Verb == link.CompareSwap }

// Check returns an error unless rights on a region of that size allow the access.
func (a *Access) Check(size int64, rights Rights) error {
	if a.Verb != link.Read && rights != ReadWrite {
		return fmt.Errorf("%w: ask its owner for a ReadWrite handle", ErrReadOnly)
	}
	if err := a.CheckRange(0, size); err != nil {
		return err
	}
	if a.Atomic() && a.Offset%WordSize != 0 {
		return fmt.Errorf("an atomic's offset in the region must be a multiple of %d, not %d", WordSize, a.Offset)
	}
	return nil
}

// CheckRange returns an error unless the access lies within size bytes from start.
func (a *Access) CheckRange(start, size int64) error {
	length := int64(len(a.Bytes))
	if a.Atomic() {
		length = WordSize
	}
	if a.Offset < start || a.Offset-start > size-length {
		return fmt.Errorf("%w: %d bytes at offset %d, in a region of %d", ErrOutOfRange, length, a.Offset-start, size)
	}
	return nil
}

// perform does a checked access. Whoever else holds the file behind mem can
// take pages away, so a fault is an error and not the end of the process.
func (a *Access) perform(mem []byte) (old uint64, err error) {
	defer recoverFault(debug.SetPanicOnFault(true), &err)
	switch a.Verb {
	case link.Read:
		copy(a.Bytes, mem[a.Offset:])
	case link.Write:
		copy(mem[a.Offset:], a.Bytes)
	case link.FetchAdd:
		old = pool.Word64(mem, int(a.Offset)).Add(a.Operand) - a.Operand
	case link.CompareSwap:
		word := pool.Word64(mem, int(a.Offset))
		for old = word.Load(); old == a.Operand && !word.CompareAndSwap(old, a.Swap); {
			old = word.Load()
		}
	}
	return old, nil
}

func recoverFault(before bool, err *error) {
	debug.SetPanicOnFault(before)
	switch cause := recover().(type) {
	case nil:
	case interface{ Addr() uintptr }:
		*err = errFault
	default:
		panic(cause)
	}
}
