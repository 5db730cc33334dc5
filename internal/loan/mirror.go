package loan

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
)

// ErrFaulty marks an error that an honest sender cannot cause.
var ErrFaulty = errors.New("its loans break the rules")

// A Mirror is the receiver's side of a Pool.
type Mirror struct {
	config Config
	// giveBack has Pool.Returned called, where there is a Domain. It must not block.
	giveBack func(id int, mask uint64)

	mu     sync.Mutex
	copies map[int]*copyOf
	bytes  int64
	closed bool
}

// A copyOf is the Mirror of one segment.
type copyOf struct {
	Shape
	memory
	mirror  *Mirror
	buffers []Buffer
	held    uint64 // the buffers that this end has, as a mask; guarded by the Mirror's lock
}

// NewMirror returns an empty Mirror.
func NewMirror(config Config, giveBack func(id int, mask uint64)) *Mirror {
	return &Mirror{config: config, giveBack: giveBack, copies: map[int]*copyOf{}}
}

// Add mirrors a segment: by mapping file, or with a Domain in memory of its own,
// whose key it returns. One goroutine calls Add, Remove and then Close.
func (m *Mirror) Add(id, size uint64, file *os.File) (key link.Key, err error) {
	if id >= MaxSegments || size > uint64(m.config.Limit) || bufferSize(int(size)) != int(size) {
		return key, fmt.Errorf("%w: segment %d has buffers of %d bytes", ErrFaulty, id, size)
	}
	c := &copyOf{Shape: Shape{int(id), int(size)}, mirror: m}
	m.mu.Lock()
	taken, total := m.copies[c.ID] != nil, m.bytes+int64(c.size())
	m.mu.Unlock()
	if taken || total > m.config.Limit {
		return key, fmt.Errorf("%w: segment %d exists already, or takes the pool to %d bytes", ErrFaulty, id, total)
	}
	if m.config.Domain == nil {
		c.memory, err = attach(file, c.size())
	} else if c.memory, _, err = m.config.allocate(c.size(), link.PeerRead|link.PeerWrite); err == nil {
		key = c.registration.Key()
	}
	if err != nil {
		return key, err
	}
	c.buffers = c.carve(c.Bytes(), c)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.copies[c.ID], m.bytes = c, total
	return key, nil
}

// Remove frees a segment that the sender has withdrawn.
func (m *Mirror) Remove(id uint64) error {
	m.mu.Lock()
	c := m.copies[int(min(id, MaxSegments))]
	if c == nil || c.held != 0 {
		m.mu.Unlock()
		return fmt.Errorf("%w: it withdraws segment %d, which is unknown or in use", ErrFaulty, id)
	}
	delete(m.copies, c.ID)
	m.bytes -= int64(c.size())
	m.mu.Unlock()
	c.free()
	return nil
}

// Resolve returns the buffer in which the sender has handed over n bytes.
func (m *Mirror) Resolve(ref Reference, n int) (*Buffer, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c, index := m.copies[int(min(ref>>8, MaxSegments))], int(ref&0xff)
	if c == nil || index >= len(c.buffers) || n > c.BufferSize || c.held&(1<<index) != 0 {
		return nil, fmt.Errorf("%w: buffer %#x is unknown, in use, or shorter than %d bytes", ErrFaulty, ref, n)
	}
	c.held |= 1 << index
	return &c.buffers[index], nil
}

func (c *copyOf) takeBack(b *Buffer) {
	m, bit := c.mirror, uint64(1)<<b.index
	m.mu.Lock()
	defer m.mu.Unlock()
	switch c.held &^= bit; {
	case m.closed && c.held == 0:
		c.free()
	case m.closed:
	case m.config.Domain == nil:
		pool.Word64(c.Bytes(), 0).Or(bit)
	default:
		m.giveBack(c.ID, bit)
	}
}

// Close frees each segment as soon as this end's users have given its buffers back.
func (m *Mirror) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	for _, c := range m.copies {
		if c.deregister(); c.held == 0 {
			c.free()
		}
	}
	clear(m.copies)
}
