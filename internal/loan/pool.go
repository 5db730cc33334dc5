package loan

import (
	"context"
	"errors"
	"math/bits"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
)

const (
	// idlePeriod is how long a segment must go unused before it is freed, and how
	// long a Pool does not try to grow after a failure.
	idlePeriod = time.Second
	// usualLimit bounds a Pool that is asked for small buffers, so that a receiver
	// which does not read cannot make it grow to a limit meant for huge messages.
	usualLimit = 256 << 20
)

// A Receiver is how a Pool reaches its Mirror. Its methods must not block.
type Receiver interface {
	// Offer has Mirror.Add called, and takes over file, which may be nil. The
	// outcome comes back through Pool.Answered.
	Offer(shape Shape, file *os.File)
	// Withdraw has Mirror.Remove called.
	Withdraw(id int)
}

// A Pool is the sender's segments.
type Pool struct {
	config   Config
	receiver Receiver

	mu       sync.Mutex
	segments []*segment         // by ID, with gaps
	bySize   map[int][]*segment // by BufferSize
	bytes    int64
	failed   int // the smallest segment that could not be had in this idlePeriod, or 0
	closed   bool
	timer    *time.Timer // runs while there is a segment or a failure
}

// A segment's fields are guarded by its Pool's lock. Each of its buffers is
// free, or sent, or else with this end's user.
type segment struct {
	Shape
	memory
	pool    *Pool
	buffers []Buffer // nil until the memory is there
	key     link.Key // of the Mirror's copy

	pending    chan struct{} // until the receiver has answered; then closed, and nil
	free, sent uint64        // masks
	used       bool          // in this idlePeriod
}

// NewPool returns an empty Pool.
func NewPool(config Config, receiver Receiver) *Pool {
	return &Pool{config: config, receiver: receiver, bySize: map[int][]*segment{}}
}

