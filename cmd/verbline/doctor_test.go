//go:build linux

package main

import (
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/doctor"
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
	execute(t, "doctor", socket+"\x1b[2J").Expect(t, 1, "The dial failed", `\x1b[2J`)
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
		Devices: []doctor.Device{{Name: evil}, {Name: evil, Usable: true, Ports: []doctor.Port{{Interface: evil}}}},
		Checks:  []doctor.Check{{Level: doctor.Problem, Detail: evil}},
		Dial:    &doctor.Dial{Address: evil, Path: verbline.PathRDMA, Device: evil, Passed: []doctor.Passed{{Detail: evil}}},
	}))
	if strings.ContainsAny(out.String(), "\x1b\r") {
		t.Errorf("%q", out.String())
	}
}
