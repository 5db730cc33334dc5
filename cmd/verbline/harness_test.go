package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
)

func TestMain(m *testing.M) { child.Main(m, main) }

// execute runs a command line in this process, with no input.
func execute(t *testing.T, args ...string) child.Result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	status := run(t.Context(), args, strings.NewReader(""), &stdout, &stderr)
	return child.Result{Status: status, Stdout: stdout.String(), Stderr: stderr.String()}
}

// decode reads standard output as one JSON document.
func decode(t *testing.T, r child.Result, v any) {
	t.Helper()
	if err := json.Unmarshal([]byte(r.Stdout), v); err != nil {
		t.Fatalf("%v in %s", err, r.Stdout)
	}
}

// spawn starts the command as a child, with env added to the environment.
func spawn(t *testing.T, env []string, args ...string) *child.Process {
	t.Helper()
	cmd := child.Self(t, args...)
	cmd.Env = append(cmd.Env, env...)
	return child.Start(t, cmd)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
