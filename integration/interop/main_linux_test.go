package interop

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
)

const folderVariable = "VERBLINE_TEST_INTEROP_FOLDER" // set inside the namespace

func TestMain(m *testing.M) {
	var err error
	switch {
	case child.IsProgram(): // inside the guest
		err = operateInGuest()
	case os.Getenv(folderVariable) == "":
		err = rerunInNamespace()
	default:
		if err = run("ip link set lo up"); err == nil {
			os.Exit(m.Run())
		}
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && err == error(exit) { //nolint:errorlint // only the rerun's own status passes in silence
		os.Exit(exit.ExitCode())
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "interop:", err)
		os.Exit(1)
	}
}

// command is the path of cmd/verbline, built while there was still a network.
func command() string { return filepath.Join(os.Getenv(folderVariable), "verbline") }

func rerunInNamespace() error {
	folder, err := os.MkdirTemp("", "interop")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	os.Setenv(folderVariable, folder)
	os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	if out, err := exec.Command("go", "-C", "../..", "build", "-buildvcs=false", "-ldflags=-w", "-o", command(), "./cmd/verbline").CombinedOutput(); err != nil {
		return fmt.Errorf("build the command: %w\n%s", err, out)
	}
	if err := run("../../scripts/guest --prepare"); err != nil {
		return err
	}
	runtime.LockOSThread() // the child dies with the thread that started it
	rerun := exec.Command(os.Args[0], os.Args[1:]...)
	rerun.Stdout, rerun.Stderr = os.Stdout, os.Stderr
	rerun.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if err := rerun.Start(); err != nil {
		return fmt.Errorf("make a network namespace, which needs root: %w", err)
	}
	return rerun.Wait()
}

// run runs commands whose arguments have no spaces.
func run(lines ...string) error {
	for _, line := range lines {
		args := strings.Fields(line)
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", line, err, out)
		}
	}
	return nil
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
