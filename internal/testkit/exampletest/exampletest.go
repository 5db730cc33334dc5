// Package exampletest runs example programs as their users would: as processes,
// with their paths chosen by the environment.
package exampletest

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// Patience bounds every wait, and is only reached by a test that fails.
const Patience = 2 * time.Minute

const asProgram = "VERBLINE_TEST_AS_EXAMPLE"

// Main is the body of TestMain. In a process that Host.Command started, it runs
// the program in place of the tests.
func Main(m *testing.M, main func()) {
	if os.Getenv(asProgram) != "" {
		main()
		os.Exit(0)
	}
	os.Exit(m.Run())
}

// EachPath runs test for shared memory, and for RDMA on the software device.
func EachPath(t *testing.T, test func(t *testing.T, path verbline.Path)) {
	if runtime.GOOS != "linux" {
		t.Skip("the fast paths exist only on Linux")
	}
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA} {
		t.Run(path.String(), func(t *testing.T) {
			t.Parallel()
			test(t, path)
		})
	}
}

// A Host is an address, and the settings with which one process there prefers a path.
type Host struct {
	Path verbline.Path
	Addr netip.Addr
}

// NewHost returns a Host with a loopback address of its own.
func NewHost(path verbline.Path) Host { return Host{path, bench.RandomLoopback()} }

// AnyPort returns an address to listen on.
func (h Host) AnyPort() string { return netip.AddrPortFrom(h.Addr, 0).String() }

// Env returns the settings. Shared memory needs none. The software device has
// no fallback, so that a slow machine cannot change the path.
func (h Host) Env() []string {
	if h.Path != verbline.PathRDMA {
		return nil
	}
	return []string{"VERBLINE_PATHS=rdma", "VERBLINE_SOFT_ROCE=" + h.Addr.String()}
}

// Node opens a Node in this process that allows only h's path.
func (h Host) Node(t *testing.T) *verbline.Node {
	t.Helper()
	node, err := bench.Endpoint{Path: h.Path, Host: h.Addr, Software: h.Path == verbline.PathRDMA}.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node
}

// Command returns the program under test, to run on h.
func (h Host) Command(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := h.Program(t, self, args...)
	cmd.Env = append(cmd.Env, asProgram+"=1")
	return cmd
}

// Program returns any program, to run on h until the test ends at the latest.
func (h Host) Program(t *testing.T, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = append(os.Environ(), h.Env()...)
	return cmd
}

// Expect runs cmd, which must succeed and print each text.
func Expect(t *testing.T, cmd *exec.Cmd, texts ...string) {
	t.Helper()
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd.Args[1:], err, output)
	}
	for _, text := range texts {
		if !strings.Contains(string(output), text) {
			t.Fatalf("%v did not print %q:\n%s", cmd.Args[1:], text, output)
		}
	}
}

// A Server is a running program that has logged "listening on ADDR".
type Server struct {
	*exec.Cmd
	Addr string
	log  *bufio.Scanner
}

// Serve starts cmd, and waits until it listens.
func Serve(t *testing.T, cmd *exec.Cmd) *Server {
	t.Helper()
	stderr, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	s := &Server{Cmd: cmd, log: bufio.NewScanner(stderr)}
	s.Addr = strings.Fields(s.Await(t, "listening on "))[0]
	return s
}

// Await reads the server's log up to text, and returns the rest of that line.
func (s *Server) Await(t *testing.T, text string) string {
	t.Helper()
	var seen []string
	for s.log.Scan() {
		if _, rest, ok := strings.Cut(s.log.Text(), text); ok {
			return rest
		}
		seen = append(seen, s.log.Text())
	}
	t.Fatalf("the server ended without logging %q:\n%s", text, strings.Join(seen, "\n"))
	return ""
}

// Get fetches a page on a new connection from dialer, and says which path that took.
func Get(ctx context.Context, dialer *verbline.Dialer, url string) (body string, path verbline.Path, err error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", 0, err
	}
	conn, err := dialer.DialContext(ctx, "tcp", request.URL.Host)
	if err != nil {
		return "", 0, err
	}
	defer conn.Close()
	transport := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", 0, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return string(text), verbline.PathOf(conn), err
}
