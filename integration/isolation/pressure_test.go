//go:build linux

package isolation

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
)

var onlySHM = verbline.Config{Paths: []verbline.Path{verbline.PathSHM}}

// status returns a number from /proc/PID/status.
func status(t *testing.T, pid int, field string) (n uint64) {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	check(t, err)
	_, rest, _ := strings.Cut(string(text), "\n"+field+":")
	_, err = fmt.Sscan(rest, &n)
	check(t, err)
	return n
}

func lowestFreeFD(pid int) (fd uint64) {
	for ; ; fd++ {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", pid, fd)); err != nil {
			return fd
		}
	}
}

func TestExhaustionFailsOnlyTheNewConnection(t *testing.T) {
	for name, resource := range map[string]int{"descriptors": unix.RLIMIT_NOFILE, "address space": unix.RLIMIT_AS} {
		t.Run(name, func(t *testing.T) {
			address, node := freeAddress(), open(t, onlySHM)
			p := start(t, syscall.SysProcAttr{}, "GOMAXPROCS=1")
			p.expect(t, "listen tcp "+address, "listening")
			old := dial(t, node, "tcp", address, verbline.PathSHM)
			check(t, ping(old, 4<<20))
			var before unix.Rlimit
			check(t, unix.Prlimit(p.Pid, resource, nil, &before))
			limit := unix.Rlimit{Cur: lowestFreeFD(p.Pid), Max: before.Max}
			if resource == unix.RLIMIT_AS {
				limit.Cur = (status(t, p.Pid, "VmSize") + 2<<10) << 10 // far less than the reserve
			}
			check(t, unix.Prlimit(p.Pid, resource, &limit, nil))

			if resource == unix.RLIMIT_NOFILE {
				p.expect(t, "dial tcp "+address, "failed: dial tcp "+address+": socket: too many open files")
			}
			_, err := (&verbline.Dialer{Node: node, Net: &net.Dialer{Timeout: time.Minute}}).Dial("tcp", address)
			if err == nil || !strings.Contains(err.Error(), "out of descriptors or memory") {
				t.Errorf("a dial to the exhausted listener: %v", err)
			}
			queued, err := net.Dial("tcp", address)
			check(t, err)
			defer queued.Close()
			check(t, ping(old, 100<<10))

			check(t, unix.Prlimit(p.Pid, resource, &before, nil))
			check(t, ping(queued, 100))
			dial(t, node, "tcp", address, verbline.PathSHM)
		})
	}
}

func TestSignalsAndChildrenChangeNothing(t *testing.T) {
	address, node := freeAddress(), open(t, onlySHM)
	listen(t, node, "tcp", address)
	check(t, pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	done := make(chan struct{})
	var noise sync.WaitGroup
	defer noise.Wait()
	defer close(done)
	for _, disturb := range []func(){
		func() { _ = syscall.Kill(os.Getpid(), syscall.SIGURG) },
		func() {
			out, err := exec.Command("sh", "-c", "ls -l /proc/$$/fd/; cat /proc/$$/maps").Output()
			if err != nil || strings.Contains(string(out), "memfd") || strings.Contains(string(out), "socket:") {
				t.Errorf("a child has %s, %v", out, err)
			}
		},
	} {
		noise.Go(func() {
			for {
				select {
				case <-done:
					return
				case <-time.After(20 * time.Microsecond):
					disturb()
				}
			}
		})
	}
	for range 100 {
		c := dial(t, node, "tcp", address, verbline.PathSHM)
		check(t, ping(c, 300<<10))
		check(t, c.Close())
	}
}

func TestThreadsDoNotGrowWithConnections(t *testing.T) {
	address, node := freeAddress(), open(t, onlySHM)
	listen(t, node, "tcp", address)
	before := status(t, os.Getpid(), "Threads")
	var dialled, blocked sync.WaitGroup
	for range 1000 { // each has a blocked read at both ends
		dialled.Add(1)
		blocked.Go(func() {
			c, err := (&verbline.Dialer{Node: node}).Dial("tcp", address)
			if dialled.Done(); err != nil {
				t.Error(err)
				return
			}
			_, _ = c.Read(make([]byte, 1))
		})
	}
	dialled.Wait()
	// System calls that overlap take a thread each for a moment, and Go keeps those.
	if after := status(t, os.Getpid(), "Threads"); after > before+100+uint64(runtime.GOMAXPROCS(0)) {
		t.Errorf("threads grew from %d to %d", before, after)
	}
	check(t, node.Close())
	blocked.Wait()
}
