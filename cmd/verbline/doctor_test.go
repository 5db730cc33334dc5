//go:build linux

package main

import (
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/doctor"
	"github.com/verbline/verbline/internal/selftest"
)

func TestDoctorSaysWhatWorks(t *testing.T) {
	t.Setenv("VERBLINE_PATHS", "shm,tcp") // whatever state an adapter is in
	execute(t, "doctor").Expect(t, 0, "shm   yes", "VERBLINE_PATHS leaves it out", "Working paths: shm, tcp. Problems: 0.")

	t.Setenv("VERBLINE_LIMITS", "shm conn=0")
	execute(t, "doctor").Expect(t, 1, "shm   no", "problem", "Working paths: tcp. Problems: 1.")
}

func TestDoctorDials(t *testing.T) {
	t.Setenv("VERBLINE_PATHS", "shm,tcp")
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer plain.Close()
	execute(t, "doctor", plain.Addr().String()).Expect(t, 0, "no_listener", "takes tcp.")

	socket := filepath.Join(t.TempDir(), "s")
	execute(t, "doctor", socket+"\x1b[2J").Expect(t, 1, "Problems: 1.", "The dial failed", `\x1b[2J`)
	l, err := verbline.Listen("unix", socket)
	must(t, err)
	defer l.Close()
	var report doctor.Report
	decode(t, execute(t, "doctor", "--json", socket).Expect(t, 0), &report)
	if report.Dial.Path != verbline.PathSHM || len(report.Paths) != 3 {
		t.Errorf("%+v", report)
	}
}

func TestDoctorRefusesBadInput(t *testing.T) {
	execute(t, "doctor", "nowhere").Expect(t, 2, "nowhere")
	execute(t, "doctor", "--timeout", "0").Expect(t, 2, "--timeout")
	t.Setenv("VERBLINE_TOS", "high")
	execute(t, "doctor").Expect(t, 1, "VERBLINE_TOS")
}

func TestDiagnosisHasNoControlCharacters(t *testing.T) {
	const evil = "a\x1b[2J\r"
	var out strings.Builder
	must(t, writeDiagnosis(&out, &doctor.Report{
		Paths:   []doctor.PathReport{{Detail: evil}},
		Devices: []doctor.Device{{Name: evil, Driver: evil, Model: evil, Firmware: evil}, {Name: evil, Usable: true, Ports: []doctor.Port{{Interface: evil}}}},
		Checks:  []doctor.Check{{Level: doctor.Problem, Detail: evil}},
		System:  &doctor.System{Kernel: evil, OS: evil, CPU: evil, Library: evil, Settings: []string{evil}},
		Test: &doctor.SelfTest{Counters: map[string]uint64{evil: 1}, Runs: []doctor.TestRun{
			{Device: evil, Peer: evil, Results: []selftest.Result{{Outcome: selftest.Failed, Detail: evil}}}}},
		Dial: &doctor.Dial{Address: evil, Path: verbline.PathRDMA, Device: evil, Passed: []doctor.Passed{{Detail: evil}}},
	}))
	if strings.ContainsAny(out.String(), "\x1b\r") {
		t.Errorf("%q", out.String())
	}
}

func TestDoctorNamesUnknownVariables(t *testing.T) {
	t.Setenv("VERBLINE_PATHS", "shm,tcp")
	t.Setenv("VERBLINE_GROUP_TOKN", "secret")
	r := execute(t, "doctor").Expect(t, 0, "VERBLINE_GROUP_TOKN is set", "did you mean VERBLINE_GROUP_TOKEN?", "Warnings: 1.")
	if strings.Contains(r.Stdout, "secret") {
		t.Error("the doctor printed the value")
	}
}

func TestDoctorExplainsAURL(t *testing.T) {
	for given, want := range map[string]string{
		"http://localhost:8080/health":  "try localhost:8080",
		" HTTPS://[::1]":                "try [::1]:443",
		"redis://user:secret@localhost": "try localhost:PORT",
		"unix:///run/app.sock":          "try /run/app.sock",
		"http://user:secret@[":          "HOST:PORT",
	} {
		if r := execute(t, "doctor", given).Expect(t, 2, "is a URL", want); strings.Contains(r.Stderr, "secret") {
			t.Errorf("the doctor printed the password of %s", given)
		}
	}
}

func TestDoctorTestNeedsRDMA(t *testing.T) {
	t.Setenv("VERBLINE_PATHS", "shm,tcp")
	t.Setenv("VERBLINE_GROUP_TOKEN", "secret")
	execute(t, "doctor", "--test").Expect(t, 1, "kernel", "VERBLINE_GROUP_TOKEN=(hidden)", "Problems: 1.", "The self-test did not run")
	execute(t, "doctor", "--test", "/run/app.sock").Expect(t, 2, "host and port")
}
