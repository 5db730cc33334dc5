package conntable

import (
	"os"
	"runtime"
	"sync"
	"time"
	"unsafe"
)

const (
	sampleEvery = time.Second
	// A sample costs microseconds of cache misses, which add up over thousands of idle
	// connections. So only every idleRefreshes-th refresh samples those.
	idleRefreshes = 10
	firstRows     = 128 // each further mapping doubles the rows
)

// A Table is the writing side. It makes its file on first use. If that or a later
// step fails, rows live on the heap, where only the process itself sees them.
type Table struct {
	limits func() string

	mu        sync.Mutex
	file      *os.File
	header    *header
	unusable  bool // closed, or the file could not be made
	mapped    int  // rows
	fresh     []Row
	free      []*Row
	sources   map[*Row]*source // of the rows in use; nil before Show
	issued    uint64
	refreshes uint64
	timer     *time.Timer // runs refresh; nil when none is due
}

// A source fills one row.
type source struct {
	sample func() Sample
	moved  uint64 // the bytes that had been read and written at the last sample
	empty  bool   // that sample was of a connection with nothing queued
}

func (s *source) fill(row *Row) {
	s.moved = row.moved()
	sample := s.sample()
	s.empty = (sample.State == Dialed || sample.State == Accepted) && sample.SendQueue == 0 && sample.RecvQueue == 0
	row.store(sample)
}

func (r *Row) moved() uint64 { return r.Read.Load() + r.Written.Load() }

// New returns a Table that shows the text of limits.
func New(limits func() string) *Table {
	return &Table{limits: limits, sources: map[*Row]*source{}}
}

// open reports whether the file is there. The caller holds mu.
func (t *Table) open() bool {
	if t.file == nil && !t.unusable {
		var mem []byte
		var err error
		if t.file, err = createFile(); err == nil {
			mem, err = t.mapPart(0, headerSize)
		}
		if t.unusable = err != nil; err == nil {
			t.header = (*header)(unsafe.Pointer(&mem[0]))
			put(t.header.limits[:], t.limits())
			copy(t.header.magic[:], magic)
		}
	}
	if !t.unusable && t.timer == nil {
		t.timer = time.AfterFunc(sampleEvery, t.refresh)
	}
	return !t.unusable
}

// mapPart maps a part of the file for as long as anybody can reach the Table.
// Whoever holds a Row holds the Table too.
func (t *Table) mapPart(offset, size int) ([]byte, error) {
	mem, unmap, err := mapFile(t.file, offset, size)
	if err == nil {
		runtime.AddCleanup(t, func(unmap func()) { unmap() }, unmap)
	}
	return mem, err
}

// NewRow returns an empty row, which is not shown until Show.
func (t *Table) NewRow() *Row {
	t.mu.Lock()
	defer t.mu.Unlock()
	row := t.takeRow()
	if row == nil {
		return new(Row)
	}
	t.sources[row] = nil
	return row
}

func (t *Table) takeRow() (row *Row) {
	if !t.open() {
		return nil
	}
	if n := len(t.free); n > 0 {
		row, t.free = t.free[n-1], t.free[:n-1]
		*row = Row{}
		return row
	}
	if len(t.fresh) == 0 && t.mapped < maxRows {
		count := max(t.mapped, firstRows)
		if mem, err := t.mapPart(headerSize+t.mapped*rowSize, count*rowSize); err == nil {
			t.fresh, t.mapped = unsafe.Slice((*Row)(unsafe.Pointer(&mem[0])), count), t.mapped+count
		}
	}
	if len(t.fresh) > 0 {
		row, t.fresh = &t.fresh[0], t.fresh[1:]
		t.header.rows.Add(1)
	}
	return row
}

// Show lists a row until Remove. sample is called under the Table's lock: now, and then
// about once a second, or less often for an idle connection.
func (t *Table) Show(row *Row, opened time.Time, remote string, sample func() Sample) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, listed := t.sources[row]; !listed {
		return
	}
	t.sources[row] = &source{sample: sample}
	row.opened = opened.UnixNano()
	put(row.remote[:], remote)
	row.store(sample())
	t.issued++
	row.last.Store(t.issued)
	row.first.Store(t.issued)
}

// Remove frees a row. Nobody may write to it afterwards.
func (t *Table) Remove(row *Row) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, listed := t.sources[row]; listed {
		row.first.Store(0)
		row.last.Store(0)
		delete(t.sources, row)
		t.free = append(t.free, row)
	}
}

func (r *Row) store(s Sample) {
	put(r.state[:], s.State)
	put(r.path[:], s.Path)
	put(r.device[:], s.Device)
	put(r.local[:], s.Local)
	r.identity.Store(s.Identity)
	r.sendQueue.Store(s.SendQueue)
	r.recvQueue.Store(s.RecvQueue)
	r.moves.Store(s.Moves)
}

// refresh samples the rows. It runs again only while there are any.
func (t *Table) refresh() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unusable {
		return
	}
	put(t.header.limits[:], t.limits())
	t.refreshes++
	for row, s := range t.sources {
		if s != nil && (!s.empty || s.moved != row.moved() || t.refreshes%idleRefreshes == 0) {
			s.fill(row)
		}
	}
	if len(t.sources) == 0 {
		t.timer = nil
	} else {
		t.timer.Reset(sampleEvery)
	}
}

// Fallback records that a dial has passed over a path.
func (t *Table) Fallback(path, reason, addr, detail string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.open() {
		return
	}
	slots := t.header.fallbacks[:]
	slot := &slots[0] // the one for this path and reason, or else the oldest
	for i := range slots {
		if s := &slots[i]; get(s.reason[:]) == reason && get(s.path[:]) == path {
			slot = s
			break
		} else if s.time < slot.time {
			slot = s
		}
	}
	if get(slot.reason[:]) != reason || get(slot.path[:]) != path {
		slot.count = 0
	}
	put(slot.path[:], path)
	put(slot.reason[:], reason)
	put(slot.addr[:], addr)
	put(slot.detail[:], detail)
	slot.time, slot.count = time.Now().UnixNano(), slot.count+1
}

// Close hides the table from readers.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.unusable = true; t.timer != nil {
		t.timer.Stop()
	}
	_ = t.file.Close() // which may be nil
}
