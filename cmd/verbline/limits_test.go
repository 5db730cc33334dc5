//go:build unix

package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/verbline/verbline/internal/cgroup"
	"github.com/verbline/verbline/internal/testkit/child"
)

// limitsSystem has process 7 in /pod/app, whose parent has less room than it has.
func limitsSystem(t *testing.T) cgroup.System {
	t.Helper()
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		"proc/self/mountinfo":          "30 22 0:26 / /cg rw - cgroup2 cgroup2 rw\n",
		"proc/self/cgroup":             "0::/\n",
		"proc/7/cgroup":                "0::/pod/app\n",
		"cg/cgroup.controllers":        "rdma\n",
		"cg/pod/rdma.max":              "rxe0 hca_handle=max hca_object=100 \n",
		"cg/pod/rdma.current":          "rxe0 hca_handle=3 hca_object=98 \n",
		"cg/pod/rdma.peak":             "rxe0 hca_handle=4 hca_object=100 \n",
		"cg/pod/app/rdma.max":          "rxe0 hca_handle=max hca_object=50 \n",
		"cg/pod/app/rdma.current":      "rxe0 hca_handle=1 hca_object=10 \n",
		"cg/pod/app/leaf/cgroup.procs": "",
	} {
		files[name] = &fstest.MapFile{Data: []byte(text)}
	}
	root := t.TempDir()
	must(t, os.CopyFS(root, files))
	return cgroup.System(root)
}

func executeLimits(system cgroup.System, stdin string, args ...string) child.Result {
	var stdout, stderr bytes.Buffer
	cmd := limitsCommandOn(system)
	cmd.SilenceUsage = true
	cmd.SetArgs(append([]string{}, args...))
	cmd.SetIn(strings.NewReader(stdin))
	cmd.SetOut(&stdout)
	cmd.SetErr(&stderr)
	status := 0
	if cmd.Execute() != nil {
		status = exitFailure
	}
	return child.Result{Status: status, Stdout: stdout.String(), Stderr: stderr.String()}
}

func TestLimitsShows(t *testing.T) {
	system := limitsSystem(t)
	want := `DEVICE  RESOURCE    USE  LIMIT  EFFECTIVE  FREE  BOUND BY
rxe0    hca_handle    1    max        max   max
rxe0    hca_object   10     50        100     2  /pod
`
	if o := executeLimits(system, "", "--pid", "7").Expect(t, 0, "Cgroup /pod/app (version 2)"); o.Stdout != want {
		t.Errorf("got\n%swant\n%s", o.Stdout, want)
	}
	executeLimits(system, "", "--cgroup", "/cg/pod").Expect(t, 0, "PEAK")
	executeLimits(system, "", "--cgroup", "pod/app/leaf").Expect(t, 0, "its ancestor's, /pod/app")
	executeLimits(system, "").Expect(t, 0, "has no rdma counts")
	executeLimits(system, "", "--pid", "8").Expect(t, exitFailure, "no process 8")

	var report limitsReport
	decode(t, executeLimits(system, "", "--pid", "7", "--json").Expect(t, 0, `"limit": null`), &report)
	if row := report.Limits[1]; report.Cgroup != "/pod/app" || row.Use != 10 || *row.Limit != 50 || *row.Effective != 100 || *row.Free != 2 || row.BoundBy != "/pod" {
		t.Errorf("got %+v", report)
	}

	bare := cgroup.System(t.TempDir())
	executeLimits(bare, "").Expect(t, 0, "no kernel limit is visible")
	executeLimits(bare, "", "--json").Expect(t, 0, `"limits": []`)
	executeLimits(bare, "", "--cgroup", "/a", "rxe0", "hca_handle=1").Expect(t, exitFailure, "rdma: no cgroup hierarchy")
}

