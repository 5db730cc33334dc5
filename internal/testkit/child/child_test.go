package child_test

import (
	"fmt"
	"io"
	"os"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/child"
)

func TestMain(m *testing.M) {
	child.Main(m, func() {
		fmt.Fprintln(os.Stderr, "ready with", os.Args[1])
		_, _ = io.Copy(os.Stdout, os.Stdin)
		os.Exit(3)
	})
}

func TestProgram(t *testing.T) {
	p := child.Start(t, child.Self(t, "an argument"))
	if got := p.Stderr.Await(t, "ready with"); got != "an argument" {
		t.Errorf("the program got %q", got)
	}
	_, _ = io.WriteString(p.Stdin, "input")
	_ = p.Stdin.Close()
	p.Wait().Expect(t, 3, "input")
}

// Go starts its fuzzing workers from the test binary, with the tests' environment.
func TestFuzzingWorkerIsNotTheProgram(t *testing.T) {
	child.Run(t, child.Self(t, "-test.fuzzworker", "-test.list=^TestRoles$")).Expect(t, 0, "TestRoles")
}

func TestRoles(t *testing.T) {
	t.Run("a name (with) pattern+characters", func(t *testing.T) {
		passes := child.NewRole(t, "passes", func(args []string) { fmt.Println("got", args) })
		fails := child.NewRole(t, "fails", func([]string) { t.Error("as planned") })
		child.Run(t, passes.Command(t, "-a", "b")).Expect(t, 0, "got [-a b]")
		child.Run(t, fails.Command(t)).Expect(t, 1, "as planned")
	})
}

func TestProcessEndsWithItsTest(t *testing.T) {
	sleeps := child.NewRole(t, "sleeps", func([]string) { time.Sleep(child.Timeout) })
	var p *child.Process
	t.Run("starts it", func(t *testing.T) { p = child.Start(t, sleeps.Command(t)) })
	if status := p.Wait().Status; status == 0 {
		t.Error("the process was not killed")
	}
}
