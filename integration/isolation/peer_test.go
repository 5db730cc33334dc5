//go:build linux

// Package isolation tries shared memory between users, in namespaces and at the
// system's limits. It needs root.
package isolation

import (
	"bufio"
	"bytes"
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

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

const peerVariable = "VERBLINE_TEST_PEER"

func TestMain(m *testing.M) {
	if os.Getenv(peerVariable) != "" {
		obey()
		return
	}
	if os.Geteuid() != 0 {
		fmt.Fprintln(os.Stderr, "these tests need root: run make test-integration")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// obey answers each line of input with one line of output.
func obey() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		verb, rest, _ := strings.Cut(lines.Text(), " ")
		first, second, _ := strings.Cut(rest, " ")
		var answer string
		var err error
		switch verb {
		case "listen":
			var l net.Listener
			if l, err = verbline.Listen(first, second); err == nil {
				go serve(l)
				answer = "listening"
			}
		case "dial":
			var c net.Conn
			if c, err = verbline.Dial(first, second); err == nil {
				answer, err = verbline.PathOf(c).String(), ping(c, 100<<10)
				_ = c.Close()
			}
		case "sh":
			var out []byte
			out, err = exec.Command("sh", "-ec", rest).CombinedOutput()
			answer = strings.Join(strings.Fields(string(out)), " ")
		}
		if err != nil {
			answer += fmt.Sprint("failed: ", err)
		}
		fmt.Println(answer)
	}
}

// serve echoes, and like a real server ends the process if Accept fails.
func serve(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			if os.Getenv(peerVariable) != "" {
				panic(err)
			}
			return
		}
		go func() {
			defer c.Close()
			_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 4096))
		}()
	}
}

func ping(c net.Conn, size int) error {
	_ = c.SetDeadline(time.Now().Add(time.Minute))
	want, got := conntest.Pattern(byte(size), size), make([]byte, size)
	go func() { _, _ = c.Write(want) }()
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%d bytes came back changed", size)
	}
	return nil
}

// A peer is a second process that obeys.
type peer struct {
	*os.Process
	in  io.Writer
	out *bufio.Reader
}

func start(t *testing.T, attr syscall.SysProcAttr, env ...string) *peer {
	t.Helper()
	cmd := exec.Command("/proc/self/exe") // which any user may run, wherever the file is
	cmd.Env = append(append(os.Environ(), peerVariable+"=1"), env...)
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = "/", os.Stderr, &attr
	in, err := cmd.StdinPipe()
	check(t, err)
	out, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() {
		_ = in.Close()
		if err := cmd.Wait(); err != nil {
			t.Errorf("the peer: %v", err)
		}
	})
	return &peer{cmd.Process, in, bufio.NewReader(out)}
}

// expect gives an order, and checks that the answer has want in it.
func (p *peer) expect(t *testing.T, order, want string) {
	t.Helper()
	_, _ = fmt.Fprintln(p.in, order)
	got, err := p.out.ReadString('\n')
	if err != nil || !strings.Contains(got, want) || strings.Contains(got, "failed: ") != strings.Contains(want, "failed") {
		t.Fatalf("%s: got %q, %v; want %q", order, got, err, want)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, config verbline.Config) *verbline.Node {
	t.Helper()
	node, err := verbline.Open(config)
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func freeAddress() string { return netip.AddrPortFrom(bench.RandomLoopback(), 7007).String() }

func listen(t *testing.T, node *verbline.Node, network, address string) *verbline.Listener {
	t.Helper()
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), network, address)
	check(t, err)
	go serve(l)
	return l.(*verbline.Listener)
}

func dial(t *testing.T, node *verbline.Node, network, address string, want verbline.Path) net.Conn {
	t.Helper()
	c, err := (&verbline.Dialer{Node: node}).Dial(network, address)
	check(t, err)
	t.Cleanup(func() { _ = c.Close() })
	if check(t, ping(c, 100)); verbline.PathOf(c) != want {
		t.Fatalf("dial %s took %v, want %v", address, verbline.PathOf(c), want)
	}
	return c
}
