//go:build kernel

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/redcon"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

const largeValue = 3 << 20

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// program returns the path of one of Valkey's programs.
func program(t *testing.T, name string) string {
	t.Helper()
	guest.Require(t)
	guest.RequireRoCE(t, "Valkey needs WRITE WITH IMMEDIATE")
	folder := os.Getenv("VERBLINE_TEST_VALKEY")
	if folder == "" {
		t.Fatal("VERBLINE_TEST_VALKEY is not set: run this test with scripts/test-kernel")
	}
	return filepath.Join(folder, name)
}

// startServer runs a real server in the other guest, with TCP off.
func startServer(t *testing.T) (server *guest.Process, addr string) {
	peer := guest.Peer(t)
	server = peer.Start(t, guest.Exec(program(t, "valkey-server"),
		"--port", "0", "--rdma-bind", peer.Addr.String(), "--rdma-port", "6379", "--protected-mode", "no", "--save", ""))
	server.Await(t, "Ready to accept connections rdma")
	return server, netip.AddrPortFrom(peer.Addr, 6379).String()
}

func open(t *testing.T) *verbline.Node {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathRDMA}, PeerTimeout: guest.Patience})
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

// together runs n copies of work at once.
func together(n int, work func(i int) error) error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = work(i) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// roundTrip stores values under keys of their own and reads them back, in one pipeline.
func roundTrip(ctx context.Context, c client, prefix int, values ...string) error {
	var commands [][]string
	for i, value := range values {
		key := fmt.Sprint(prefix, ":", i)
		commands = append(commands, []string{"SET", key, value}, []string{"GET", key})
	}
	replies, err := c.pipeline(ctx, commands...)
	if err != nil {
		return err
	}
	for i, value := range values {
		if replies[2*i] != "OK" || replies[2*i+1] != value {
			return fmt.Errorf("value %d of %d bytes came back changed", i, len(value))
		}
	}
	return nil
}

// mixedLoad runs pipelines of small values from 32 goroutines, two of which also move a large one.
func mixedLoad(ctx context.Context, c client) error {
	large := string(conntest.Pattern(1, largeValue+1))
	return together(32, func(i int) error {
		values := make([]string, 50)
		for j := range values {
			values[j] = large[i*1000+j:][:7*j]
		}
		if i < 2 {
			values[25] = large[i:][:largeValue]
		}
		return roundTrip(ctx, c, i, values...)
	})
}

// publishAndReceive has four subscribers get the messages of four publishers.
func publishAndReceive(t *testing.T, c client) {
	const parties, each = 4, 25
	ctx, cancel := context.WithTimeout(t.Context(), guest.Patience)
	var subscribers sync.WaitGroup
	defer subscribers.Wait()
	defer cancel()
	check(t, together(parties, func(i int) error {
		channel, arrived := fmt.Sprint(t.Name(), i), make(chan string, each)
		subscribers.Go(func() { c.subscribe(ctx, channel, func(m string) { arrived <- m }) })
		for sent := 0; sent < each; {
			receivers, err := c.publish(ctx, channel, strconv.Itoa(sent))
			if err != nil {
				return err
			}
			sent += int(receivers) // 0 until the subscription is in place
		}
		for want := range each {
			select {
			case got := <-arrived:
				if got != strconv.Itoa(want) {
					return fmt.Errorf("message %d is %q", want, got)
				}
			case <-ctx.Done():
				return fmt.Errorf("message %d did not arrive", want)
			}
		}
		return nil
	}))
}

func TestKernelClientLibraries(t *testing.T) {
	server, addr := startServer(t)
	dialer, clients := &verbline.Dialer{Node: open(t), Protocol: verbline.ProtocolValkey}, map[string]client{}
	for name, connect := range libraries {
		c := connect(t, dialer, addr)
		clients[name] = c
		t.Run(name+"/pipelines", func(t *testing.T) { check(t, mixedLoad(t.Context(), c)) })
		t.Run(name+"/pubsub", func(t *testing.T) { publishAndReceive(t, c) })
	}
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		server.Signal(t, signal)
		if status := server.Wait(t); status != 0 && status != 128+int(signal) {
			t.Fatalf("the server ended with status %d", status)
		}
		server, _ = startServer(t)
		for name, c := range clients {
			t.Run(fmt.Sprint(name, "/after the server was ", signal), func(t *testing.T) {
				// As over TCP, a write may fail once on each connection to the old server.
				guest.Eventually(t, "the client to recover", func() bool {
					return together(8, func(i int) error { return roundTrip(t.Context(), c, i, "again") }) == nil
				})
			})
		}
	}
}

