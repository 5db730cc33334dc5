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
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

func TestMain(m *testing.M) {
	if !child.IsProgram() && os.Geteuid() != 0 {
		fmt.Fprintln(os.Stderr, "these tests need root: run make test-integration")
		os.Exit(1)
	}
	child.Main(m, obey)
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
				go func() { panic(serve(l)) }() // like a real server, it ends if Accept fails
				answer = "listening"
			}
		case "dial":
			var c net.Conn
			if c, err = verbline.Dial(first, second); err == nil {
				answer, err = verbline.PathOf(c).String(), ping(c, 100<<10)
				_ = c.Close()
			}
		case "setuid":
			uid, _ := strconv.Atoi(first)
			answer, err = "done", syscall.Setuid(uid)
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

// serve echoes until Accept fails.
func serve(l net.Listener) error {
	for {
		c, err := l.Accept()
		if err != nil {
			return err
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
type peer struct{ *child.Process }

func start(t testing.TB, attr syscall.SysProcAttr, env ...string) *peer {
	t.Helper()
	cmd := child.Command(t, "/proc/self/exe") // which any user may run, wherever the file is
	cmd.Env, cmd.Dir, cmd.SysProcAttr = append(cmd.Env, env...), "/", &attr
	cmd.Cancel, cmd.WaitDelay = nil, time.Minute // it must still be alive when the test ends, and leave when its input does
	p := child.Start(t, cmd)
	t.Cleanup(func() {
		_ = p.Stdin.Close()
		p.Wait().Expect(t, 0)
	})
	return &peer{p}
}

// expect gives an order, and checks that the answer has want in it.
func (p *peer) expect(t testing.TB, order, want string) {
	t.Helper()
	_, _ = fmt.Fprintln(p.Stdin, order)
	got, err := p.Stdout.ReadString('\n')
	if err != nil || !strings.Contains(got, want) || strings.Contains(got, "failed: ") != strings.Contains(want, "failed") {
		t.Fatalf("%s: got %q, %v; want %q", order, got, err, want)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB, config verbline.Config) *verbline.Node {
	t.Helper()
	node, err := verbline.Open(config)
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func freeAddress() string { return netip.AddrPortFrom(bench.RandomLoopback(), 7007).String() }

func listen(t testing.TB, node *verbline.Node, network, address string) *verbline.Listener {
	t.Helper()
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), network, address)
	check(t, err)
	go func() { _ = serve(l) }()
	return l.(*verbline.Listener)
}

func dial(t testing.TB, node *verbline.Node, network, address string, want verbline.Path) net.Conn {
	t.Helper()
	c, err := (&verbline.Dialer{Node: node}).Dial(network, address)
	check(t, err)
	t.Cleanup(func() { _ = c.Close() })
	if check(t, ping(c, 100)); verbline.PathOf(c) != want {
		t.Fatalf("dial %s took %v, want %v", address, verbline.PathOf(c), want)
	}
	return c
}
