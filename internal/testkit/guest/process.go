//go:build linux

package guest

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/guest/remote"
)

// A Process is a running Command. Its standard output and error are one stream.
type Process struct {
	name string
	conn net.Conn

	mu      sync.Mutex
	changed chan struct{} // closed and replaced when a field below changes
	pid     int
	output  strings.Builder
	awaited int // bytes of output that Await has passed
	exited  bool
	status  int
}

// Start starts a command in the test's folder. When the test ends, the process
// is killed if it still runs, and its output is logged if the test has failed.
func (h *Host) Start(t testing.TB, c Command) *Process {
	t.Helper()
	if role := child.CurrentRole(); role != "" && (h.far || strings.HasPrefix(c.name, "role ")) {
		t.Fatalf("role %s may start only local programs, not %s: declare roles first in the test", role, c.name)
	}
	if c.spec.Dir == "" {
		c.spec.Dir, _ = os.Getwd()
	}
	p := &Process{name: c.name, conn: h.connect(t), changed: make(chan struct{})}
	p.send(t, c.spec)
	var reader sync.WaitGroup
	reader.Go(p.read)
	t.Cleanup(func() {
		defer reader.Wait()
		defer p.conn.Close()
		p.Signal(t, syscall.SIGKILL)
		p.Wait(t)
		if output := p.Output(); t.Failed() && output != "" {
			t.Logf("output of %s on %v:\n%s", p.name, h.Addr, output)
		}
	})
	return p
}

func (h *Host) connect(t testing.TB) net.Conn {
	if !h.far {
		near, far := net.Pipe()
		var server sync.WaitGroup
		server.Go(func() { remote.Serve(far) })
		t.Cleanup(server.Wait)
		return near
	}
	var conn net.Conn
	Eventually(t, "the agent in guest 2", func() bool {
		var err error
		conn, err = net.DialTimeout("tcp", remote.Address, Patience)
		return err == nil
	})
	return conn
}

func (p *Process) read() {
	defer p.conn.Close()
	for in, exited := json.NewDecoder(p.conn), false; !exited; {
		var output remote.Output
		if err := in.Decode(&output); err != nil {
			output = remote.Output{Data: fmt.Appendf(nil, "lost the process: %v\n", err), Exited: true, Status: -1}
		}
		exited = output.Exited
		p.mu.Lock()
		p.pid = max(p.pid, output.PID)
		p.output.Write(output.Data)
		p.exited, p.status = output.Exited, output.Status
		close(p.changed)
		p.changed = make(chan struct{})
		p.mu.Unlock()
	}
}

// send does not mind a process that has ended, as writing to a terminal would not.
func (p *Process) send(t testing.TB, message any) {
	t.Helper()
	_ = p.conn.SetWriteDeadline(time.Now().Add(Patience))
	if err := json.NewEncoder(p.conn).Encode(message); os.IsTimeout(err) {
		t.Fatalf("%s: %v", p.name, err)
	}
}

// wait calls done, with the lock held, after each change until it reports true.
func (p *Process) wait(t testing.TB, what string, done func() bool) {
	t.Helper()
	for timeout := time.After(Patience); ; {
		p.mu.Lock()
		ok, exited, status, changed := done(), p.exited, p.status, p.changed
		p.mu.Unlock()
		if ok {
			return
		}
		if exited {
			t.Fatalf("%s ended with status %d before %s", p.name, status, what)
		}
		select {
		case <-changed:
		case <-timeout:
			t.Fatalf("%s: waited %v for %s", p.name, Patience, what)
		}
	}
}

// Await waits for the next line of output that contains text, and returns what
// follows text on that line, trimmed. Later calls start after that line.
func (p *Process) Await(t testing.TB, text string) (rest string) {
	t.Helper()
	p.wait(t, fmt.Sprintf("a line with %q", text), func() bool {
		for line := range strings.Lines(p.output.String()[p.awaited:]) {
			if !p.exited && !strings.HasSuffix(line, "\n") {
				break
			}
			p.awaited += len(line)
			if _, after, found := strings.Cut(line, text); found {
				rest = strings.TrimSpace(after)
				return true
			}
		}
		return false
	})
	return rest
}

// Wait waits for the end and returns the exit status, or 128 plus the signal.
func (p *Process) Wait(t testing.TB) int {
	t.Helper()
	p.wait(t, "its end", func() bool { return p.exited })
	return p.status
}

// Finish closes the standard input, waits for the end and returns all output.
// The test fails unless the status is 0.
func (p *Process) Finish(t testing.TB) string {
	t.Helper()
	p.CloseInput(t)
	if status := p.Wait(t); status != 0 {
		t.Fatalf("%s ended with status %d", p.name, status)
	}
	return p.Output()
}

// Output returns all output so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// PID returns the id of the process on its host.
func (p *Process) PID(t testing.TB) (pid int) {
	t.Helper()
	p.wait(t, "its start", func() bool { pid = p.pid; return pid != 0 })
	return pid
}

// Signal sends a signal. SIGKILL goes to the process's children too.
func (p *Process) Signal(t testing.TB, signal syscall.Signal) {
	t.Helper()
	p.send(t, remote.Input{Signal: signal})
}

// Send writes a line to the standard input, which a role reads with Line.
func (p *Process) Send(t testing.TB, line string) {
	t.Helper()
	p.send(t, remote.Input{Data: []byte(line + "\n")})
}

// CloseInput ends the standard input.
func (p *Process) CloseInput(t testing.TB) {
	t.Helper()
	p.send(t, remote.Input{EOF: true})
}

// Line waits, in a role, for the next line that the test sends. It returns ""
// once the test has called CloseInput or Finish.
func Line() string {
	var line []byte
	for b := []byte{0}; ; line = append(line, b[0]) {
		if _, err := os.Stdin.Read(b); err != nil || b[0] == '\n' {
			return string(line)
		}
	}
}