func TestKernelExample(t *testing.T) {
	_, addr := startServer(t)
	var out strings.Builder
	check(t, run(t.Context(), &out, addr))
	for _, want := range []string{"go-redis: id=", "valkey-go: id=", "connections over rdma"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("the output lacks %q:\n%s", want, &out)
		}
	}
}

// The server has 1,024 receives, and allows no retry once they are used up.
func TestKernelStoppedServerIsNotOverrun(t *testing.T) {
	const commands = 1500
	server, addr := startServer(t)
	node := open(t)
	conn, err := (&verbline.Dialer{Node: node, Protocol: verbline.ProtocolValkey}).Dial("tcp", addr)
	check(t, err)
	ping := func() error {
		_, err := io.WriteString(conn, "PING\r\n")
		return err
	}
	const counter = "cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err"
	before := guest.Local(t).Shell(t, counter)
	check(t, ping()) // waits for the server's buffer

	server.Signal(t, syscall.SIGSTOP)
	sent := 1
	for ; sent < commands; sent++ {
		check(t, conn.SetWriteDeadline(time.Now().Add(time.Second)))
		if ping() != nil {
			break
		}
		time.Sleep(time.Millisecond) // so that each is a message of its own
	}
	if sent == commands {
		t.Errorf("a stopped server took %d commands", sent)
	}
	server.Signal(t, syscall.SIGCONT)
	check(t, conn.SetDeadline(time.Now().Add(guest.Patience)))
	for ; sent < commands; sent++ {
		check(t, ping())
	}
	want := strings.Repeat("+PONG\r\n", commands)
	got := make([]byte, len(want))
	_, err = io.ReadFull(conn, got)
	check(t, err)
	if after := guest.Local(t).Shell(t, counter); string(got) != want || after != before {
		t.Errorf("the replies are wrong, or the RNR errors went from %s to %s", before, after)
	}
}

func TestKernelCat(t *testing.T) {
	_, addr := startServer(t)
	// The server disconnects without waiting for its last writes, so QUIT must follow the answer.
	const script = `{ printf 'PING\r\n'; for i in $(seq 600); do grep -qs PONG %[3]s && break; sleep 0.1; done; printf 'QUIT\r\n'; } |
		%[1]s cat --protocol valkey %[2]s >%[3]s && cat %[3]s`
	output := guest.Local(t).Shell(t, fmt.Sprintf(script, guest.Binary(t), addr, filepath.Join(t.TempDir(), "output")))
	if !strings.Contains(output, "over rdma") || !strings.Contains(output, "+PONG") {
		t.Errorf("cat printed %q", output)
	}
}

func TestKernelValkeyCLITalksToAGoServer(t *testing.T) {
	cli, here := program(t, "valkey-cli"), guest.Local(t).Addr
	config := verbline.ListenConfig{Node: open(t), Protocols: []verbline.Protocol{verbline.ProtocolValkey}}
	ln, err := config.Listen(t.Context(), "tcp", netip.AddrPortFrom(here, 6380).String())
	check(t, err)
	var server sync.WaitGroup
	defer server.Wait()
	defer ln.Close()
	server.Go(func() {
		_ = redcon.Serve(ln, func(conn redcon.Conn, command redcon.Command) {
			conn.WriteBulk(command.Args[len(command.Args)-1]) // every command is ECHO
		}, nil, nil)
	})

	cli = fmt.Sprintf("timeout 100 %s --rdma -h %v -p 6380", cli, here)
	if got := guest.Peer(t).Shell(t, cli+" -r 500 echo hello"); got != strings.TrimSpace(strings.Repeat("hello\n", 500)) {
		t.Errorf("valkey-cli printed %q", got)
	}
	value, file := conntest.Pattern(2, largeValue), filepath.Join(os.Getenv("XCHG"), "valkey-value")
	check(t, os.WriteFile(file, value, 0o644))
	guest.Peer(t).Shell(t, fmt.Sprintf("%s -x echo <%s >%[2]s.echoed", cli, file))
	if got, err := os.ReadFile(file + ".echoed"); !bytes.Equal(got, append(value, '\n')) {
		t.Errorf("%d bytes came back changed: %v", len(got), err)
	}
}
