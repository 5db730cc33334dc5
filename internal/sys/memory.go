package sys

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/units"
)

// CheckMemory refuses size bytes if the host or this process's cgroup has fewer
// left. The kernel grants shared memory page by page, so without this check no
// system call would fail: the OOM killer would end a process.
func CheckMemory(size int64) error { return checkMemory(cgroup.Host, size) }

func checkMemory(system cgroup.System, size int64) error {
	room, where := hostMemory(system), "this host"
	if inCgroup, limited := system.MemoryAvailable(); limited && inCgroup < room {
		room, where = inCgroup, "this process's cgroup (see memory.max)"
	}
	if size > room {
		return fmt.Errorf("%s has %s available: %w", where, units.Bytes(room), syscall.ENOMEM)
	}
	return nil
}

// hostMemory returns the memory and swap that are available, or no limit if it cannot tell.
func hostMemory(system cgroup.System) int64 {
	text, _ := os.ReadFile(filepath.Join(string(system), "proc/meminfo"))
	if !strings.Contains(string(text), "MemAvailable:") {
		return math.MaxInt64
	}
	return kibField(string(text), "MemAvailable:") + kibField(string(text), "SwapFree:")
}

// kibField returns, in bytes, the number of KiB that follows name in a file of /proc.
func kibField(text, name string) int64 {
	var kib int64
	_, rest, _ := strings.Cut(text, name)
	_, _ = fmt.Sscan(rest, &kib)
	return kib << 10
}
