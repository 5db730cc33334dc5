package mesh

import (
	"fmt"
	"math"
	"os"
	"strings"
	"syscall"

	"github.com/verbline/verbline/internal/units"
)

// CheckMemory refuses a segment that is larger than what the host, or a limited
// cgroup, has left. Allocating it would not fail: it would rouse the OOM killer.
func CheckMemory(plan Plan, cgroupRoom int64, limited bool) error {
	room, where := hostRoom(), "this host"
	if limited && cgroupRoom < room {
		room, where = cgroupRoom, "this process's cgroup"
	}
	if plan.Total() <= room {
		return nil
	}
	return fmt.Errorf("the shared segment for %d ranks takes %s, and %s has %s available; "+
		"lower VERBLINE_MAX_FRAG_SIZE or VERBLINE_EAGER_LIMIT, or give the job more memory: %w",
		plan.Procs, units.Bytes(plan.Total()), where, units.Bytes(room), syscall.ENOMEM)
}

func hostRoom() int64 {
	text, _ := os.ReadFile("/proc/meminfo")
	for line := range strings.Lines(string(text)) {
		var kib int64
		if _, err := fmt.Sscanf(line, "MemAvailable: %d kB", &kib); err == nil {
			return kib << 10
		}
	}
	return math.MaxInt64
}
