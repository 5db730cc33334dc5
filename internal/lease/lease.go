// Package lease lets the owner of a region grant one peer a range of it, and
// know when that peer can no longer touch the range.
//
// The owner keeps a Table of its leases on one channel. Where the holder reaches
// the memory without the owner's code, every operation passes the holder's Gate,
// which has one word for each slot of the Table. Ending a lease marks its word,
// and is complete when the word counts no operation.
//
//	Access     The words lie in      The owner learns of the end
//	emulated   nowhere               at once: it performs each access itself
//	mapped     memory that both map  from the word, or from the last operation to leave
//	device     the holder's memory   from the holder's answer to its request
package lease

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/sys"
)

// Max is the most leases that one end of a channel has at a time.
const Max = 1 << 22

// An ID names a lease on one channel: a slot in its low 24 bits, and above them
// the generation, which counts the leases that the slot has had.
type ID uint64

// A slot's word has the same generation bits, a mark, and a count of the
// operations in progress.
const (
	generationUnit = 1 << 24
	generationMask = 1<<63 - generationUnit
	endedMark      = 1 << 23
	countMask      = endedMark - 1

	wordSize  = 8
	wordsSize = Max * wordSize
)

func (id ID) slot() int          { return int(id % generationUnit) }
func (id ID) generation() uint64 { return uint64(id) & generationMask }

// Valid reports whether a Table could have issued id.
func (id ID) Valid() bool { return id.slot() < Max && id.generation() != 0 && id < 1<<63 }

func (id ID) word(words []byte) *atomic.Uint64 { return pool.Word64(words, id.slot()*wordSize) }

// mapWords maps the words of all slots, if the process can spare the address space.
// Few of them ever get pages, but a core dump would give pages to all.
func mapWords(create func() (*pool.Segment, error)) (words *pool.Segment, _ error) {
	err := sys.Spend(sys.Cost{AddressSpace: wordsSize, Mappings: 1}, func() (err error) {
		if words, err = create(); err == nil {
			pool.OmitFromDumps(words.Bytes())
		}
		return err
	})
	return words, err
}

// Terms are what a lease's handle tells its holder.
type Terms struct {
	Channel        uint64 // the nonce in the owner's hello
	ID             ID
	Grant          uint64 // the region's grant with these rights
	Offset, Length int64
	Rights         region.Rights
}

const (
	handlePrefix = "VLH\x02"
	handleSize   = len(handlePrefix) + 1 + 5*wordSize
)

// AppendHandle appends the terms as they travel.
func (t *Terms) AppendHandle(b []byte) []byte {
	b = append(append(b, handlePrefix...), byte(t.Rights))
	for _, w := range [...]uint64{t.Channel, uint64(t.ID), t.Grant, uint64(t.Offset), uint64(t.Length)} {
		b = binary.LittleEndian.AppendUint64(b, w)
	}
	return b
}

// IsHandle tells a lease's handle from a region's.
func IsHandle(handle []byte) bool {
	return len(handle) >= len(handlePrefix) && string(handle[:len(handlePrefix)]) == handlePrefix
}

var errDamaged = errors.New("the lease's handle is damaged: pass the bytes that Lease.AppendHandle appended")

// ParseHandle reads a handle for which IsHandle is true.
func ParseHandle(handle []byte) (Terms, error) {
	if len(handle) != handleSize {
		return Terms{}, fmt.Errorf("the lease's handle has %d bytes, not %d: pass the whole of it and nothing more", len(handle), handleSize)
	}
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(handle[len(handlePrefix)+1+i*wordSize:]) }
	t := Terms{word(0), ID(word(1)), word(2), int64(word(3)), int64(word(4)), region.Rights(handle[len(handlePrefix)])}
	if !t.ID.Valid() || t.Offset < 0 || t.Length < 0 || t.Rights.Check() != nil {
		return Terms{}, errDamaged
	}
	return t, nil
}
