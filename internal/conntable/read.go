package conntable

import (
	"errors"
	"io"
	"slices"
	"strings"
	"time"
	"unsafe"
)

// A Snapshot is a copy of one table. Its numbers and text come from another
// process, and may be anything.
type Snapshot struct {
	Entries   []Entry
	Fallbacks []Fallback // the latest first
	Limits    []string
}

// An Entry is a copy of one row.
type Entry struct {
	Sample
	Serial        uint64 // unique in its table
	Remote        string
	Opened        time.Time
	Read, Written uint64
	BlockedSince  time.Time // zero unless a writer waits for room
}

// A Fallback is the latest of the dials that passed over a path for one reason.
type Fallback struct {
	Time                       time.Time
	Count                      uint64
	Path, Reason, Addr, Detail string
}

// parse copies a table. It reads the file and never maps it, so a file that
// shrinks meanwhile gives an error and no fault.
func parse(file io.ReaderAt) (s Snapshot, _ error) {
	h := new(header)
	if _, err := file.ReadAt(unsafe.Slice((*byte)(unsafe.Pointer(h)), unsafe.Sizeof(*h)), 0); err != nil {
		return s, err
	}
	count := h.rows.Load()
	if string(h.magic[:]) != magic || count > maxRows {
		return s, errors.New("not a table of this version")
	}
	for _, f := range h.fallbacks {
		if f.count != 0 {
			s.Fallbacks = append(s.Fallbacks, Fallback{
				time.Unix(0, f.time), f.count, get(f.path[:]), get(f.reason[:]), get(f.addr[:]), get(f.detail[:]),
			})
		}
	}
	slices.SortFunc(s.Fallbacks, func(a, b Fallback) int { return b.Time.Compare(a.Time) })
	s.Limits = strings.FieldsFunc(get(h.limits[:]), func(r rune) bool { return r == '\n' })

	rows := make([]Row, min(count, 1024))
	for done := uint64(0); done < count; done += uint64(len(rows)) {
		rows = rows[:min(uint64(len(rows)), count-done)]
		if _, err := file.ReadAt(unsafe.Slice((*byte)(unsafe.Pointer(&rows[0])), len(rows)*rowSize), int64(headerSize+done*rowSize)); err != nil {
			return s, err
		}
		for i := range rows {
			if r := &rows[i]; r.first.Load() != 0 && r.first.Load() == r.last.Load() {
				s.Entries = append(s.Entries, r.entry())
			}
		}
	}
	return s, nil
}

func (r *Row) entry() Entry {
	e := Entry{
		Sample: Sample{
			State: get(r.state[:]), Path: get(r.path[:]), Device: get(r.device[:]), Local: get(r.local[:]), Identity: r.identity.Load(),
			SendQueue: max(r.sendQueue.Load(), 0), RecvQueue: max(r.recvQueue.Load(), 0), Moves: r.moves.Load(),
		},
		Serial: r.first.Load(), Remote: get(r.remote[:]), Opened: time.Unix(0, r.opened), Read: r.Read.Load(), Written: r.Written.Load(),
	}
	if since := r.BlockedSince.Load(); since != 0 {
		e.BlockedSince = time.Unix(0, since)
	}
	return e
}
