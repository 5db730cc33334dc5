package native

import (
	"slices"

	"github.com/verbline/verbline/internal/rdma"
)

const (
	minChunk = 256 << 10 // holds the largest Commit
	maxChunk = 1 << 20
)

// An overflow is a queue of stream bytes that do not fit in a window. It lives in
// unpinned chunks, each of which is unmapped once it has been read. Bytes that
// were added in one piece stay in one piece. The endpoint's lock guards it.
type overflow struct {
	chunks  []chunk
	length  int
	mapping bool // a chunk is being mapped
	refused bool // the last chunk could not be mapped, and none is tried until the next second
	stall   stall
}

type chunk struct {
	memory     *rdma.Memory
	start, end int // of the unread bytes
}

// room returns the free end of the last chunk.
func (o *overflow) room() []byte {
	if len(o.chunks) == 0 {
		return nil
	}
	last := &o.chunks[len(o.chunks)-1]
	return last.memory.Bytes[last.end:]
}

// add appends the first n bytes of room.
func (o *overflow) add(n int) {
	o.chunks[len(o.chunks)-1].end += n
	o.length += n
}

// first returns the oldest bytes of a queue that is not empty.
func (o *overflow) first() []byte {
	c := &o.chunks[0]
	return c.memory.Bytes[c.start:c.end:c.end]
}

// remove drops n bytes of first.
func (o *overflow) remove(n int) {
	o.chunks[0].start += n
	o.length -= n
}

// extend maps a chunk for at least need bytes in the background, and then calls then.
func (o *overflow) extend(ep *rdma.Endpoint, need int, then func()) {
	if o.mapping || o.refused {
		return
	}
	o.mapping = true
	ep.MapBuffer(max(need, min(max(o.length, minChunk), maxChunk)), func(m *rdma.Memory) {
		if o.mapping, o.refused = false, m == nil; m != nil {
			o.chunks = append(o.chunks, chunk{memory: m})
		}
		then()
	})
}

// trim unmaps the chunks that have been read, except with keepLast the last one.
func (o *overflow) trim(ep *rdma.Endpoint, keepLast bool) {
	for len(o.chunks) > 0 && o.chunks[0].start == o.chunks[0].end && (len(o.chunks) > 1 || !keepLast) {
		ep.DropWindow(o.chunks[0].memory, false)
		o.chunks = slices.Delete(o.chunks, 0, 1)
	}
}
