package cgroup

import (
	"strconv"
	"strings"
)

// CPULimit returns the lowest CPU quota, in cores, of this process's cgroup
// and its visible ancestors. It reads several files: call it seldom.
func CPULimit() (cores float64, limited bool) { return Host.cpuLimit() }

func (s System) cpuLimit() (cores float64, limited bool) {
	own, err := s.OfProcess("cpu", 0)
	if err != nil {
		return 0, false
	}
	for _, c := range own.Lineage() {
		var runtime, period int64
		if c.Version == 1 {
			runtime, period = c.number("cpu.cfs_quota_us"), c.number("cpu.cfs_period_us")
		} else {
			text, _ := c.read("cpu.max")
			first, second, _ := strings.Cut(text, " ")
			runtime, period = number(first), number(second)
		}
		if share := float64(runtime) / float64(period); runtime > 0 && period > 0 && (!limited || share < cores) {
			cores, limited = share, true
		}
	}
	return cores, limited
}

// noMemoryLimit is below what version 1 shows for no limit, the largest
// multiple of the page size, and above any real one.
const noMemoryLimit = 1 << 62

// MemoryAvailable returns how many more bytes this process's cgroup and its
// visible ancestors admit, counting the page cache that the kernel would
// reclaim as free. It also returns the limit that leaves the least, or 0 if
// none of them limits memory.
func (s System) MemoryAvailable() (bytes, tightest int64) {
	own, err := s.OfProcess("memory", 0)
	if err != nil {
		return 0, 0
	}
	limitFile, useFile, prefix := "memory.max", "memory.current", ""
	if own.Version == 1 {
		limitFile, useFile, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
	}
	for _, c := range own.Lineage() {
		limit := c.number(limitFile)
		if limit < 0 || limit >= noMemoryLimit {
			continue
		}
		use := c.number(useFile)
		stat, _ := c.read("memory.stat")
		for line := range strings.Lines(stat) {
			// Shared memory is on the anonymous lists, so it stays counted.
			if key, value, _ := strings.Cut(line, " "); key == prefix+"inactive_file" || key == prefix+"active_file" {
				use -= max(number(value), 0)
			}
		}
		if room := max(limit-max(use, 0), 0); tightest == 0 || room < bytes {
			bytes, tightest = room, max(limit, 1)
		}
	}
	return bytes, tightest
}

// number returns the content of one of c's files, or -1 if it holds no number.
func (c Cgroup) number(file string) int64 {
	text, _ := c.read(file)
	return number(text)
}

func number(text string) int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil {
		return -1
	}
	return n
}
