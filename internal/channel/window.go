package channel

import (
	"context"
	"errors"
	"math/bits"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/wait"
)

// A window has slotCount units of bounce memory. An operation takes a run of
// them, and the slot of the first.
const (
	slotCount = 64
	unitSize  = 4 << 10
	allUnits  = 1<<slotCount - 1
)

// The states of a slot that is in use.
const (
	flying    = iota
	landed    // complete has run, and leaves a token in done
	abandoned // the caller has gone, so complete frees the slot
)

// A slot is one operation in flight.
type slot struct {
	window *window
	index  int
	units  uint64 // as a mask

	op     link.Operation // with no verb, an attachment
	grant  uint64
	token  region.Token
	bounce []byte
	pin    region.Pin // held if the device uses the caller's memory
	target []byte     // the caller's, for a read's bounce; only the caller touches it
	next   *slot      // in the caller's flight
	waiter wait.Waiter
	ended  func() bool // made once, since it escapes

	state  atomic.Int32 // its swap to landed publishes err, remote and bounce
	done   chan struct{}
	err    error
	remote *Remote
}

// complete ends the operation. It never blocks.
func (s *slot) complete(err error) {
	s.err = err
	if s.state.CompareAndSwap(flying, landed) {
		s.done <- struct{}{}
		return
	}
	if s.remote != nil {
		s.remote.end(net.ErrClosed)
	}
	s.free()
}

// await waits for complete. If cancel is closed first it returns false, and the
// slot is no longer the caller's.
func (s *slot) await(cancel <-chan struct{}) bool {
	if f := s.window.fabric; f != nil && !s.ended() && !f.Spin(&s.waiter, s.ended) {
		f.Park()
		defer f.Unpark()
	}
	select {
	case <-s.done:
	case <-cancel:
		if s.state.CompareAndSwap(flying, abandoned) {
			return false
		}
		<-s.done
	}
	return true
}

func (s *slot) free() {
	s.pin.Release()
	s.pin, s.bounce, s.target, s.next, s.err, s.remote = region.Pin{}, nil, nil, nil, nil, nil
	w := s.window
	w.mu.Lock()
	defer w.mu.Unlock()
	w.idle |= s.units
	if w.closed && w.idle == allUnits {
		w.drained.Broadcast()
	}
	if w.waiting > 0 {
		w.freed.Notify()
	}
}

// A window bounds a channel's operations in flight, and owns the memory that
// they go through. An operation whose caller has gone keeps its part of that
// memory until it ends, and never touches the caller's.
type window struct {
	fabric link.Fabric
	turn   wait.Mutex  // held by the one caller that waits on freed
	freed  wait.Signal // notified by a free that saw callers waiting

	mu      sync.Mutex
	idle    uint64 // units
	waiting int
	closed  bool
	drained sync.Cond
	slots   [slotCount]*slot

	// The memory comes with the first operation that needs it.
	memoryMu     sync.Mutex
	memory       atomic.Pointer[[slotCount * unitSize]byte] // stored after the fields below
	segment      *pool.Segment
	registration link.Registration
}

func (w *window) init(fabric link.Fabric) {
	w.fabric, w.idle, w.freed, w.drained.L = fabric, allUnits, wait.NewSignal(), &w.mu
	w.turn.Init()
}

// tryTake returns a slot with up to units units, unless that would mean waiting
// or passing those who wait.
func (w *window) tryTake(units int) *slot {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.waiting > 0 {
		return nil
	}
	return w.carve(units)
}

// take waits for a slot. The caller has none in flight that only it can free.
func (w *window) take(ctx context.Context, units int) (*slot, error) {
	if s := w.tryTake(units); s != nil {
		return s, nil
	}
	w.addWaiting(1)
	defer w.addWaiting(-1)
	if !w.turn.LockUnless(ctx.Done()) {
		return nil, ctx.Err()
	}
	defer w.turn.Unlock()
	for {
		w.mu.Lock()
		s, closed := w.carve(units), w.closed
		w.mu.Unlock()
		switch {
		case s != nil:
			return s, nil
		case closed:
			return nil, net.ErrClosed
		}
		select {
		case <-w.freed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (w *window) addWaiting(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.waiting += n
}

// carve takes the first run of idle units, up to the number wanted.
func (w *window) carve(units int) *slot {
	if w.idle == 0 || w.closed {
		return nil
	}
	first := bits.TrailingZeros64(w.idle)
	units = min(units, bits.TrailingZeros64(^(w.idle >> first)))
	s := w.slots[first]
	if s == nil {
		s = &slot{window: w, index: first, done: make(chan struct{}, 1)}
		s.op.Done, s.ended = s.complete, func() bool { return s.state.Load() != flying }
		w.slots[first] = s
	}
	s.units = (1<<units - 1) << first
	w.idle &^= s.units
	s.op = link.Operation{Done: s.op.Done}
	s.state.Store(flying)
	return s
}

// useBounce points a slot at up to n bytes of the window's memory.
func (s *slot) useBounce(n int) error {
	w := s.window
	if w.memory.Load() == nil {
		if err := w.allocate(); err != nil {
			return err
		}
	}
	n = min(n, bits.OnesCount64(s.units)*unitSize)
	s.bounce = w.memory.Load()[s.index*unitSize:][:n]
	s.op.Local, s.op.LocalOffset, s.op.Length = w.registration, uint64(s.index*unitSize), uint32(n)
	return nil
}

func (w *window) allocate() error {
	w.memoryMu.Lock()
	defer w.memoryMu.Unlock()
	if w.memory.Load() != nil {
		return nil
	}
	segment, err := pool.Private(slotCount * unitSize)
	if err != nil {
		return err
	}
	if w.fabric != nil {
		if w.registration, err = w.fabric.Domain().Register(segment.Bytes(), link.Sink); err != nil {
			return errors.Join(err, segment.Close())
		}
	}
	w.segment = segment
	w.memory.Store((*[slotCount * unitSize]byte)(segment.Bytes()))
	return nil
}

// close waits for the operations in flight, which the closed link and wire
// have ended or soon will, and frees the memory.
func (w *window) close() {
	w.mu.Lock()
	w.closed = true
	w.freed.Notify()
	for w.idle != allUnits {
		w.drained.Wait()
	}
	w.mu.Unlock()
	if w.memory.Load() == nil {
		return
	}
	// Memory that a device may still hold must not go back to the system.
	if w.registration == nil || w.registration.Close() == nil {
		_ = w.segment.Close()
	}
}
