package interop

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

// patience bounds every wait. It is long because the guest is emulated.
const patience = 5 * time.Minute

// A guest runs shell commands. It keeps one TCP connection to the host open,
// takes a command from it, and answers there with the output and the status.
type guest struct {
	*cable
	control *net.TCPListener
}

const guestLoop = `ip addr add %[1]v/64 dev eth0 nodad
while exec 3<>/dev/tcp/%[2]v/%[3]d && read -r line <&3; do
  (bash -o pipefail -c "$line" </dev/null; echo "` + statusMark + `$?") >&3 2>&3 &
done`

func bootGuest(t *testing.T) *guest {
	g := &guest{cable: newCable(t)}
	var err error
	g.control, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(hostAddr, 0)))
	check(t, err)
	var output strings.Builder
	vm := exec.Command("../../scripts/guest", fmt.Sprintf(guestLoop, guestAddr6, hostAddr, g.control.Addr().(*net.TCPAddr).Port))
	vm.Env = append(os.Environ(), "TAP="+guestTap, "GUEST_SECONDS=1800")
	vm.Stdout, vm.Stderr = &output, &output
	vm.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	check(t, vm.Start())
	exited := make(chan error, 1)
	go func() {
		err := vm.Wait()
		g.control.Close()
		exited <- err
	}()
	t.Cleanup(func() {
		g.control.Close() // which ends the guest's loop
		defer time.AfterFunc(30*time.Second, func() { _ = vm.Process.Signal(syscall.SIGTERM) }).Stop()
		if err := <-exited; err != nil {
			t.Errorf("guest: %v\n%s", err, &output)
		}
	})
	g.start(t, "true").wait()
	return g
}

// A job is a command that runs in the guest.
type job struct {
	t      *testing.T
	line   string
	lines  chan string // closed after the exit status
	output []string
	failed context.Context // done once the command has failed, so that nothing waits for it
}

func (g *guest) start(t *testing.T, format string, args ...any) *job {
	t.Helper()
	check(t, g.control.SetDeadline(time.Now().Add(patience)))
	conn, err := g.control.Accept()
	check(t, err)
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	j := &job{t: t, line: fmt.Sprintf(format, args...), lines: make(chan string, 1000)}
	failed, fail := context.WithCancelCause(context.Background())
	j.failed = failed
	go j.read(conn, fail)
	t.Cleanup(func() {
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		for line := range j.lines {
			j.output = append(j.output, line)
		}
		if t.Failed() {
			t.Logf("in the guest, %s:\n%.2000s", j.line, strings.Join(j.output, "\n"))
		}
		conn.Close()
	})
	_, err = fmt.Fprintln(conn, j.line)
	check(t, err)
	return j
}

func (j *job) read(conn net.Conn, fail context.CancelCauseFunc) {
	defer close(j.lines)
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, 1<<20)
	for lines.Scan() {
		j.lines <- lines.Text()
		if _, status, ended := strings.Cut(lines.Text(), statusMark); ended {
			if status != "0" {
				fail(fmt.Errorf("the guest's command exited with status %s", status))
			}
			return
		}
	}
	fail(fmt.Errorf("no exit status from the guest: %w", cmp.Or(lines.Err(), io.EOF)))
}

// await returns the next line that contains text.
func (j *job) await(text string) string {
	j.t.Helper()
	for line := range j.lines {
		if j.output = append(j.output, line); strings.Contains(line, text) {
			return line
		}
	}
	j.t.Fatalf("no %q from the guest: %v", text, context.Cause(j.failed))
	return ""
}

const statusMark = "exit status of the job: "

// wait returns the output of a command that has to succeed.
func (j *job) wait() string {
	j.t.Helper()
	if line := j.await(statusMark); !strings.HasSuffix(line, statusMark+"0") {
		j.t.Fatal(line)
	}
	return strings.Join(j.output, "\n")
}

// awaitListener returns once the guest's connection manager listens on port.
func (g *guest) awaitListener(t *testing.T, port uint16) {
	t.Helper()
	g.start(t, `for i in $(seq 600); do rdma resource show cm_id | grep 'LISTEN.*:%d ' && exit; sleep 0.2; done; false`, port).wait()
}

// TestAgainstSoftRoCE holds every test that needs the guest, so that it boots once.
func TestAgainstSoftRoCE(t *testing.T) {
	g := bootGuest(t)
	for _, test := range []struct {
		name string
		run  func(*testing.T, *guest)
	}{
		{"rping", testRping},
		{"operations", testOperations},
		{"cat", testCat},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, g) })
	}
}
