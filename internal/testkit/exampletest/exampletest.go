// Package exampletest runs example programs as their users would: as processes,
// with their paths chosen by the environment.
package exampletest

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/child"
)

// Patience bounds every wait, and is only reached by a test that fails.
const Patience = 2 * time.Minute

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

// Command returns the program that TestMain passed to [child.Main], to run on h.
func (h Host) Command(t *testing.T, args ...string) *exec.Cmd {
	return h.Program(t, child.Executable(t), args...)
}

// Program returns any program, to run on h until the test ends at the latest.
func (h Host) Program(t *testing.T, name string, args ...string) *exec.Cmd {
	cmd := child.Command(t, name, args...)
	cmd.Env = append(cmd.Env, h.Env()...)
	return cmd
}

// Expect runs cmd, which must succeed and print each text.
func Expect(t *testing.T, cmd *exec.Cmd, texts ...string) {
	t.Helper()
	child.Run(t, cmd).Expect(t, 0, texts...)
}

// A Server is a running program that has logged "listening on ADDR".
type Server struct {
	*child.Process
	Addr string
}

// Serve starts cmd with no input, and waits until it listens.
func Serve(t *testing.T, cmd *exec.Cmd) *Server {
	t.Helper()
	p := child.Start(t, cmd)
	_ = p.Stdin.Close()
	return &Server{p, strings.Fields(p.Stderr.Await(t, "listening on "))[0]}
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