func TestLimitsSets(t *testing.T) {
	system := limitsSystem(t)
	lastLine := func() string {
		data, err := os.ReadFile(filepath.Join(string(system), "cg/pod/app/rdma.max"))
		must(t, err)
		lines := slices.Collect(strings.Lines(string(data)))
		return lines[len(lines)-1]
	}
	before := lastLine()
	const text, want = "\ufeff# batch\r\nrxe0\tHCA_Object=7  hca_handle=MAX\r\n", "rxe0 hca_handle=max hca_object=7\n"

	executeLimits(system, text+"rxe0 qp=1", "-p", "7", "-f", "-").Expect(t, exitFailure, "standard input: line 3", "VERBLINE_LIMITS")
	executeLimits(system, text+strings.Repeat("\n", 1<<20), "-p", "7", "-f", "-").Expect(t, exitFailure, "longer than 1 MiB")
	executeLimits(system, text+"rxe1 hca_handle=1", "-p", "7", "-f", "-", "-n").Expect(t, exitFailure, "no RDMA device rxe1")
	executeLimits(system, text, "-p", "7", "-f", "-", "-n", "--json").Expect(t, 0, `"written": false`, "app/rdma.max")
	if o := executeLimits(system, text, "-p", "7", "-f", "-", "-n").Expect(t, 0, "Would write to"); o.Stdout != want || lastLine() != before {
		t.Errorf("a dry run prints %q and leaves %q", o.Stdout, lastLine())
	}

	file := filepath.Join(t.TempDir(), "batch.limits")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	if o := executeLimits(system, "", "-p", "7", "-f", file).Expect(t, 0, "Wrote to"); o.Stdout != want || lastLine() != want {
		t.Errorf("prints %q and writes %q", o.Stdout, lastLine())
	}
}

func TestLimitsArguments(t *testing.T) {
	for _, args := range [][]string{
		{"a0", "hca_handle=1", "hca_object=2", "b0", "hca_object=max"},
		{"a0 hca_handle=1 hca_object=2", "b0 hca_object=max"},
		{"a0 hca_handle=1 hca_object=2; b0 hca_object=max"},
	} {
		if o := execute(t, append([]string{"limits", "-n"}, args...)...).Expect(t, 0); o.Stdout != "a0 hca_handle=1 hca_object=2\nb0 hca_object=max\n" {
			t.Errorf("%q gives %q", args, o.Stdout)
		}
	}
	for args, cause := range map[string]string{
		"a0 hca_handle=1":           "say whose limits",
		"-n":                        "needs limits",
		"-n a0 hca_handle = 1":      `"hca_handle" is not key=value`,
		"-n a0":                     "has no limit after it",
		"-n -f x a0 hca_handle=1":   "not both",
		"--pid 0":                   "not a process ID",
		"--cgroup= a0 hca_handle=1": "cannot be empty",
		"--pid 1 --cgroup /":        "none of the others",
	} {
		execute(t, strings.Fields("limits "+args)...).Expect(t, exitUsage, cause)
	}
}

// interruptingReader cancels a context when it is read, and ends once released.
type interruptingReader struct {
	cancel  func()
	release <-chan struct{}
}

func (r interruptingReader) Read([]byte) (int, error) {
	r.cancel()
	<-r.release
	return 0, io.EOF
}

func TestLimitsInterruptedWritesNothing(t *testing.T) {
	for _, inputEnds := range []bool{false, true} {
		system := limitsSystem(t)
		ctx, cancel := context.WithCancel(t.Context())
		input := interruptingReader{cancel, t.Context().Done()}
		if inputEnds {
			input.release = ctx.Done()
		}
		cmd := limitsCommandOn(system)
		cmd.SetArgs([]string{"--pid", "7", "--file", "-"})
		cmd.SetIn(io.MultiReader(strings.NewReader("rxe0 hca_object=2"), input))
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
		if err := cmd.ExecuteContext(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("input ends %v: got %v, want cancellation", inputEnds, err)
		}
		text, err := os.ReadFile(filepath.Join(string(system), "cg/pod/app/rdma.max"))
		must(t, err)
		if !strings.Contains(string(text), "hca_object=50") {
			t.Errorf("input ends %v: wrote %q", inputEnds, text)
		}
	}
}
