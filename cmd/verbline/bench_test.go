//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
)

// briefly returns a command line for the shortest measurement.
func briefly(args ...string) []string {
	return append([]string{"bench", "--json", "--rounds", "1", "--time", "1ms"}, args...)
}

// benchRows checks that each row has its test's figures under the documented
// keys, and returns "path api test size" for each.
func benchRows(t *testing.T, o child.Result) (names []string) {
	t.Helper()
	var rows []map[string]any
	decode(t, o.Expect(t, 0), &rows)
	figures := map[any][]string{"latency": {"rtt_p50_ns", "rtt_p99_ns"}, "rate": {"messages_per_second"}, "bandwidth": {"bytes_per_second"}}
	for _, row := range rows {
		for test, keys := range figures {
			for _, key := range keys {
				if figure, _ := row[key].(float64); figure > 0 != (test == row["test"]) {
					t.Errorf("%s is wrong in %v", key, row)
				}
			}
		}
		if row["device"] == "soft0" && row["software"] != true {
			t.Errorf("not labelled as software: %v", row)
		}
		if row["device"] == nil || row["device"] == "soft0" { // this machine may have an adapter too
			names = append(names, fmt.Sprintf("%s %s %s %.0f", row["path"], row["api"], row["test"], row["size"]))
		}
	}
	return names
}

func expectRows(t *testing.T, o child.Result, paths, apis []string, tests ...string) {
	t.Helper()
	var want []string
	for _, api := range apis {
		for _, test := range tests {
			for _, path := range paths {
				want = append(want, path+" "+api+" "+test)
			}
		}
	}
	if got := benchRows(t, o); !slices.Equal(got, want) {
		t.Errorf("got rows %q\nwant %q\n%s", got, want, o.Stderr)
	}
}

var usualTests = []string{"latency 64", "rate 64", "bandwidth 1048576"}

func TestBenchMeasuresEveryPathAndInterface(t *testing.T) {
	expectRows(t, execute(t, briefly()...), []string{"shm", "rdma", "tcp", "unix"}, names(bench.UsualAPIs()), usualTests...)
}

func TestBenchMeasuresWhatAStoreUses(t *testing.T) {
	o := execute(t, briefly("--path", "shm,rdma,tcp", "--api", "call,loan,lease", "--size", "9,70k")...).Expect(t, 0, `"callers": 64`, `"ends_only": true`)
	expectRows(t, o, []string{"shm", "rdma", "tcp"}, []string{"call", "loan", "lease"},
		"latency 9", "latency 71680", "rate 9", "rate 71680", "bandwidth 9", "bandwidth 71680")
	execute(t, "bench", "--path", "shm", "--api", "loan", "--rounds", "1", "--time", "1ms").Expect(t, 0, "64 MiB", "touches only")
}

func TestBenchSelects(t *testing.T) {
	expectRows(t, execute(t, briefly("--path", "unix,shm", "--api", "message", "--size", "5k,1")...), []string{"shm", "unix"}, []string{"message"},
		"latency 1", "latency 5120", "rate 1", "rate 5120", "bandwidth 1", "bandwidth 5120")
}

func TestBenchAmongRanks(t *testing.T) {
	o := execute(t, briefly("--ranks", "3", "--path", "shm,rdma,tcp")...).Expect(t, 0, `"ranks": 3`)
	expectRows(t, o, []string{"shm", "rdma", "tcp"}, []string{"message"}, usualTests...)
}

func TestBenchAgainstAListener(t *testing.T) {
	env, host := onSoftDevice()
	server, addr := listening(t, append(env, "VERBLINE_PATHS=shm,rdma,tcp"), "bench", "--listen", host+":0")
	env, _ = onSoftDevice()
	o := spawn(t, append(env, "VERBLINE_PATHS=shm,rdma,tcp"), briefly("--api", "stream,remote", addr)...).Wait()
	expectRows(t, o, []string{"shm", "rdma", "tcp"}, []string{"stream", "remote"}, usualTests...)
	must(t, server.Signal(os.Interrupt))
	server.Wait().Expect(t, 0)
}

func TestBenchSaysWhyAPathIsMissing(t *testing.T) {
	_, addr := listening(t, nil, "bench", "--listen", "127.0.0.1:0", "--path", "tcp")
	env := []string{"VERBLINE_PATHS=shm,tcp"}
	o := spawn(t, env, briefly("--api", "stream", addr)...).Wait().Expect(t, 0, "not measured: shm: ")
	expectRows(t, o, []string{"tcp"}, []string{"stream"}, usualTests...)
	spawn(t, env, briefly("--path", "shm,tcp", addr)...).Wait().Expect(t, exitFailure, "shm: ")
}

