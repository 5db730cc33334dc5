package launchers

import (
	"encoding/json"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
)

var slurm = flag.Bool("slurm", false, "also run under srun; needs slurm-wlm and munge")

// isolated runs a command with a network of its own, because launchers listen
// on every interface, and with its own process ids, so that nothing outlives it.
var isolated = []string{
	"unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc", "sh", "-ec",
	`ip link set lo up; ip address add 192.0.2.1/32 dev lo; hostname localhost; "$@"`, "sh",
}

func run(t *testing.T, env []string, command ...string) (string, error) {
	cmd := child.Command(t, command[0], command[1:]...)
	cmd.Env = append(cmd.Env, env...)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func hydra(args ...string) []string {
	return slices.Concat(isolated, []string{"mpiexec.hydra", "-launcher", "fork"}, args)
}

// planner builds the command, and returns a way to ask it for a segment's size.
func planner(t *testing.T) func(t *testing.T, procs int, env []string) int64 {
	command := filepath.Join(t.TempDir(), "verbline")
	if out, err := run(t, nil, "go", "-C", "../..", "build", "-buildvcs=false", "-o", command, "./cmd/verbline"); err != nil {
		t.Fatal(err, out)
	}
	return func(t *testing.T, procs int, env []string) int64 {
		out, err := run(t, env, command, "plan", "--json", "--procs", strconv.Itoa(procs))
		var plan struct {
			Total int64 `json:"total_bytes"`
		}
		if err != nil || json.Unmarshal([]byte(out), &plan) != nil {
			t.Fatal(err, out)
		}
		return plan.Total
	}
}

// expectRanks runs a job, all of whose ranks must report one segment of the
// given size, or none for 0.
func expectRanks(t *testing.T, env, command []string, ranks int, segment int64) {
	out, err := run(t, env, command...)
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	segments, path := []int64{segment}, "shm"
	if segment == 0 {
		segments, path = nil, "tcp"
	}
	for rank := range ranks {
		paths := slices.Repeat([]string{path}, ranks)
		if segment == 0 {
			paths[rank] = "none"
		}
		if want := fmt.Sprintf("rank %d of %d: segments %v, paths %v\n", rank, ranks, segments, paths); !strings.Contains(out, want) {
			t.Fatalf("no %q in\n%s", want, out)
		}
	}
}

var smallest = []string{"VERBLINE_EAGER_LIMIT=64", "VERBLINE_MAX_FRAG_SIZE=64"}

func TestHydra(t *testing.T) {
	plan, twoNodes := planner(t), []string{"-hosts", "127.0.0.1,127.0.0.2"}
	for _, c := range []struct {
		name           string
		ranks, stalled int
		env, options   []string
	}{
		{"defaults", 16, -1, nil, nil},
		{"smallest settings", 16, -1, smallest, nil},
		{"a rank does not read", 16, 5, nil, nil},
		{"smallest settings and rank 0 does not read", 16, 0, smallest, nil},
		{"one rank", 1, -1, nil, nil},
		{"PMI_PORT", 4, -1, nil, []string{"-pmi-port"}},
		{"two nodes that prove to be one host", 4, -1, nil, twoNodes},
	} {
		t.Run(c.name, func(t *testing.T) {
			command := hydra(append(c.options, "-n", strconv.Itoa(c.ranks), child.Executable(t), "-stalled", strconv.Itoa(c.stalled))...)
			expectRanks(t, c.env, command, c.ranks, plan(t, c.ranks, c.env))
		})
	}
	t.Run("tcp on the host's address", func(t *testing.T) {
		expectRanks(t, []string{"VERBLINE_PATHS=tcp"}, hydra(append(twoNodes, "-n", "4", child.Executable(t))...), 4, 0)
	})
}

func expectFailure(t *testing.T, env, command []string, want string) {
	if out, err := run(t, env, command...); err == nil || !strings.Contains(out, want) {
		t.Errorf("%v; want a failure with %q in\n%s", err, want, out)
	}
}

func TestHydraRanksThatNeverCome(t *testing.T) {
	t.Parallel()
	expectFailure(t, nil, hydra("-n", "1", child.Executable(t), "-patience", "3s", ":", "-n", "2", "sleep", "120"), "ranks 1-2 never came")
}

func TestHydraSegmentBeyondTheQuota(t *testing.T) {
	expectFailure(t, []string{"VERBLINE_LIMITS=shm shared_bytes=1MiB"}, hydra("-n", "4", child.Executable(t)), "the shared segment for 4 ranks")
}

func TestSrun(t *testing.T) {
	if !*slurm {
		t.Skip("runs with -slurm")
	}
	plan := planner(t)
	command := []string{"./with-slurm", "srun", "--mpi=pmi2", "--overcommit", "-n", "16", child.Executable(t), "-stalled", "5"}
	expectRanks(t, nil, command, 16, plan(t, 16, nil))
}
