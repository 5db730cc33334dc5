package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/procfs"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/units"
)

// An ssRow is one listener or connection.
type ssRow struct {
	PID          int           `json:"pid"`
	Process      string        `json:"process"`
	State        string        `json:"state"`
	Path         string        `json:"path"`
	Device       string        `json:"device"`
	Local        string        `json:"local"`
	Remote       string        `json:"remote"`
	Age          time.Duration `json:"age_ns"`
	BytesRead    uint64        `json:"bytes_read"`
	BytesWritten uint64        `json:"bytes_written"`
	SendQueue    int64         `json:"send_queue"`
	RecvQueue    int64         `json:"recv_queue"`
	WriteBlocked time.Duration `json:"write_blocked_ns"`
	Moves        uint64        `json:"moves"`
	ReadRate     *float64      `json:"read_bytes_per_second,omitempty"`
	WriteRate    *float64      `json:"written_bytes_per_second,omitempty"`

	key      ssKey
	identity uint64
}

// An ssKey names a row from one listing to the next.
type ssKey struct {
	pid    int
	opened int64
	serial uint64
}

func (r *ssRow) isConnection() bool {
	return r.State == conntable.Dialed || r.State == conntable.Accepted
}

// An ssProcess is a process that has a Node in use.
type ssProcess struct {
	PID       int          `json:"pid"`
	Process   string       `json:"process"`
	Fallbacks []ssFallback `json:"fallbacks"`
	Limits    []string     `json:"limits"`
}

// An ssFallback is the latest of a process's fallbacks with one path and reason.
type ssFallback struct {
	Time   time.Time `json:"time"`
	Count  uint64    `json:"count"`
	Path   string    `json:"path"`
	Reason string    `json:"reason"`
	Addr   string    `json:"addr"`
	Detail string    `json:"detail"`
}

type ssListing struct {
	at        time.Time
	rows      []ssRow
	processes []ssProcess
}

// An ssFilter lets through whatever matches all its fields that are set.
type ssFilter struct {
	pids  []int
	name  string
	ports []uint
	paths []verbline.Path
}

func (f ssFilter) hasProcess(pid int, name string) bool {
	const longestName = 15 // that the kernel keeps
	return (f.pids == nil || slices.Contains(f.pids, pid)) &&
		(f.name == "" || f.name[:min(len(f.name), longestName)] == name || f.name == strconv.Itoa(pid))
}

func (f ssFilter) has(path string, addresses ...string) bool {
	hasPort := func(address string) bool {
		at, err := netip.ParseAddrPort(address)
		return err == nil && slices.Contains(f.ports, uint(at.Port()))
	}
	return (f.ports == nil || slices.ContainsFunc(addresses, hasPort)) &&
		(f.paths == nil || slices.ContainsFunc(f.paths, func(p verbline.Path) bool { return p.String() == path }))
}

// listHost reads every table that it may, since a peer that the filter leaves
// out still makes the queues exact.
func listHost(f ssFilter) (*ssListing, error) {
	pids, err := conntable.Processes()
	if err != nil {
		return nil, err
	}
	for _, pid := range f.pids {
		if !slices.Contains(pids, pid) {
			return nil, fmt.Errorf("there is no process %d", pid)
		}
	}
	l := new(ssListing)
	for _, pid := range pids {
		tables, err := conntable.Read(pid)
		if errors.Is(err, fs.ErrPermission) && slices.Contains(f.pids, pid) {
			return nil, fmt.Errorf("cannot look into process %d: only its own user and root may", pid)
		}
		if len(tables) > 0 {
			l.add(pid, tables, f)
		}
	}
	l.at = time.Now()
	l.matchEnds()
	l.rows = slices.DeleteFunc(l.rows, func(r ssRow) bool { return !f.hasProcess(r.PID, r.Process) || !f.has(r.Path, r.Local, r.Remote) })
	slices.SortFunc(l.rows, func(a, b ssRow) int {
		return cmp.Or(cmp.Compare(a.PID, b.PID), cmp.Compare(a.key.opened, b.key.opened))
	})
	l.processes = slices.DeleteFunc(l.processes, func(p ssProcess) bool {
		narrowed := f.ports != nil || f.paths != nil
		hasRows := slices.ContainsFunc(l.rows, func(r ssRow) bool { return r.PID == p.PID })
		return !f.hasProcess(p.PID, p.Process) || narrowed && !hasRows && len(p.Fallbacks) == 0
	})
	return l, nil
}

