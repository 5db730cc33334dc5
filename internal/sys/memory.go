package sys

import (
	"bytes"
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
// system call would fail: the OOM killer would end a process. Unlike Spend it
// keeps no reserve, so it suits memory that the program itself has asked for.
func CheckMemory(size int64) error { return checkMemory(cgroup.Host, size) }

func checkMemory(system cgroup.System, size int64) error {
	if room := memoryHeadroom(system); size > room.left {
		return fmt.Errorf("%s has %s available: %w", room.name, units.Bytes(room.left), syscall.ENOMEM)
	}
	return nil
}

// unlimited stands for a limit that is not set, or that this system does not tell.
var unlimited = headroom{left: math.MaxInt64, limit: math.MaxInt64}

// memoryHeadroom takes the tighter of the cgroup and the host, whose swap counts as memory.
func memoryHeadroom(system cgroup.System) headroom {
	room, info := unlimited, readProc(system, "meminfo")
	if kib, ok := numberAfter(info, "MemAvailable:"); ok {
		swap, _ := numberAfter(info, "SwapFree:")
		total, _ := numberAfter(info, "MemTotal:")
		room = headroom{(kib + swap) << 10, total << 10, "this host"}
	}
	if left, limit := system.MemoryAvailable(); limit > 0 && left < room.left {
		room = headroom{left, limit, "this process's cgroup (memory.max)"}
	}
	return room
}

func addressSpaceHeadroom(system cgroup.System) headroom {
	limit, ok := numberAfter(readProc(system, "self/limits"), "Max address space")
	if !ok {
		return unlimited
	}
	kib, _ := numberAfter(readProc(system, "self/status"), "\nVmSize:")
	return headroom{limit - kib<<10, limit, "the address space (ulimit -v)"}
}

func mappingsHeadroom(system cgroup.System) headroom {
	limit, ok := numberAfter(readProc(system, "sys/vm/max_map_count"), "")
	if !ok {
		return unlimited
	}
	maps, err := os.Open(filepath.Join(string(system), "proc/self/maps"))
	if err != nil {
		return unlimited
	}
	defer maps.Close()
	// The file can have megabytes, and memory may be short.
	room, piece := headroom{limit, limit, "the count of mappings (vm.max_map_count)"}, make([]byte, 4096)
	for n := 0; err == nil; n, err = maps.Read(piece) {
		room.left -= int64(bytes.Count(piece[:n], []byte{'\n'}))
	}
	return room
}

func readProc(system cgroup.System, name string) string {
	text, _ := os.ReadFile(filepath.Join(string(system), "proc", name))
	return string(text)
}

// numberAfter returns the number that follows label in text, if one does.
func numberAfter(text, label string) (n int64, ok bool) {
	_, rest, _ := strings.Cut(text, label)
	_, err := fmt.Sscan(rest, &n)
	return n, err == nil
}
