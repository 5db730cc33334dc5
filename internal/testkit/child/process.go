package child

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
)

// A Process is a running command. It has a pipe for each standard stream that
// the command left unset. A process that fills a pipe waits for the test to read.
type Process struct {
	*os.Process
	State          *os.ProcessState // set by Wait
	Stdin          io.WriteCloser
	Stdout, Stderr *Output

	wait func() Result
}

// Start starts cmd. When the test ends, the process is killed if it still runs,
// and its unread output is logged if the test has failed.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := new(Process)
	var err error
	if cmd.Stdin == nil {
		p.Stdin, err = cmd.StdinPipe()
	}
	for stream, output := range map[*io.Writer]**Output{&cmd.Stdout: &p.Stdout, &cmd.Stderr: &p.Stderr} {
		if *stream == nil && err == nil {
			var r, w *os.File
			r, w, err = os.Pipe()
			defer w.Close() // the process gets a copy
			*stream, *output = w, &Output{bufio.NewReader(r), r}
		}
	}
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	p.Process = cmd.Process
	p.wait = sync.OnceValue(func() (r Result) {
		var readers sync.WaitGroup
		readers.Go(func() { r.Stdout = p.Stdout.rest() })
		readers.Go(func() { r.Stderr = p.Stderr.rest() })
		readers.Wait()
		_ = cmd.Wait() // the status tells the caller what happened
		p.State, r.Status = cmd.ProcessState, cmd.ProcessState.ExitCode()
		return r
	})
	t.Cleanup(func() {
		_ = p.Kill()
		if r := p.Wait(); t.Failed() && r.Stdout+r.Stderr != "" {
			t.Logf("output of %v:\n%.4096s%.8192s", cmd.Args, r.Stdout, r.Stderr)
		}
	})
	return p
}

// Run starts cmd with no input, and waits for it to end.
func Run(t testing.TB, cmd *exec.Cmd) Result {
	t.Helper()
	p := Start(t, cmd)
	if p.Stdin != nil {
		_ = p.Stdin.Close()
	}
	return p.Wait()
}

// Wait reads the rest of the output and waits for the process to end. Later
// calls return the same Result.
func (p *Process) Wait() Result { return p.wait() }

// An Output is a process's standard output or error.
type Output struct {
	*bufio.Reader
	io.Closer
}

// Await reads up to the first line that contains text, and returns what follows
// text on that line, trimmed. It stops the test if the output ends first.
func (o *Output) Await(t testing.TB, text string) string {
	t.Helper()
	_, rest, _ := strings.Cut(o.AwaitLine(t, text), text)
	return strings.TrimSpace(rest)
}

// AwaitLine is like Await, but returns the whole line.
func (o *Output) AwaitLine(t testing.TB, text string) string {
	t.Helper()
	var seen strings.Builder
	for {
		line, err := o.ReadString('\n')
		if strings.Contains(line, text) {
			return line
		}
		seen.WriteString(line)
		if err != nil {
			t.Fatalf("%v before a line with %q, after:\n%s", err, text, seen.String())
		}
	}
}

func (o *Output) rest() string {
	if o == nil {
		return ""
	}
	defer o.Close()
	text, _ := io.ReadAll(o)
	return string(text)
}

// A Result is what a finished process left behind.
type Result struct {
	Status         int    // -1 if a signal ended the process
	Stdout, Stderr string // what the test had not read yet
}

// Expect stops the test unless the process ended with status and printed each
// text, on either stream.
func (r Result) Expect(t testing.TB, status int, texts ...string) Result {
	t.Helper()
	if r.Status != status {
		t.Fatalf("status %d, want %d\nstdout: %s\nstderr: %s", r.Status, status, r.Stdout, r.Stderr)
	}
	for _, text := range texts {
		if !strings.Contains(r.Stdout+r.Stderr, text) {
			t.Fatalf("the output lacks %q\nstdout: %s\nstderr: %s", text, r.Stdout, r.Stderr)
		}
	}
	return r
}