func (l *ssListing) add(pid int, tables []conntable.Snapshot, f ssFilter) {
	now := time.Now()
	p := ssProcess{PID: pid, Fallbacks: []ssFallback{}}
	p.Process, p.Limits = describeProcess(pid)
	for _, table := range tables {
		p.Limits = append(p.Limits, table.Limits...)
		for _, fallback := range table.Fallbacks {
			if f.has(fallback.Path, fallback.Addr) {
				p.Fallbacks = append(p.Fallbacks, ssFallback(fallback))
			}
		}
		for _, e := range table.Entries {
			row := ssRow{
				PID: pid, Process: p.Process, State: e.State, Path: e.Path, Device: e.Device, Local: e.Local, Remote: e.Remote,
				Age: max(now.Sub(e.Opened), 0), BytesRead: e.Read, BytesWritten: e.Written, SendQueue: e.SendQueue, RecvQueue: e.RecvQueue,
				Moves: e.Moves, key: ssKey{pid, e.Opened.UnixNano(), e.Serial}, identity: e.Identity,
			}
			if !e.BlockedSince.IsZero() {
				row.WriteBlocked = max(now.Sub(e.BlockedSince), 1)
			}
			l.rows = append(l.rows, row)
		}
	}
	l.processes = append(l.processes, p)
}

// matchEnds works out the queues of each connection whose two ends are listed.
// The byte counts are always current, while the queues in a table are samples.
func (l *ssListing) matchEnds() {
	type linkEnd struct {
		identity uint64
		dialed   bool
	}
	ends := map[linkEnd]*ssRow{}
	for i := range l.rows {
		if r := &l.rows[i]; r.isConnection() && r.identity != 0 {
			ends[linkEnd{r.identity, r.State == conntable.Dialed}] = r
		}
	}
	for end, writer := range ends {
		if reader := ends[linkEnd{end.identity, !end.dialed}]; reader != nil {
			unread := max(int64(writer.BytesWritten-reader.BytesRead), 0) // the two were not read at one instant
			writer.SendQueue, reader.RecvQueue = unread, unread
		}
	}
}

// addRates gives each connection its rates since the last listing, which may be nil.
func (l *ssListing) addRates(last *ssListing) {
	if last == nil {
		return
	}
	before := map[ssKey]*ssRow{}
	for i := range last.rows {
		before[last.rows[i].key] = &last.rows[i]
	}
	seconds := l.at.Sub(last.at).Seconds()
	for i := range l.rows {
		if r := &l.rows[i]; r.isConnection() {
			old := cmp.Or(before[r.key], new(ssRow))
			r.ReadRate = new(float64(r.BytesRead-min(old.BytesRead, r.BytesRead)) / seconds)
			r.WriteRate = new(float64(r.BytesWritten-min(old.BytesWritten, r.BytesWritten)) / seconds)
		}
	}
}

// describeProcess returns the name of a process, and the kernel's limits that
// bound its connections. A process that has just ended has neither.
func describeProcess(pid int) (name string, limits []string) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return "", []string{}
	}
	name, _ = process.Comm()
	kernel, err := process.Limits()
	if err != nil {
		return name, []string{}
	}
	memlock := "unlimited"
	if n := int64(kernel.LockedMemory); n >= 0 {
		memlock = units.Bytes(n)
	}
	return name, []string{"memlock: " + memlock, fmt.Sprint("open files: ", kernel.OpenFiles)}
}
