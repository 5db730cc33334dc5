package mesh

import (
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/pool"
)

func mustPlan(t testing.TB, procs, eager, frag int) Plan {
	t.Helper()
	plan, err := NewPlan(procs, eager, frag)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestDefaultsTakeAtMostOneMiBEach(t *testing.T) {
	var last int64
	for procs := 1; procs <= MaxProcs/4; procs++ {
		total := mustPlan(t, procs, 4<<10, 64<<10).Total()
		if procs <= 256 && total > int64(procs)<<20 {
			t.Errorf("%d processes take %d bytes", procs, total)
		}
		if total <= last || total%page != 0 {
			t.Errorf("%d processes take %d bytes, and one fewer %d", procs, total, last)
		}
		last = total
	}
}

// The layout is wire version 1: ranks built from different releases must agree.
func TestGoldenPlans(t *testing.T) {
	for _, c := range []struct {
		procs, eager, frag, ring int
		total                    int64
	}{
		{2, 4096, 65536, 32768, 921600},
		{16, 4096, 65536, 28544, 13635584},
		{16, 64, 64, 28544, 7344128},
		{256, 4096, 65536, 1664, 251691008},
		{512, 4096, 65536, 1024, 570490880},
	} {
		if p := mustPlan(t, c.procs, c.eager, c.frag); p.ring() != c.ring || p.Total() != c.total {
			t.Errorf("%+v: rings of %d in %d bytes", c, p.ring(), p.Total())
		}
	}
}

func TestBadPlans(t *testing.T) {
	for _, c := range []struct {
		procs, eager, frag int
		want               string
	}{
		{0, 1, 1, "processes"},
		{1<<31 - 1, 1, 1, "processes"},
		{2, 0, 0, "fragment size"},
		{2, 1, 1<<31 - 1, "fragment size"},
		{2, -1, 1, "eager limit"},
		{2, 4097, 4096, "eager limit"},
	} {
		if _, err := NewPlan(c.procs, c.eager, c.frag); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func FuzzPlan(f *testing.F) {
	f.Add(uint8(16), uint16(4096), uint16(65535))
	f.Add(uint8(255), uint16(417), uint16(417))
	f.Add(uint8(1), uint16(0), uint16(1))
	f.Fuzz(func(t *testing.T, procs uint8, eager, frag uint16) {
		plan, err := NewPlan(int(procs), int(eager), int(frag))
		if err != nil {
			return
		}
		for _, short := range []int{0, page + line} {
			segment, err := pool.Private(int(plan.Total()) - short)
			if err != nil {
				t.Fatal(err)
			}
			defer segment.Close()
			shares, err := plan.carve(segment)
			if (err != nil) != (short > 0) {
				t.Fatalf("%+v with %d bytes fewer: %v", plan, short, err)
			}
			if err == nil {
				if q := plan.queue(shares[procs-1], int(procs-1)); len(q.ring) < minRing || len(q.ring)%line != 0 {
					t.Fatalf("%+v has rings of %d", plan, len(q.ring))
				}
			}
		}
	})
}
