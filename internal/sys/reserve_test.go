package sys

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/cgroup"
)

func nothing() error { return nil }

func TestSpendLeavesEachReserve(t *testing.T) {
	for name, c := range map[string]struct {
		files      map[string]string
		most, over Cost
	}{
		"memory.max": {map[string]string{"cg/memory.max": "67108864", "cg/memory.current": "33554432"}, Cost{Memory: 16 << 20}, Cost{Memory: 16<<20 + 1}},
		"this host":  {map[string]string{"proc/meminfo": "MemTotal: 8388608 kB\nMemAvailable: 263168 kB\n"}, Cost{Memory: 1 << 20}, Cost{Memory: 1<<20 + 1}},
		"ulimit -v": {
			map[string]string{"proc/self/limits": "Max address space  2147483648  unlimited  bytes\n", "proc/self/status": "Name: x\nVmSize: 1965952 kB\n"},
			Cost{AddressSpace: smallCost}, Cost{AddressSpace: smallCost + 1},
		},
		"vm.max_map_count": {
			map[string]string{"proc/sys/vm/max_map_count": "4000\n", "proc/self/maps": strings.Repeat("a mapping\n", 2998)},
			Cost{Mappings: 2}, Cost{Mappings: 3},
		},
	} {
		b := newBudget(fakeSystem(t, c.files))
		if err := b.spend(c.over, func() error { panic("allocated") }); !errors.Is(err, syscall.ENOMEM) || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: %+v gave %v", name, c.over, err)
		}
		// The second allocation is admitted while no measurement shows the first.
		if err := b.spend(c.most, func() error { return b.spend(c.most, nothing) }); !errors.Is(err, syscall.ENOMEM) {
			t.Errorf("%s: twice %+v gave %v", name, c.most, err)
		}
		if err := newBudget(b.gauges[0].system).spend(c.most, nothing); err != nil {
			t.Errorf("%s: %+v gave %v", name, c.most, err)
		}
	}
	if err := Spend(MappingCost(4096), nothing); err != nil {
		t.Errorf("this process cannot afford a page: %v", err)
	}
}

func TestSpendMeasuresSeldomAndRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, piece = 1 << 30, 1 << 20
		b, used, measured := newBudget(""), int64(0), 0
		b.gauges[0].measure = func(cgroup.System) headroom {
			measured++
			return headroom{left: limit - used, limit: limit}
		}
		take := func() error { return b.spend(Cost{Memory: piece}, func() error { used += piece; return nil }) }
		for range 2000 {
			_ = take()
		}
		if used != limit-memoryReserve || measured > 15 {
			t.Errorf("%d MiB were admitted, with %d measurements", used>>20, measured)
		}
		used, measured = 0, 0
		for range 3 {
			time.Sleep(time.Hour)
			if err := take(); err != nil || measured != 1 {
				t.Fatalf("after memory was freed: %v, with %d measurements", err, measured)
			}
		}
	})
}
