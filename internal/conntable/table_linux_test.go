package conntable

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
)

func readOwn(t testing.TB) Snapshot {
	t.Helper()
	all, err := Read(os.Getpid())
	if err != nil || len(all) != 1 {
		t.Fatalf("%d tables, error %v", len(all), err)
	}
	return all[0]
}

func show(t *Table, remote string, sample func() Sample) *Row {
	row := t.NewRow()
	t.Show(row, time.Unix(7, 0), remote, sample)
	return row
}

func TestLayoutIsPinned(t *testing.T) {
	var r Row
	var h header
	got := []uintptr{
		unsafe.Offsetof(h.rows), unsafe.Offsetof(h.fallbacks), unsafe.Sizeof(h.fallbacks[0]), unsafe.Offsetof(h.limits),
		unsafe.Offsetof(r.Written), unsafe.Offsetof(r.BlockedSince), unsafe.Offsetof(r.local), unsafe.Offsetof(r.opened),
		unsafe.Offsetof(r.Read), unsafe.Offsetof(r.remote), unsafe.Offsetof(r.identity), unsafe.Offsetof(r.state),
		unsafe.Offsetof(r.path), unsafe.Offsetof(r.device), unsafe.Offsetof(r.last),
	}
	if want := []uintptr{8, 16, 512, 16400, 8, 16, 24, 136, 144, 152, 264, 296, 312, 320, 504}; !slices.Equal(got, want) {
		t.Errorf("the offsets are %v, want %v", got, want)
	}
}

func TestRowsComeAndGo(t *testing.T) {
	table := New(func() string { return "one\ntwo\n" })
	defer table.Close()
	var rows []*Row
	for i := range 10_000 {
		rows = append(rows, show(table, fmt.Sprint("peer ", i), func() Sample { return Sample{Path: "shm", SendQueue: int64(i)} }))
		rows[i].Written.Add(2 * i)
	}
	table.Remove(rows[0])
	table.Remove(rows[1])
	if reused := table.NewRow(); reused != rows[1] || reused.Written.Load() != 0 {
		t.Error("a free row was not reused, or not cleared")
	}
	s := readOwn(t)
	if len(s.Entries) != len(rows)-2 || !slices.Equal(s.Limits, []string{"one", "two"}) {
		t.Fatalf("%d entries, and the limits %q", len(s.Entries), s.Limits)
	}
	for i, e := range s.Entries {
		if i += 2; e.Remote != fmt.Sprint("peer ", i) || e.Written != uint64(2*i) || e.SendQueue != int64(i) || e.Opened.Unix() != 7 {
			t.Fatalf("entry %d is %+v", i, e)
		}
	}
	table.Close()
	if all, _ := Read(os.Getpid()); len(all) != 0 {
		t.Error("a closed table is still seen")
	}
}

func TestSamplesAreRefreshedOnlyWhileThereAreRows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var refreshes int64
		table := New(func() string { refreshes++; return "" })
		defer table.Close()
		row := show(table, "", func() Sample { return Sample{RecvQueue: refreshes} })
		time.Sleep(3*sampleEvery + 1)
		if got := readOwn(t).Entries[0].RecvQueue; got != 4 {
			t.Errorf("the sample is from refresh %d", got)
		}
		table.Remove(row)
		time.Sleep(time.Hour)
		if table.mu.Lock(); refreshes != 5 {
			t.Errorf("%d refreshes", refreshes)
		}
		table.mu.Unlock()
	})
}

func TestIdleConnectionsAreSampledSeldom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := New(func() string { return "" })
		defer table.Close()
		var idle, stalled, busy, listening atomic.Int32
		counted := func(calls *atomic.Int32, s Sample) *Row {
			return show(table, "", func() Sample { calls.Add(1); return s })
		}
		counted(&idle, Sample{State: Dialed})
		counted(&stalled, Sample{State: Dialed, RecvQueue: 1})
		counted(&listening, Sample{State: Listening})
		row := counted(&busy, Sample{State: Accepted})
		time.Sleep(sampleEvery / 2)
		for range 2 * idleRefreshes {
			row.Written.Add(1)
			time.Sleep(sampleEvery)
		}
		const all = 1 + 2*idleRefreshes // Show takes one
		got := []int32{idle.Load(), stalled.Load(), busy.Load(), listening.Load()}
		if want := []int32{4, all, all, all}; !slices.Equal(got, want) {
			t.Errorf("samples of an idle, a stalled and a busy connection, and of a listener: %v, want %v", got, want)
		}
	})
}

func TestFallbacksKeepTheLatestOfEachReason(t *testing.T) {
	table := New(func() string { return "" })
	defer table.Close()
	table.Fallback("rdma", "memlock", "a:1", "rare")
	for i := range 100 {
		table.Fallback("shm", "not_local", fmt.Sprint("b:", i), "")
	}
	got := readOwn(t).Fallbacks
	if len(got) != 2 || got[0].Count != 100 || got[0].Addr != "b:99" || got[1].Detail != "rare" {
		t.Errorf("got %+v", got)
	}
}

func FuzzParse(f *testing.F) {
	row := binary.NativeEndian.AppendUint64(nil, 1)
	f.Add(uint64(1), []byte{}, slices.Concat(row, make([]byte, rowSize-16), row))
	f.Add(uint64(1<<40), bytes.Repeat([]byte{0xff}, 600), []byte{})
	f.Fuzz(func(t *testing.T, count uint64, fallbacks, rows []byte) {
		file := append(binary.NativeEndian.AppendUint64([]byte(magic), count), fallbacks...)
		file = append(append(file, make([]byte, headerSize)...)[:headerSize], rows...)
		s, err := parse(bytes.NewReader(file))
		if fits := count <= uint64(len(rows)/rowSize); (err == nil) != fits || len(s.Entries) > len(rows)/rowSize {
			t.Errorf("%d entries out of %d bytes, for a count of %d: %v", len(s.Entries), len(rows), count, err)
		}
	})
}
