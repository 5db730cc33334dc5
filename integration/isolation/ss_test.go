//go:build linux

package isolation

import (
	"encoding/json"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
)

// buildCommand puts the verbline command where every user may run it.
func buildCommand(t testing.TB) string {
	command := filepath.Join(sharedFolder(t), "verbline")
	child.Run(t, child.Command(t, "go", "-C", "../..", "build", "-buildvcs=false", "-ldflags=-w", "-o", command, "./cmd/verbline")).Expect(t, 0)
	return command
}

// ss runs `verbline ss` as a user.
func ss(t testing.TB, command string, user syscall.SysProcAttr, args ...string) child.Result {
	cmd := child.Command(t, command, append([]string{"ss"}, args...)...)
	cmd.Dir, cmd.SysProcAttr = "/", &user
	return child.Run(t, cmd)
}

// countRows counts the rows of a process in the output of `verbline ss --json`.
func countRows(t testing.TB, listing child.Result, pid int) (n int) {
	t.Helper()
	var rows []struct{ PID int }
	check(t, json.Unmarshal([]byte(listing.Expect(t, 0).Stdout), &rows))
	for _, row := range rows {
		if row.PID == pid {
			n++
		}
	}
	return n
}

func TestSSShowsAProcessOnlyToItsUserAndRoot(t *testing.T) {
	command, address := buildCommand(t), freeAddress()
	// The stranger is one whom the server trusts with connections, and who shares a group with it.
	server := start(t, as(4001, 5000), "VERBLINE_SHM_USERS=0,4002")
	stranger := as(4002, 4001, 5000)
	server.expect(t, "listen tcp "+address, "listening")
	dial(t, open(t, verbline.Config{SHMUsers: []string{"4001"}}), "tcp", address, verbline.PathSHM)

	for name, user := range map[string]syscall.SysProcAttr{"root": as(0), "the same user": as(4001)} {
		if got := countRows(t, ss(t, command, user, "--json"), server.Pid); got != 2 {
			t.Errorf("%s sees %d rows, want the listener and the connection", name, got)
		}
	}
	if got := countRows(t, ss(t, command, stranger, "--json"), server.Pid); got != 0 {
		t.Errorf("another user sees %d rows", got)
	}
	for _, args := range [][]string{nil, {"--json", "--processes"}, {"--pid", strconv.Itoa(server.Pid)}} {
		if r := ss(t, command, stranger, args...); strings.Contains(r.Stdout+r.Stderr, address) || strings.Contains(r.Stdout, "memlock") {
			t.Errorf("with %q, another user sees:\n%s%s", args, r.Stdout, r.Stderr)
		}
	}
}

// Both ends of each connection are on this host, so a listing has twice as many rows.
func BenchmarkSSOf10000Connections(b *testing.B) {
	const connections = 10_000
	command, address, node := buildCommand(b), freeAddress(), open(b, onlySHM)
	server := start(b, syscall.SysProcAttr{}, "VERBLINE_PATHS=shm")
	server.expect(b, "listen tcp "+address, "listening")
	for range connections {
		dial(b, node, "tcp", address, verbline.PathSHM)
	}
	if got := countRows(b, ss(b, command, as(0), "--json"), server.Pid); got != connections+1 {
		b.Fatalf("the server has %d rows", got)
	}
	for name, args := range map[string][]string{"table": nil, "json": {"--json"}} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				ss(b, command, as(0), args...).Expect(b, 0)
			}
		})
	}
}
