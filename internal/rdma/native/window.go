package native

import (
	"errors"
	"fmt"
)

const (
	baseWindow  = 32 << 10 // is not pinned, so only SENDs fill it
	firstWindow = 256 << 10
	maxWindow   = 4 << 20
)

// A window is a ring that holds the stream from position start on. The sender
// stages its bytes in a ring of the same size, at the same offsets.
type window struct {
	start uint64
	size  int // a power of two
}

func (w window) offset(position uint64) int { return int(position-w.start) & (w.size - 1) }

// piece is the most that moves in one step, so that copying in, sending and
// copying out overlap.
func (w window) piece() int { return min(max(w.size/4, 16<<10), 256<<10) }

// outflow is the sender's account of the stream, in positions that only grow.
type outflow struct {
	window
	committed uint64
	released  uint64 // may be sent
	burst     uint64 // the end of a Commit, at which the peer next shows its reader what came
	posted    uint64
	consumed  uint64 // by the peer's reader
	writes    int    // WRITEs that have not completed
	written   uint64 // while there are any, the device may read the staging from here on
}

// room returns the next free part of the staging ring. It is free at the peer too.
func (o *outflow) room() (offset, n int) {
	free := o.consumed
	if o.writes > 0 {
		free = min(free, o.written)
	}
	offset = o.offset(o.committed)
	return offset, min(o.size-int(o.committed-max(free, o.start)), o.size-offset, o.piece())
}

func (o *outflow) commit(n int, more bool) {
	o.committed += uint64(n)
	if !more || int(o.committed-o.released) >= o.piece()/2 {
		o.release()
	}
}

// release stops holding back what was committed.
func (o *outflow) release() { o.released = o.committed }

// next returns the bytes to send next, at most limit of them, in their window w.
// That is the former one only after a resume.
func (o *outflow) next(w window, limit int) (offset, n int) {
	if o.posted == o.burst {
		if o.burst = o.released; o.posted < o.start {
			o.burst = o.start
		}
	}
	offset = w.offset(o.posted)
	return offset, min(int(o.burst-o.posted), w.size-offset, limit)
}

// post accounts for n bytes from next, and reports whether their burst goes on.
func (o *outflow) post(n int, write bool) (partial bool) {
	if write {
		if o.writes == 0 {
			o.written = o.posted
		}
		o.writes++
	}
	o.posted += uint64(n)
	return o.posted != o.burst
}

// wrote accounts for the completion of the WRITE that ended at position.
func (o *outflow) wrote(position uint64) { o.writes, o.written = o.writes-1, position }

func (o *outflow) acknowledge(consumed uint64) error {
	if consumed < o.consumed || consumed > o.posted {
		return fmt.Errorf("it claims to have read %d bytes, after %d, of the %d sent", consumed, o.consumed, o.posted)
	}
	o.consumed = consumed
	return nil
}

// settled reports whether the peer has finished with every earlier window,
// which it must have before the next switch.
func (o *outflow) settled() bool { return o.consumed >= o.start }

// drained reports whether the staging ring is needed no more.
func (o *outflow) drained() bool { return o.posted == o.committed && o.writes == 0 }

func (o *outflow) switchTo(size int) { o.window = window{o.committed, size} }

// inflow is the receiver's account of the stream.
type inflow struct {
	window
	previous window // holds the unread bytes before start
	received uint64
	visible  uint64 // to the reader
	consumed uint64 // by the reader, or moved to the overflow
	reported uint64 // the last consumed that the peer was told
}

// accept returns where the next n bytes lie in the window.
func (in *inflow) accept(n uint32, partial bool) (offset int, _ error) {
	offset = in.offset(in.received)
	room := min(in.size-int(in.received-max(in.reported, in.start)), in.size-offset)
	if uint64(n) > uint64(room) {
		return 0, fmt.Errorf("it sent %d bytes where the window has room for %d", n, room)
	}
	in.received += uint64(n)
	if !partial {
		in.visible = in.received
	}
	return offset, nil
}

// crowded reports whether the window is so full that the sender may be blocked.
func (in *inflow) crowded() bool {
	return int(in.received-max(in.reported, in.start)) > in.size-in.size/4
}

// behind reports whether the reader is still in the previous window.
func (in *inflow) behind() bool { return in.consumed < in.start }

// unread returns the next bytes for the reader, in the window that it is in.
func (in *inflow) unread() (offset, n int) {
	w, end := in.window, in.visible
	if in.behind() {
		w, end = in.previous, in.start
	}
	offset = w.offset(in.consumed)
	return offset, min(int(end-in.consumed), w.size-offset)
}

// due reports whether the peer should be told of the reader's progress: every
// quarter of the window, and on leaving the previous one.
func (in *inflow) due() bool {
	return int(in.consumed-in.reported) >= in.size/4 || in.reported < in.start && !in.behind()
}

func (in *inflow) switchTo(size int) error {
	if in.reported < in.start || in.visible != in.received {
		return errors.New("it switched windows too early")
	}
	in.previous, in.window = in.window, window{in.received, size}
	return nil
}

const (
	busyBytes   = 64 << 10 // of bulk in one period
	idlePeriods = 2
	restPeriods = 5 // after a failure to grow
)

// demand measures a sender's load, in periods of about a second.
type demand struct {
	bulk    int  // bytes that did not fit in one frame, in this period and window
	starved bool // the writer ran out of room, likewise
	idle    int  // periods in a row that were not busy
	rest    int  // periods until growth is tried again
}

// wants returns the size to grow to from size, or 0. A pinned window grows only
// if it both fills and turns over: more room does not help a slow reader.
func (d *demand) wants(size int) int {
	switch {
	case d.bulk < busyBytes || d.rest > 0:
		return 0
	case size == baseWindow:
		return firstWindow
	case size < maxWindow && d.starved && d.bulk >= 2*size:
		return 4 * size
	}
	return 0
}

func (d *demand) endPeriod() {
	if d.bulk < busyBytes {
		d.idle = min(d.idle+1, idlePeriods)
	} else {
		d.idle = 0
	}
	d.bulk, d.starved, d.rest = 0, false, max(d.rest-1, 0)
}

func (d *demand) over() bool { return d.idle == idlePeriods && d.bulk < busyBytes }
