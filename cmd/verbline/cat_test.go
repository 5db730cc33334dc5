//go:build linux

package main

import (
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
)

// listening starts a command that listens, and returns its address.
func listening(t *testing.T, env []string, args ...string) (*child.Process, string) {
	t.Helper()
	p := spawn(t, env, args...)
	return p, strings.Fields(p.Stderr.Await(t, "listening on "))[0]
}

// onSoftDevice returns settings that allow only a new software device, and its address.
func onSoftDevice() (env []string, host string) {
	host = bench.RandomLoopback().String()
	return []string{"VERBLINE_PATHS=rdma", "VERBLINE_SOFT_ROCE=" + host}, host
}

func TestCatCarriesBothWaysAndHalfCloses(t *testing.T) {
	softServer, softHost := onSoftDevice()
	softClient, _ := onSoftDevice()
	tcp := []string{"VERBLINE_PATHS=tcp"}
	for name, c := range map[string]struct {
		addr, path     string
		server, client []string
	}{
		"shm":              {"127.0.0.1:0", "shm", nil, nil},
		"tcp":              {"127.0.0.1:0", "tcp", nil, tcp},
		"rdma":             {softHost + ":0", "rdma (soft0)", softServer, softClient},
		"socket file":      {filepath.Join(t.TempDir(), "s"), "shm", nil, nil},
		"socket file only": {filepath.Join(t.TempDir(), "s"), "unix", nil, tcp},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, addr := listening(t, c.server, "cat", "--listen", c.addr)
			client := spawn(t, c.client, "cat", addr)
			request := make([]byte, 1<<20+1)
			_, _ = rand.Read(request)
			go func() {
				_, _ = client.Stdin.Write(request)
				_ = client.Stdin.Close()
			}()
			got := make([]byte, len(request))
			if _, err := io.ReadFull(server.Stdout, got); err != nil || string(got) != string(request) {
				t.Fatalf("the request differs: %v\n%s", err, client.Wait().Stderr)
			}
			// The client's input has ended, and it still receives.
			_, err := io.WriteString(server.Stdin, "reply")
			must(t, err)
			must(t, server.Stdin.Close())
			if o := client.Wait().Expect(t, 0, "over "+c.path); o.Stdout != "reply" {
				t.Errorf("the client printed %q", o.Stdout)
			}
			if o := server.Wait().Expect(t, 0, "over "+c.path); o.Stdout != "" || strings.Contains(o.Stderr, "\x1b") {
				t.Errorf("the server went on with %q and %q", o.Stdout, o.Stderr)
			}
		})
	}
}

func TestCatSpeaksOtherProtocols(t *testing.T) {
	for _, protocol := range []string{"rsocket", "Valkey"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			serverEnv, host := onSoftDevice()
			clientEnv, _ := onSoftDevice()
			server, addr := listening(t, serverEnv, "cat", "--protocol", "valkey, rsocket", "--listen", host+":0")
			spawn(t, clientEnv, "cat", addr).Wait().Expect(t, exitFailure, "protocol")
			client := spawn(t, clientEnv, "cat", "--protocol", protocol, addr)
			_, err := io.WriteString(client.Stdin, "request\n")
			must(t, errors.Join(err, client.Stdin.Close()))
			server.Stdout.AwaitLine(t, "request")
			_, err = io.WriteString(server.Stdin, "reply\n")
			must(t, errors.Join(err, server.Stdin.Close()))
			client.Stdout.AwaitLine(t, "reply")
			if protocol == "Valkey" { // neither end has heard that the other's input has ended
				must(t, server.Signal(os.Interrupt))
			}
			client.Wait().Expect(t, 0, "over rdma")
		})
	}
}

func TestInterruptedCatIsNoCleanEndForItsPeer(t *testing.T) {
	for _, path := range []string{"shm", "tcp"} {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			server, addr := listening(t, nil, "cat", "--listen", "127.0.0.1:0")
			must(t, server.Stdin.Close())
			client := spawn(t, []string{"VERBLINE_PATHS=" + path}, "cat", addr)
			_, err := io.WriteString(client.Stdin, "part\n")
			must(t, err)
			server.Stdout.AwaitLine(t, "part")
			client.Stderr.AwaitLine(t, "connected")
			expectInterrupted(t, client)
			server.Wait().Expect(t, exitFailure, "connection reset")
		})
	}
}

// expectInterrupted presses Ctrl-C, of which p must die without a word.
func expectInterrupted(t *testing.T, p *child.Process) {
	t.Helper()
	must(t, p.Signal(os.Interrupt))
	o := p.Wait()
	if status := p.State.Sys().(syscall.WaitStatus); status.Signal() != syscall.SIGINT || o.Stderr != "" {
		t.Errorf("ended with %v and %q", p.State, o.Stderr)
	}
}

func TestInterruptedListenerRemovesItsSocketFile(t *testing.T) {
	dir := t.TempDir()
	server, _ := listening(t, nil, "cat", "--listen", filepath.Join(dir, "s"))
	expectInterrupted(t, server)
	if left, err := os.ReadDir(dir); len(left) > 0 || err != nil {
		t.Errorf("left behind %v, %v", left, err)
	}
}

func TestClosedPipeEndsCatInSilence(t *testing.T) {
	server, addr := listening(t, nil, "cat", "--listen", "127.0.0.1:0")
	must(t, server.Stdout.Close())
	conn, err := net.Dial("tcp", addr)
	must(t, err)
	defer conn.Close()
	server.Stderr.AwaitLine(t, "connected")
	_, err = io.WriteString(conn, "nobody reads this")
	must(t, err)
	if o := server.Wait().Expect(t, exitSignal+int(syscall.SIGPIPE)); o.Stderr != "" {
		t.Errorf("printed %q", o.Stderr)
	}
}

func TestCatRefuses(t *testing.T) {
	execute(t, "cat").Expect(t, exitUsage, "give an address")
	execute(t, "cat", "9000").Expect(t, exitUsage, "not an address")
	execute(t, "cat", "127.0.0.1:65536").Expect(t, exitUsage, "65535")
	execute(t, "cat", "--listen", "127.0.0.1:0", "127.0.0.1:0").Expect(t, exitUsage, "not both")
	execute(t, "cat", "--protocol", "redis", "127.0.0.1:0").Expect(t, exitUsage, `"redis" is not a protocol`)
	execute(t, "cat", "--protocol", "valkey,rsocket", "127.0.0.1:0").Expect(t, exitUsage, "only --listen takes a list")
	missing := filepath.Join(t.TempDir(), "s")
	spawn(t, nil, "cat", missing).Wait().Expect(t, exitFailure, "no such file")
	spawn(t, []string{"VERBLINE_PATHS=carrier-pigeon"}, "cat", missing).Wait().Expect(t, exitFailure, "VERBLINE_PATHS")
}
