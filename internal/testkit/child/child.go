// Package child runs other processes from tests, most often the test binary
// itself. There are two ways to give that binary a job:
//
//   - [Main] and [Self] make it a program, such as the command or an example.
//   - [NewRole] makes it run one part of one test.
//
// Either yields an [exec.Cmd], which the test may adjust and pass to [Start].
// No process outlives its test.
package child

import (
	"context"
	"flag"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// Timeout is the longest that a process may run. Only a failing test reaches it.
const Timeout = 5 * time.Minute

const (
	programVariable = "VERBLINE_TEST_PROGRAM"
	roleVariable    = "VERBLINE_TEST_ROLE"
)

// AsProgram is the environment setting that makes [Main] run the program. Local
// processes inherit it, so a test needs it only for a process in a guest.
const AsProgram = programVariable + "=1"

// Main is the body of TestMain. In any process that the tests start from the same
// binary, other than a [Role] or a fuzzing worker, it runs program in place of the tests.
func Main(m *testing.M, program func()) {
	if IsProgram() {
		program()
		os.Exit(0)
	}
	os.Setenv(programVariable, "1") // for code under test that starts its own binary
	os.Exit(m.Run())
}

// IsProgram reports, before the tests run, whether this process is to be the program.
func IsProgram() bool {
	return os.Getenv(programVariable) != "" && CurrentRole() == "" && !slices.Contains(os.Args, "-test.fuzzworker")
}

// Executable returns the path of the test binary.
func Executable(t testing.TB) string {
	t.Helper()
	path, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// Command is like [exec.Command], but the process is killed when the test ends,
// after [Timeout], and on Linux when the test binary dies. Its Env is already
// filled in, so that the caller can append to it.
func Command(t testing.TB, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), Timeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env, cmd.SysProcAttr, cmd.WaitDelay = os.Environ(), dieWithParent(), time.Second
	return cmd
}

// Self returns a [Command] that runs the program which TestMain passed to [Main].
func Self(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	cmd := Command(t, Executable(t), args...)
	cmd.Env = append(cmd.Env, AsProgram, roleVariable+"=")
	return cmd
}

// A Role is a part of a test that runs in a process of its own.
type Role struct {
	Args []string // the command line that starts it
	Env  string   // the setting that selects it
}

// NewRole declares a role. The role's process runs the same test from its start.
// When it gets here, it calls body with the arguments of [Role.Command] and ends,
// with status 1 if t has failed. So a test declares its roles before it does
// anything else.
func NewRole(t *testing.T, name string, body func(args []string)) Role {
	t.Helper()
	id := t.Name() + ":" + name
	if CurrentRole() == id {
		body(flag.Args())
		t.SkipNow()
	}
	levels := strings.Split(t.Name(), "/")
	for i, level := range levels {
		levels[i] = "^" + regexp.QuoteMeta(level) + "$"
	}
	return Role{[]string{Executable(t), "-test.run=" + strings.Join(levels, "/")}, roleVariable + "=" + id}
}

// CurrentRole names the role that this process was started for, or returns "".
func CurrentRole() string { return os.Getenv(roleVariable) }

// Command returns a [Command] that runs the role.
func (r Role) Command(t testing.TB, args ...string) *exec.Cmd {
	cmd := Command(t, r.Args[0], slices.Concat(r.Args[1:], []string{"--"}, args)...)
	cmd.Env = append(cmd.Env, r.Env)
	return cmd
}