// Get returns a Buffer of at least n bytes, or nil if the Pool is full. When the
// Pool grows, Get waits for the receiver to accept the new segment.
func (p *Pool) Get(ctx context.Context, n int) (*Buffer, error) {
	size := bufferSize(n)
	for {
		p.mu.Lock()
		b, pending := p.find(size)
		if b == nil && pending == nil {
			pending = p.grow(size)
		}
		p.mu.Unlock()
		if pending == nil {
			return b, nil
		}
		select {
		case <-pending:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// find takes a free buffer, or else names a segment of that size that is on its way.
func (p *Pool) find(size int) (_ *Buffer, pending chan struct{}) {
	segments := p.bySize[size]
	for i, s := range segments {
		if s.pending != nil {
			pending = s.pending
			continue
		}
		if s.free == 0 {
			s.collect()
		}
		if s.free != 0 {
			index := bits.TrailingZeros64(s.free)
			s.free, s.used = s.free&^(1<<index), true
			segments[0], segments[i] = s, segments[0] // the next search starts here
			return &s.buffers[index], nil
		}
	}
	return nil, pending
}

// collect takes the buffers that the receiver has returned through shared memory.
// The swap pairs with the Or in copyOf.takeBack.
func (s *segment) collect() {
	if s.sent != 0 && s.pool.config.Domain == nil {
		s.returned(pool.Word64(s.Bytes(), 0).Swap(0))
	}
}

func (s *segment) returned(mask uint64) {
	s.free, s.sent = s.free|mask&s.sent, s.sent&^mask
}

// grow adds a segment, and returns what to wait on, or nil if it may not. It
// releases the lock while it allocates.
func (p *Pool) grow(size int) chan struct{} {
	s := &segment{Shape: Shape{BufferSize: size}, pool: p, used: true}
	if p.closed || p.failed != 0 && s.size() >= p.failed || !p.makeRoom(s.size()) {
		return nil
	}
	if s.ID = slices.Index(p.segments, nil); s.ID < 0 {
		s.ID, p.segments = len(p.segments), append(p.segments, nil)
	}
	pending := make(chan struct{})
	s.pending, p.segments[s.ID], p.bySize[size] = pending, s, append(p.bySize[size], s)
	p.bytes += int64(s.size())
	if p.timer == nil {
		p.timer = time.AfterFunc(idlePeriod, p.shrink)
	}

	p.mu.Unlock()
	mem, file, err := p.config.allocate(s.size(), 0)
	p.mu.Lock()
	if err == nil {
		s.memory, s.buffers, s.free = mem, s.carve(mem.Bytes(), s), s.all()
	}
	if err != nil || p.closed {
		_ = file.Close()
		p.refuse(s)
	} else {
		p.receiver.Offer(s.Shape, file)
	}
	return pending
}

// makeRoom reports whether a segment of that size fits, if need be in place of free ones.
func (p *Pool) makeRoom(size int) bool {
	fits := func() bool {
		return p.bytes+int64(size) <= min(p.config.Limit, max(usualLimit, 4*int64(size))) &&
			(len(p.segments) < MaxSegments || slices.Contains(p.segments, nil))
	}
	for i := 0; i < len(p.segments) && !fits(); i++ {
		p.withdrawIfFree(p.segments[i])
	}
	return fits()
}

func (p *Pool) withdrawIfFree(s *segment) {
	if s == nil || s.pending != nil {
		return
	}
	if s.collect(); s.free == s.all() {
		p.receiver.Withdraw(s.ID)
		p.remove(s)
	}
}

func (p *Pool) remove(s *segment) {
	p.segments[s.ID] = nil
	p.bySize[s.BufferSize] = slices.DeleteFunc(p.bySize[s.BufferSize], func(other *segment) bool { return other == s })
	p.bytes -= int64(s.size())
	if s.buffers != nil {
		s.memory.free()
	}
}

func (s *segment) settle() {
	close(s.pending)
	s.pending = nil
}

// refuse gives up a pending segment.
func (p *Pool) refuse(s *segment) {
	s.settle()
	p.remove(s)
	if p.failed == 0 || s.size() < p.failed {
		p.failed = s.size()
	}
}

// shrink frees the segments that nobody has used since its last run.
func (p *Pool) shrink() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	for _, s := range p.segments {
		if s != nil && s.used {
			s.used = false
		} else {
			p.withdrawIfFree(s)
		}
	}
	if p.failed = 0; p.bytes > 0 {
		p.timer.Reset(idlePeriod)
	} else {
		p.timer = nil
	}
}

var errUnknownSegment = errors.New("it names a segment of loans that it was not offered")

// offered returns a segment that the receiver has been told of, or nil.
func (p *Pool) offered(id uint64) *segment {
	if id >= uint64(len(p.segments)) || p.segments[id] == nil || p.segments[id].buffers == nil {
		return nil
	}
	return p.segments[id]
}

// Answered takes the outcome of an Offer. An error means that the receiver is faulty.
func (p *Pool) Answered(id uint64, accepted bool, key link.Key) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch s := p.offered(id); {
	case p.closed:
	case s == nil || s.pending == nil:
		return errUnknownSegment
	case accepted:
		s.key = key
		s.settle()
	default:
		p.refuse(s)
	}
	return nil
}

// Returned takes back the buffers that a receiver on rdma has finished with.
func (p *Pool) Returned(id, mask uint64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.offered(id)
	if s == nil {
		return errUnknownSegment
	}
	s.returned(mask)
	return nil
}

// Stop ends growth, and with it every wait. It may be called again.
func (p *Pool) Stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	if p.timer != nil {
		p.timer.Stop()
	}
	for _, s := range p.segments {
		if s != nil && s.pending != nil && s.buffers != nil { // grow sees to one that it is allocating
			p.refuse(s)
		}
	}
}

// Close follows Stop, once the device has no operation on the Pool. It frees each
// segment as soon as this end's users have given its buffers back.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.bySize)
	p.receiver = nil
	for _, s := range p.segments {
		if s != nil && s.pending == nil {
			s.deregister()
			s.removeIfDone()
		}
	}
}

func (s *segment) removeIfDone() {
	if s.pool.receiver == nil && s.free|s.sent == s.all() {
		s.pool.remove(s)
	}
}

func (s *segment) takeBack(b *Buffer) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.free |= 1 << b.index
	s.removeIfDone()
}
