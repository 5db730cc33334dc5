//go:build kernel

package kernel

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// localEcho starts an echo server in this process.
func localEcho(t *testing.T) (node *verbline.Node, address string) {
	node = open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	serve(t, node, l, echo)
	return node, l.Addr().String()
}

// repeat calls f in the background until it fails or stop is called.
func repeat(f func() error) (stop func() error) {
	var stopped atomic.Bool
	result := make(chan error, 1)
	go func() {
		err := f()
		for err == nil && !stopped.Load() {
			err = f()
		}
		result <- err
	}()
	return sync.OnceValue(func() error {
		stopped.Store(true)
		return <-result
	})
}

func TestKernelChildrenUnderTraffic(t *testing.T) {
	node, address := localEcho(t)
	conn := dialRDMA(t, node, address)
	check(t, exchange(conn, 200_000))
	stop := repeat(func() error { return exchange(conn, 200_000) })
	defer func() { check(t, stop()) }()
	for i := range 4 {
		child := exec.Command("ls", "-l", "/proc/self/fd/")
		if i%2 == 1 && !guest.Real(t) {
			// This makes os/exec copy the address space, where it would share it.
			child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
		}
		list, err := child.Output()
		check(t, err)
		for _, ours := range []string{"infiniband", "anon_inode", "memfd"} {
			if strings.Contains(string(list), ours) {
				t.Fatalf("the child has:\n%s", list)
			}
		}
	}
	check(t, errors.Join(stop(), exchange(conn, 200_000)))
}

func threads() (ids []int) {
	tasks, _ := os.ReadDir("/proc/self/task")
	for _, task := range tasks {
		id, _ := strconv.Atoi(task.Name())
		ids = append(ids, id)
	}
	return ids
}

func TestKernelSignalsChangeNothing(t *testing.T) {
	caught := make(chan os.Signal, 1)
	signal.Notify(caught, syscall.SIGUSR1)
	defer signal.Stop(caught)
	check(t, pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	stop := repeat(func() error {
		start := time.Now()
		for _, id := range threads() {
			_ = syscall.Tgkill(os.Getpid(), id, syscall.SIGUSR1) // the thread may have ended
		}
		// As long again, at least, so that a slow guest has time left for the test.
		time.Sleep(max(5*time.Millisecond, time.Since(start)))
		return nil
	})
	defer func() { _ = stop() }()

	for range 2 { // opening and closing the device too
		node, address := localEcho(t)
		for range 3 {
			conn := dialRDMA(t, node, address)
			check(t, errors.Join(exchange(conn, 100_000), conn.Close()))
		}
		for _, kind := range []verbline.EventKind{verbline.EventConnFailed, verbline.EventRefused, verbline.EventDeviceDown} {
			if n := node.Stats().Events[kind]; n != 0 {
				t.Errorf("%d events of kind %s", n, kind)
			}
		}
		check(t, node.Close())
	}
	if len(caught) == 0 {
		t.Error("no signal arrived")
	}
}

// Both ends of each connection are here and blocked in Read. The runtime keeps
// the threads that it has made, so the count at the end is the peak.
func TestKernelThreadsStayBounded(t *testing.T) {
	connections := 64
	if guest.Long() || guest.Real(t) {
		connections = 1000
	}
	node, address := localEcho(t)
	before := len(threads())
	conns := make([]net.Conn, connections)
	var dialed, done sync.WaitGroup
	for i := range conns {
		dialed.Add(1)
		done.Go(func() {
			conn, err := (&verbline.Dialer{Node: node}).Dial("tcp", address)
			conns[i] = conn
			dialed.Done()
			if err == nil {
				_, err = conn.Read(make([]byte, 1))
				err = errors.Join(err, conn.Close())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	dialed.Wait()
	for _, conn := range conns {
		if conn != nil {
			_, _ = conn.Write([]byte{1}) // Read reports a failure
		}
	}
	done.Wait()
	grown := len(threads()) - before
	t.Logf("%d more threads", grown)
	if limit := 50 + 2*runtime.GOMAXPROCS(0); grown > limit {
		t.Errorf("%d blocked reads made %d threads, want at most %d", 2*connections, grown, limit)
	}
}

// Polls are counted, since a guest's timings say nothing. One spin makes some
// hundreds, so these limits allow an occasional spin and no steady one.
func TestKernelHalfACore(t *testing.T) {
	const group, trips = "/sys/fs/cgroup/half", 200
	server := echoRole(t)
	client := guest.Role(t, "client", func() {
		node := open(t, onlyRDMA)
		conn := dialRDMA(t, node, guest.Line())
		calls := func() uint64 { return node.Stats().Devices[0].DriverCalls }
		start := calls()
		for range trips {
			check(t, exchange(conn, 64))
		}
		if each := (calls() - start) / trips; each > 100 {
			t.Errorf("%d calls of the driver for each round trip", each)
		}

		start = calls()
		check(t, conn.SetReadDeadline(time.Now().Add(time.Second)))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("an idle Read: %v", err)
		}
		if n := calls() - start; n > 1000 {
			t.Errorf("%d calls of the driver in an idle Read", n)
		}
	})
	here, peer := guest.Local(t), guest.Peer(t)
	here.Change(t, fmt.Sprintf("echo +cpu >/sys/fs/cgroup/cgroup.subtree_control; mkdir %s; echo 50000 100000 >%[1]s/cpu.max", group), "rmdir "+group)
	address := at(peer.Addr, startEcho(t, peer, server, ":0"))
	p := here.Start(t, client.After("echo $$ >"+group+"/cgroup.procs"))
	p.Send(t, address)
	p.Finish(t)
}
