package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/doctor"
	"github.com/verbline/verbline/internal/selftest"
	"github.com/verbline/verbline/internal/units"
)

// systemTable heads a report that is meant for pasting.
func systemTable(s *doctor.System, devices []doctor.Device) *table {
	known := func(text string) string { return cmp.Or(clean(text), "unknown") }
	t := newTable("SYSTEM", "")
	t.add("verbline", known(s.Verbline))
	t.add("kernel", known(s.Kernel))
	t.add("os", known(s.OS))
	t.add("cpu", fmt.Sprintf("%d x %s", s.CPUs, known(s.CPU)))
	t.add("library", cmp.Or(clean(s.Library), "not loaded"))
	t.add("settings", cmp.Or(clean(strings.Join(s.Settings, " ")), "none"))
	for _, d := range devices {
		kind := "model " + known(d.Model) + ", driver " + known(d.Driver)
		if d.Driver == "" {
			kind = "a software device"
		}
		t.add("adapter", fmt.Sprintf("%s: %s, firmware %s", clean(d.Name), kind, known(d.Firmware)))
	}
	return t
}

// selfTestTables has a table for each run, and one of the counters that rose.
func selfTestTables(test *doctor.SelfTest, colour palette) (tables []*table) {
	paint := map[selftest.Outcome]func(string) string{
		selftest.Passed: colour.green, selftest.Unsupported: colour.dim, selftest.NotRun: colour.yellow, selftest.Failed: colour.red,
	}
	for _, run := range test.Runs {
		t := newTable("TEST", "RESULT", clean(cmp.Or(run.Device, "this host")+" against "+cmp.Or(run.Peer, "itself")))
		for _, r := range run.Results {
			if r.Outcome == selftest.Passed {
				r.Detail += ", " + units.Bytes(r.Bytes) + " checked"
			}
			addFinding(t, r.Name, paint[r.Outcome](string(r.Outcome)), r.Detail)
		}
		tables = append(tables, t)
	}
	if len(test.Counters) > 0 {
		t := newTable("COUNTER", ">ROSE BY")
		for _, name := range slices.Sorted(maps.Keys(test.Counters)) {
			t.add(clean(name), fmt.Sprint(test.Counters[name]))
		}
		tables = append(tables, t)
	}
	return tables
}

func selfTestVerdict(test *doctor.SelfTest, colour palette) string {
	switch {
	case test.Error != "":
		return colour.red("The self-test did not run: ") + test.Error + "."
	case test.Passed:
		return colour.green("The self-test passed.")
	}
	return colour.red("The self-test failed.") + " If the checks do not explain it, please paste all of this into a bug report."
}
