//go:build kernel

package doctor_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/doctor"
	"github.com/verbline/verbline/internal/selftest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// Both ends run as a first user would: without root, and under the usual memlock limit.
func TestKernelDoctorSelfTest(t *testing.T) {
	expectPassed := func(t *testing.T, args ...string) {
		report := examine(t, command(t, args...).Env("VERBLINE_IWARP=1").Unprivileged(8<<20), 0, true)
		if s := report.System; s.Kernel == "" || !strings.HasPrefix(s.Library, "libibverbs.so.1.") || len(report.Test.Runs) != 1 {
			t.Fatalf("%+v, %+v", s, report.Test)
		}
		run := report.Test.Runs[0]
		t.Logf("%+v", run)
		for _, r := range run.Results {
			want := selftest.Passed
			if r.Name == "atomics" && guest.Driver == "siw" {
				want = selftest.Unsupported
			}
			if r.Outcome != want || run.Device != guest.Device {
				t.Errorf("on %s: %+v", run.Device, r)
			}
		}
	}
	peer := guest.Peer(t)
	t.Run("alone", func(t *testing.T) { expectPassed(t, "--test") })
	t.Run("against bench", func(t *testing.T) {
		if !guest.Long() {
			t.Skip("repeats the whole self-test; VERBLINE_TEST_LONG=1 runs it")
		}
		server := peer.Start(t, guest.Exec(guest.Binary(t), "bench", "--listen", peer.Addr.String()+":0").Env("VERBLINE_PATHS=rdma").Unprivileged(8<<20))
		expectPassed(t, "--test", strings.Fields(server.Await(t, "listening on"))[0])
	})
}

func TestKernelDoctorReadsTheDefaultClass(t *testing.T) {
	guest.Local(t).SetDefaultClass(t, 106)
	report := examine(t, command(t).Unprivileged(8<<20), 0, true)
	expectCheck(t, report, "class", doctor.OK, "106 (DSCP 26)")
	if tos := report.Devices[0].Ports[0].DefaultTOS; tos == nil || *tos != 106 {
		t.Errorf("the port has %v", tos)
	}
}

func TestKernelDoctorFindsASecondRailOnIWARP(t *testing.T) {
	guest.RequireRoCE(t, "it needs one device of each kind")
	guest.Local(t).Change(t, "rdma link add siw1 type siw netdev eth1", "rdma link del siw1")
	report := examine(t, command(t), 0, true)
	expectCheck(t, report, "iwarp", doctor.Warning, "siw1", "VERBLINE_IWARP=1")
	if !slices.Equal(report.Rails, []string{"eth0", "eth1"}) {
		t.Errorf("rails: %v", report.Rails)
	}
}
