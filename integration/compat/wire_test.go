//go:build linux

package compat

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
)

// testWire checks that processes of the two trees talk, whichever comes first.
func testWire(t *testing.T, release, current tree) {
	for _, trees := range [][2]tree{{release, current}, {current, release}} {
		first, second := trees[0], trees[1]
		run := func(name string, test func(t *testing.T)) {
			t.Run(name+"/"+first.name+" listens", func(t *testing.T) { t.Parallel(); test(t) })
		}
		for _, path := range []string{"shm", "rdma", "tcp"} {
			for _, script := range []string{"streams", "channels", "remote"} {
				run(script+"/"+path, func(t *testing.T) {
					host := bench.RandomLoopback()
					converse(t, first, second, script, path, host, "tcp", host.String()+":0")
				})
			}
		}
		run("streams/shm on a Unix address", func(t *testing.T) {
			converse(t, first, second, "streams", "shm", bench.RandomLoopback(), "unix", filepath.Join(t.TempDir(), "s"))
		})
		// Each element is a rank's allowed paths, and the ranks alternate between the trees.
		for name, ranks := range map[string][]string{
			"one segment": {"shm", "shm", "shm", "shm"},
			"rdma":        {"rdma", "rdma", "rdma"},
			"shm and tcp": {"shm,tcp", "shm,tcp", "tcp", "tcp"},
		} {
			run("group/"+name, func(t *testing.T) { formGroup(t, trees, ranks) })
		}
		run("bench", func(t *testing.T) { benchAgainst(t, first, second) })
	}
}

// testStoreFallsBack uses loans, leases and calls with the first release, which has none.
func testStoreFallsBack(t *testing.T, release, current tree) {
	for _, path := range []string{"shm", "rdma", "tcp"} {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			host := bench.RandomLoopback()
			converse(t, release, current, "store", path, host, "tcp", host.String()+":0")
		})
	}
}

// on returns a command that may use only the given paths. For rdma, it runs the
// software device on host.
func on(t *testing.T, paths string, host netip.Addr, program string, args ...string) *exec.Cmd {
	cmd := child.Command(t, program, args...)
	cmd.Env = append(cmd.Env, "VERBLINE_PATHS="+paths)
	if paths == "rdma" {
		cmd.Env = append(cmd.Env, "VERBLINE_SOFT_ROCE="+host.String())
	}
	return cmd
}

// converse runs one of the peer program's scripts between two processes.
func converse(t *testing.T, listens, dials tree, script, path string, host netip.Addr, network, address string) {
	listener := child.Start(t, on(t, path, host, listens.peer, "listen", script, network, address))
	address = listener.Stdout.Await(t, "listening on ")
	dialer := child.Start(t, on(t, path, bench.RandomLoopback(), dials.peer, "dial", script, network, address))
	allSucceed(t, listener, dialer)
}

// allSucceed waits for the processes, and stops the test as soon as one fails.
func allSucceed(t *testing.T, processes ...*child.Process) {
	t.Helper()
	results := make(chan child.Result, len(processes))
	for _, p := range processes {
		go func() { results <- p.Wait() }()
	}
	for range processes {
		(<-results).Expect(t, 0, "passed")
	}
}

func formGroup(t *testing.T, trees [2]tree, ranks []string) {
	master := bench.RandomLoopback()
	spare, err := net.Listen("tcp", master.String()+":0")
	check(t, err)
	check(t, spare.Close())
	token := rand.Text()
	var processes []*child.Process
	for rank, paths := range ranks {
		host := bench.RandomLoopback()
		if rank == 0 {
			host = master
		}
		var want []string // the path to each rank
		for _, theirs := range ranks {
			shared, _, _ := strings.Cut(paths, ",")
			if theirs != paths {
				shared = "tcp"
			}
			want = append(want, shared)
		}
		cmd := on(t, paths, host, trees[rank%2].peer, append([]string{"rank"}, want...)...)
		cmd.Env = append(cmd.Env, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(ranks)),
			"MASTER_ADDR="+master.String(), fmt.Sprint("MASTER_PORT=", spare.Addr().(*net.TCPAddr).Port),
			"VERBLINE_GROUP_ADDR="+host.String(), "VERBLINE_GROUP_TOKEN="+token)
		processes = append(processes, child.Start(t, cmd))
	}
	allSucceed(t, processes...)
}

// benchAgainst checks the protocol between verbline bench and its far end.
func benchAgainst(t *testing.T, listens, dials tree) {
	host := bench.RandomLoopback()
	server := child.Start(t, on(t, "shm,tcp", host, listens.command, "bench", "--listen", host.String()+":0"))
	address := strings.Fields(server.Stderr.Await(t, "listening on "))[0]
	child.Run(t, on(t, "shm,tcp", host, dials.command, "bench", address, "--json", "--path=shm,tcp",
		"--api=stream,message,remote", "--size=64", "--rounds=1", "--time=1ms")).Expect(t, 0, `"shm"`, `"remote"`)
	check(t, server.Signal(os.Interrupt))
	server.Wait().Expect(t, 0)
}
