package verbs

import (
	"math/bits"
	"os"
	"strings"
)

// IsMLX5 reports whether the device is a ConnectX-4 or later, or a function of one.
func (d DeviceInfo) IsMLX5() bool { return strings.HasPrefix(d.Driver, "mlx5_core") }

// pinsQueues is false for drivers whose queues are the kernel's own memory.
func (d DeviceInfo) pinsQueues() bool { return d.Driver != "" && d.Driver != "hfi1" }

// QPBytes returns what a queue pair pins, which counts against the memlock
// limit. For mlx5 it follows mlx5_calc_sq_size in rdma-core. For other adapters
// it is an estimate.
func (d DeviceInfo) QPBytes(c QPConfig) int64 {
	switch {
	case d.IsMLX5():
		const overhead = 192 // every send entry has room to bind a memory window
		entry := roundUp(overhead+max(16, roundUp(4+c.Inline, 16)), 64)
		return inPages(powerOfTwo(c.SendDepth*entry) + powerOfTwo(c.RecvDepth)*16)
	case d.pinsQueues():
		return inPages(powerOfTwo(c.SendDepth+1)*128) + inPages(powerOfTwo(c.RecvDepth+1)*128)
	}
	return 0
}

// CQBytes is QPBytes for a completion queue.
func (d DeviceInfo) CQBytes(entries int) int64 {
	if !d.pinsQueues() {
		return 0
	}
	return inPages(powerOfTwo(entries+1) * 64)
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
func powerOfTwo(n int) int    { return 1 << bits.Len(uint(max(n, 1)-1)) }
func inPages(n int) int64     { return int64(roundUp(n, os.Getpagesize())) }
