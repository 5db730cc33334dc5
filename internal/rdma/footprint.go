package rdma

import (
	"math"
	"os"
	"runtime"
	"sort"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/verbs"
)

// An adapter pins its queues, and they count against the memlock limit. These
// functions size the queues for that limit.

const (
	wantInline = 128
	// leanInline is the most that leaves a send entry on mlx5 at its least size.
	leanInline = 60
	leanSends  = 32
	// ampleMemlock is the limit from which a queue pair's size no longer matters.
	ampleMemlock = 64 << 20
)

// inlineSizes are tried in turn on a device that refuses a larger one. Several
// adapters stop at 96 or 48 bytes.
var inlineSizes = [...]int{96, 64, 48, 32, 0}

// queuePairLimits returns the inline size to ask for first, and the deepest send
// queue. A memlock of 0 is no limit. Under a tight one, a queue pair on mlx5 then
// pins 12 KiB and not 36.
func queuePairLimits(info verbs.DeviceInfo, memlock int64) (inline, sends int) {
	if info.IsMLX5() && memlock > 0 && memlock < ampleMemlock {
		return leanInline, leanSends
	}
	return wantInline, math.MaxInt
}

// minCQSize is the least to which the memlock limit lowers the size of a queue.
const minCQSize = 127

// poolConfig keeps a device's first completion queues within a sixteenth of the
// memlock limit, by their number and then by their size.
func poolConfig(info verbs.DeviceInfo, memlock int64, cqSize int) cqpool.Config {
	if memlock == 0 || info.CQBytes(cqSize) == 0 {
		return cqpool.Config{Size: cqSize}
	}
	for cqSize/2 >= minCQSize && info.CQBytes(cqSize) > memlock/16 {
		cqSize /= 2
	}
	return cqpool.Config{Size: cqSize, MaxShards: int(min(max(memlock/16/info.CQBytes(cqSize), 1), 1<<10))}
}

// ConnectionsWithin estimates how many idle connections fit in a memlock limit,
// if each has these needs and pins perConn bytes besides its queues.
func ConnectionsWithin(info verbs.DeviceInfo, memlock int64, cqSize int, needs Needs, perConn int64) int64 {
	inline, sends := queuePairLimits(info, memlock)
	needs.Sends = min(needs.Sends, sends)
	perConn += info.QPBytes(verbs.QPConfig{SendDepth: needs.Sends, RecvDepth: needs.Receives, Inline: inline})
	pool := poolConfig(info, memlock, cqSize)
	shards := min(max(pool.MaxShards, 1), runtime.GOMAXPROCS(0))
	fits := func(n int) bool {
		entries := max(pool.Size, (n+shards-1)/shards*(needs.Sends+needs.Receives))
		return int64(os.Getpagesize())+int64(n)*perConn+int64(shards)*info.CQBytes(entries) <= memlock
	}
	return int64(sort.Search(int(min(memlock/perConn, 1<<22)), func(n int) bool { return !fits(n + 1) }))
}
