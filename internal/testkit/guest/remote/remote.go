//go:build linux

// Package remote runs one process at the far end of a connection. The client
// sends a Spec and then Inputs, and receives Outputs, all as JSON.
package remote

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// Address is where guest 2 serves. It is on the guests' second network, which
// stays up when the cable is pulled.
const Address = "198.51.100.2:7000"

// A Spec says what to run. Env is added to the server's environment.
type Spec struct {
	Args, Env []string
	Dir       string
}

// An Input is a signal for the process, bytes for its standard input, or the
// end of that.
type Input struct {
	Signal syscall.Signal `json:",omitempty"`
	Data   []byte         `json:",omitempty"`
	EOF    bool           `json:",omitempty"`
}

// An Output is the process's id, bytes from its standard output and error, or,
// last, its status as a shell would give it.
type Output struct {
	PID    int    `json:",omitempty"`
	Data   []byte `json:",omitempty"`
	Exited bool   `json:",omitempty"`
	Status int    `json:",omitempty"`
}

// Serve runs the process that conn asks for. It kills the process and its
// group if the client goes away first.
func Serve(conn io.ReadWriteCloser) {
	defer conn.Close()
	in, out := json.NewDecoder(conn), &sender{encoder: json.NewEncoder(conn)}
	var spec Spec
	if in.Decode(&spec) != nil || len(spec.Args) == 0 {
		return
	}
	cmd := exec.Command(spec.Args[0], spec.Args[1:]...)
	cmd.Env, cmd.Dir = append(os.Environ(), spec.Env...), spec.Dir
	cmd.Stdout, cmd.Stderr = out, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = 5 * time.Second // for output that a background child holds open
	stdin, err := cmd.StdinPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		_ = out.send(Output{Data: []byte(err.Error() + "\n"), Exited: true, Status: 127})
		return
	}
	_ = out.send(Output{PID: cmd.Process.Pid})

	var relay sync.WaitGroup
	relay.Go(func() { relayInput(in, cmd.Process, stdin) })
	_ = cmd.Wait()
	status := cmd.ProcessState.ExitCode()
	if wait := cmd.ProcessState.Sys().(syscall.WaitStatus); wait.Signaled() {
		status = 128 + int(wait.Signal())
	}
	_ = out.send(Output{Exited: true, Status: status})
	relay.Wait() // closing before the client does could reset the connection and lose the status
}

func relayInput(in *json.Decoder, process *os.Process, stdin io.WriteCloser) {
	for {
		var input Input
		switch err := in.Decode(&input); {
		case err != nil:
			if process.Signal(syscall.Signal(0)) == nil {
				_ = syscall.Kill(-process.Pid, syscall.SIGKILL)
			}
			return
		case input.Signal == syscall.SIGKILL && process.Signal(syscall.Signal(0)) == nil:
			_ = syscall.Kill(-process.Pid, syscall.SIGKILL)
		case input.Signal != 0:
			_ = process.Signal(input.Signal)
		case input.EOF:
			stdin.Close()
		default:
			_, _ = stdin.Write(input.Data)
		}
	}
}

type sender struct {
	mu      sync.Mutex
	encoder *json.Encoder
}

func (s *sender) send(output Output) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.encoder.Encode(output)
}

func (s *sender) Write(p []byte) (int, error) { return len(p), s.send(Output{Data: p}) }
