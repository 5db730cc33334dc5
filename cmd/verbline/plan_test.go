package main

import (
	"strconv"
	"testing"
)

func TestPlanAddsUp(t *testing.T) {
	for _, procs := range []int{8, 100, 256} {
		var report planReport
		decode(t, execute(t, "plan", "--procs", strconv.Itoa(procs), "--json").Expect(t, 0, `"total_bytes"`), &report)
		var sum int64
		for _, item := range report.Items {
			sum += item.Count * item.Size
		}
		if sum != report.TotalBytes || sum > int64(procs)<<20 || sum == 0 {
			t.Errorf("items of %d bytes in %+v", sum, report)
		}
	}
}

func TestPlanFollowsTheSettings(t *testing.T) {
	execute(t, "plan", "--procs", "16").Expect(t, 0, "fragment buffers", "13635584", "832.2 KiB a process")
	t.Setenv("VERBLINE_MAX_FRAG_SIZE", "64")
	execute(t, "plan", "--procs", "16").Expect(t, 0, "7344128", "fragments of up to 64 B")
	execute(t, "plan", "--procs", "16", "--max-frag-size", "64k").Expect(t, 0, "13635584")
	t.Setenv("VERBLINE_EAGER_LIMIT", "1M")
	execute(t, "plan", "--procs", "16").Expect(t, 1, "VERBLINE_EAGER_LIMIT")
}

func TestPlanRefusesWrongCalls(t *testing.T) {
	execute(t, "plan").Expect(t, 2, "--procs")
	execute(t, "plan", "16").Expect(t, 2)
	execute(t, "plan", "--procs", "0").Expect(t, 2, "1 to 4096")
	execute(t, "plan", "--procs", "2000000000").Expect(t, 2, "1 to 4096")
	execute(t, "plan", "--procs", "2", "--eager-limit", "0").Expect(t, 2, "cannot be 0")
	execute(t, "plan", "--procs", "2", "--eager-limit", "8k", "--max-frag-size", "4k").Expect(t, 2, "--eager-limit (8192) is above --max-frag-size")
}
