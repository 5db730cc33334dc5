package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
)

func ownAddr() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.N(250)), byte(rand.N(256)), byte(1 + rand.N(250))})
}

func openOn(t *testing.T, path verbline.Path, at netip.Addr, limits string) *verbline.Node {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{path}, SoftRoCE: at, Limits: limits, Linger: time.Millisecond})
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func listRows(t *testing.T, args ...string) (rows []ssRow) {
	t.Helper()
	decode(t, execute(t, append([]string{"ss", "--json"}, args...)...).Expect(t, 0), &rows)
	return rows
}

// awaitRow lists until the first row satisfies holds.
func awaitRow(t *testing.T, holds func(ssRow) bool, args ...string) ssRow {
	t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		rows := listRows(t, args...)
		if len(rows) > 0 && holds(rows[0]) {
			return rows[0]
		}
		if time.Since(start) > time.Minute {
			t.Fatalf("the rows stay %+v", rows)
		}
	}
}

func TestSSFindsAStalledConnection(t *testing.T) {
	const secret = "the payload is no business of ss"
	writer := child.NewRole(t, "writer", func(args []string) {
		paths, err := verbline.ParsePaths(args[0])
		must(t, err)
		c, err := (&verbline.Dialer{Node: openOn(t, paths[0], ownAddr(), "")}).Dial("tcp", args[1])
		must(t, err)
		_, _ = c.Write([]byte(strings.Repeat(secret, 1<<20)))
	})
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA} {
		at := ownAddr()
		node := openOn(t, path, at, "")
		l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", at.String()+":0")
		must(t, err)
		process := child.Start(t, writer.Command(t, path.String(), l.Addr().String()))
		c, err := l.Accept()
		must(t, err)
		_, err = io.ReadFull(c, make([]byte, 1000))
		must(t, err)

		pid, port := strconv.Itoa(process.Pid), strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
		awaitRow(t, func(r ssRow) bool { return r.BytesWritten >= 4<<20 && r.WriteBlocked > 200*time.Millisecond }, "--pid", pid)
		must(t, process.Signal(syscall.SIGSTOP))
		_, err = io.ReadFull(c, make([]byte, 234)) // too little to make room for the writer
		must(t, err)
		row := listRows(t, "--process", pid, "--port", port, "--path", path.String())[0]
		if row.Path != path.String() || row.Local != c.RemoteAddr().String() || row.Remote != l.Addr().String() || row.State != "dialed" ||
			row.SendQueue != int64(row.BytesWritten)-1234 || row.RecvQueue != 0 || row.WriteBlocked < 200*time.Millisecond || row.Age < row.WriteBlocked {
			t.Errorf("the stopped writer is %+v", row)
		}
		own := listRows(t, "--pid", strconv.Itoa(os.Getpid()), "--port", port)
		if len(own) != 2 || own[0].State != "listening" || own[1].RecvQueue != row.SendQueue || own[1].BytesRead != 1234 || own[1].WriteBlocked != 0 {
			t.Errorf("the reader's process has %+v", own)
		}
		if rows := listRows(t, "--pid", pid, "--path", "tcp"); rows == nil || len(rows) > 0 {
			t.Errorf("another path gives %+v", rows)
		}
		text := execute(t, "ss", "--pid", pid).Expect(t, 0, "SEND-Q", fmt.Sprint(row.SendQueue), "memlock").Stdout
		if strings.Contains(text, "payload") {
			t.Errorf("the listing shows the payload:\n%s", text)
		}
		must(t, process.Kill())
		process.Wait()
		_, _ = c.Close(), l.Close() // only now, since the garbage collector would close them if unused
		_ = node.Close()
	}
}

func TestSSShowsFallbacksLimitsAndRates(t *testing.T) {
	at, pid := ownAddr(), strconv.Itoa(os.Getpid())
	node := openOn(t, verbline.PathSHM, at, "shm conn=2")
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "unix", "@\x1b[31m"+at.String())
	must(t, err)
	defer l.Close()
	dial := func() (net.Conn, error) { return (&verbline.Dialer{Node: node}).Dial("unix", l.Addr().String()) }
	c, err := dial()
	must(t, err)
	defer c.Close()
	if _, err := dial(); err == nil {
		t.Fatal("the limit let a second connection through")
	}
	text := execute(t, "ss", "--pid", pid).Expect(t, 0, "Passed over shm for quota (1 in all)", "quota / shm conn: ", `@\x1b[31m`).Stdout
	if strings.Contains(text, "\x1b") {
		t.Errorf("a control character was printed:\n%q", text)
	}
	var processes []ssProcess
	decode(t, execute(t, "ss", "--processes", "--json", "--pid", pid), &processes)
	if len(processes) != 1 || len(processes[0].Fallbacks) != 1 || processes[0].Fallbacks[0].Reason != "quota" {
		t.Errorf("the processes are %+v", processes)
	}

	before, err := listHost(ssFilter{pids: []int{os.Getpid()}})
	must(t, err)
	_, err = c.Write(make([]byte, 500))
	must(t, err)
	after, err := listHost(ssFilter{pids: []int{os.Getpid()}})
	must(t, err)
	after.at = before.at.Add(2 * time.Second)
	after.addRates(before)
	if !slices.ContainsFunc(after.rows, func(r ssRow) bool { return r.WriteRate != nil && *r.WriteRate == 250 }) {
		t.Errorf("no row writes 250 bytes a second: %+v", after.rows)
	}
	watcher := spawn(t, nil, "ss", "--watch", "--json", "--pid", pid)
	watcher.Stdout.Await(t, `"written_bytes_per_second":0`)
}

func TestSSRefusesBadFilters(t *testing.T) {
	execute(t, "ss", "--port", "70000").Expect(t, exitUsage, "between 1 and 65535")
	execute(t, "ss", "--path", "udp").Expect(t, exitUsage, `"udp" is not a path`)
	execute(t, "ss", "--pid", "99999999").Expect(t, 1, "no process 99999999")
}
