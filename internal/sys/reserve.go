package sys

import (
	"fmt"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/units"
)

// A Cost is what an allocation takes from the limits at which the process would
// be killed or the Go runtime would abort.
type Cost struct {
	Memory       int64 // bytes that get pages
	AddressSpace int64
	Mappings     int64
}

// MappingCost is the cost of one new mapping, all of which gets pages.
func MappingCost(size int) Cost { return Cost{int64(size), int64(size), 1} }

// The program's reserve is a quarter of each limit, up to these amounts.
const (
	memoryReserve       = 256 << 20
	addressSpaceReserve = 256 << 20
	mappingsReserve     = 4096

	// An allocation of up to smallCost bytes may use half of the reserve of bytes,
	// so that buffers which have grown do not keep new connections out.
	smallCost = 128 << 10

	// A measurement is fresh for freshFor, or for costFactor times as long as it took.
	freshFor   = 50 * time.Millisecond
	costFactor = 20
)

// Spend calls allocate if the process can afford cost and still leave its program
// the reserve. Otherwise it returns an error that matches ENOMEM and names the
// limit. Most calls make only one quick system call.
func Spend(cost Cost, allocate func() error) error { return process.spend(cost, allocate) }

var process = newBudget(cgroup.Host)

// A budget has a gauge for each field of a Cost.
type budget struct {
	mu     sync.Mutex
	gauges [3]gauge
	rlimit uint64 // ulimit -v, as last seen
}

func newBudget(system cgroup.System) *budget {
	count := func(n int64) string { return strconv.FormatInt(n, 10) }
	return &budget{gauges: [...]gauge{
		{system: system, measure: memoryHeadroom, maxReserve: memoryReserve, small: smallCost, format: units.Bytes},
		{system: system, measure: addressSpaceHeadroom, maxReserve: addressSpaceReserve, small: smallCost, format: units.Bytes},
		{system: system, measure: mappingsHeadroom, maxReserve: mappingsReserve, format: count},
	}}
}

func (b *budget) spend(cost Cost, allocate func() error) error {
	amounts := [...]int64{cost.Memory, cost.AddressSpace, cost.Mappings}
	if err := b.admit(amounts); err != nil {
		return err
	}
	defer func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		for i, n := range amounts {
			b.gauges[i].pending -= n
		}
	}()
	return allocate()
}

func (b *budget) admit(amounts [3]int64) error {
	rlimit := addressSpaceLimit()
	b.mu.Lock()
	defer b.mu.Unlock()
	if g := &b.gauges[1]; rlimit != b.rlimit { // a change of this limit is cheap to notice
		b.rlimit, g.last, g.freshUntil = rlimit, headroom{}, time.Time{}
	}
	for i, n := range amounts {
		if err := b.gauges[i].check(n); err != nil {
			return err
		}
	}
	for i, n := range amounts {
		b.gauges[i].spent += n
		b.gauges[i].pending += n
	}
	return nil
}

// headroom is what is left below one limit.
type headroom struct {
	left, limit int64
	name        string
}

// A gauge follows one limit. Measuring takes longer than a dial, so the gauge
// counts what is spent, and measures again only when its figure could mislead.
type gauge struct {
	system     cgroup.System
	measure    func(cgroup.System) headroom
	format     func(int64) string
	maxReserve int64
	small      int64 // the largest amount that may use half of the reserve

	last       headroom
	freshUntil time.Time
	spent      int64 // since the last measurement
	pending    int64 // admitted, but perhaps not yet visible to a measurement
}

func (g *gauge) reserve(n int64) int64 {
	reserve := min(g.last.limit/4, g.maxReserve)
	if n <= g.small {
		return reserve / 2
	}
	return reserve
}

func (g *gauge) check(n int64) error {
	if n == 0 {
		return nil
	}
	// The program and other processes spend too, so one figure is trusted for at
	// most half of what it shows to be spare, and an old one for much less.
	now, trusted := time.Now(), (g.last.left-g.reserve(n))/2
	fresh := now.Before(g.freshUntil)
	if !fresh {
		trusted = min(trusted, g.reserve(n)/8, g.maxReserve/64)
	}
	if g.spent+n > trusted && (!fresh || g.spent > 0) {
		g.last, g.spent = g.measure(g.system), 0
		g.last.left -= g.pending
		g.freshUntil = now.Add(max(freshFor, costFactor*time.Since(now)))
	}
	if left := g.last.left - g.spent; left-n < g.reserve(n) {
		return fmt.Errorf("%s has %s left, and %s are kept in reserve for the program: %w",
			g.last.name, g.format(max(left, 0)), g.format(g.reserve(n)), syscall.ENOMEM)
	}
	return nil
}