func TestBenchNamesAStranger(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer ln.Close()
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			_, _ = io.WriteString(conn, "SSH-2.0\r\n")
			_ = conn.Close()
		}
	}()
	execute(t, briefly("--path", "tcp", ln.Addr().String())...).Expect(t, exitFailure, "is not 'verbline bench --listen'")
}

func TestBenchLeavesNoChild(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		t.Run(sig.String(), func(t *testing.T) {
			p := spawn(t, nil, "bench", "--path", "unix", "--time", "1m")
			child := 0
			eventually(t, "the child starts", func() bool {
				child = childOf(p.Pid)
				return child != 0
			})
			if sig == syscall.SIGINT {
				expectInterrupted(t, p)
				if err := syscall.Kill(child, 0); !errors.Is(err, syscall.ESRCH) {
					t.Errorf("the child outlived its parent: %v", err)
				}
				return
			}
			must(t, p.Signal(sig))
			eventually(t, "the child ends", func() bool {
				state, _ := processStatus(strconv.Itoa(child))
				return state == "" || state == "Z"
			})
		})
	}
}

// childOf returns a child of parent that has become a worker, or 0.
func childOf(parent int) int {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if _, ppid := processStatus(entry.Name()); ppid == strconv.Itoa(parent) {
			if args, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cmdline")); bytes.Contains(args, []byte("--worker")) {
				pid, _ := strconv.Atoi(entry.Name())
				return pid
			}
		}
	}
	return 0
}

func processStatus(pid string) (state, parent string) {
	stat, _ := os.ReadFile(filepath.Join("/proc", pid, "stat"))
	if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 1 {
		return fields[0], fields[1]
	}
	return "", ""
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out before %s", what)
		}
	}
}

func TestBenchRefuses(t *testing.T) {
	for line, want := range map[string]string{
		"--path ib":                   "choose from shm, rdma, tcp, unix",
		"--path unix --ranks 2":       "choose from shm, rdma, tcp",
		"--api remote --ranks 2":      "choose from message",
		"--size 0":                    "from 1 B to 64 MiB",
		"--size 1g":                   "from 1 B to 64 MiB",
		"--size 4KB":                  "ambiguous",
		"--ranks 1":                   "from 2 to 256",
		"--ranks 2 127.0.0.1:0":       "takes no address",
		"--rounds 0":                  "--rounds",
		"--time 1ns":                  "--time",
		"--listen 127.0.0.1:0 --json": "the end that dials",
		"--listen=":                   "not an address",
		"nowhere":                     "not an address",
	} {
		execute(t, append([]string{"bench"}, strings.Fields(line)...)...).Expect(t, exitUsage, want)
	}
}

func TestBenchTable(t *testing.T) {
	trip, bulk := bench.Case{API: bench.Stream, Test: bench.Latency, Size: 64}, bench.Case{API: bench.Stream, Test: bench.Bandwidth, Size: 1 << 20}
	var out bytes.Buffer
	must(t, writeBenchTable(&out, []bench.Row{
		{Path: "shm", Case: trip, Rounds: 5, RTTP50: 300, RTTP99: 450},
		{Path: "unix", Case: trip, Rounds: 5, RTTP50: 24000, RTTP99: 40000},
		{Path: "rdma", Software: true, Case: bulk, Rounds: 5, BytesPerSecond: 1e9},
		{Path: "unix", Case: bulk, Rounds: 5, BytesPerSecond: 4e9},
	}))
	const want = `TEST           PATH                MEDIAN      P99  × UNIX
stream, 64 B   shm                 300 ns   450 ns    80.0  ████████████████
round trip     unix               24.0 µs  40.0 µs    1.00  ▎

stream, 1 MiB  rdma (software)  1.00 GB/s            0.250  ████
bandwidth      unix             4.00 GB/s             1.00  ████████████████

Medians of 5 interleaved rounds. A longer bar is faster.
A software device runs RDMA on the CPU, and says nothing about adapters.
`
	if out.String() != want {
		t.Errorf("got\n%s\nwant\n%s", &out, want)
	}

	out.Reset()
	must(t, writeBenchTable(&out, []bench.Row{{Path: "shm", Case: trip, Rounds: 1, RTTP50: 300, RTTP99: 450}}))
	if got := strings.Join(strings.Fields(out.String()), " "); got != "TEST PATH MEDIAN P99 stream, 64 B round trip shm 300 ns 450 ns One round." {
		t.Errorf("with nothing to compare, got\n%s", &out)
	}
}

func TestBenchOnSeveralConnections(t *testing.T) {
	o := execute(t, briefly("--path", "shm,tcp", "--api", "stream", "--conns", "3")...).Expect(t, 0, `"conns": 3`)
	expectRows(t, o, []string{"shm", "tcp"}, []string{"stream"}, usualTests...)
	execute(t, "bench", "--conns", "0").Expect(t, exitUsage, "--conns must be")
}
