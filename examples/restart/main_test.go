//go:build linux

package main

import (
	"context"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

// A starter starts one generation of the server, and returns where it listens
// and how to stop it gracefully.
type starter func(addr, name string) (bound string, stop func() error)

func TestEndsOnTheFastPathAgain(t *testing.T) {
	// The paths take turns. Between fork and exec, one subtest's child would hold the
	// socket that the other has just closed, and the kernel would still give it clients.
	var turn sync.Mutex
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		turn.Lock()
		t.Cleanup(turn.Unlock)
		host := exampletest.NewHost(path)
		start := asProcesses(t, host)
		if path == verbline.PathRDMA {
			start = onOneDevice(t, host)
		}
		addr, stopBlue := start(host.AnyPort(), "blue")
		start(addr, "green")

		dialer := &verbline.Dialer{Node: exampletest.NewHost(path).Node(t)}
		if body, got, err := exampletest.Get(t.Context(), dialer, "http://"+addr); body != "blue\n" && body != "green\n" || got != path {
			t.Fatalf("while both run: %q over %s, %v", body, got, err)
		}
		if err := stopBlue(); err != nil {
			t.Fatal(err)
		}
		tcp := &verbline.Dialer{Node: exampletest.NewHost(verbline.PathTCP).Node(t)}
		if body, _, err := exampletest.Get(t.Context(), tcp, "http://"+addr); body != "green\n" {
			t.Fatalf("TCP did not carry on at once: %q, %v", body, err)
		}
		// A client can learn of the takeover only by dialling.
		for deadline := time.Now().Add(exampletest.Patience); ; time.Sleep(20 * time.Millisecond) {
			body, got, err := exampletest.Get(t.Context(), dialer, "http://"+addr)
			if body == "green\n" && got == path {
				return
			}
			if time.Now().After(deadline) {
				t.Fatalf("afterwards: %q over %s, %v", body, got, err)
			}
		}
	})
}

func asProcesses(t *testing.T, host exampletest.Host) starter {
	return func(addr, name string) (string, func() error) {
		server := exampletest.Serve(t, host.Command(t, addr, name))
		return server.Addr, func() error {
			_ = server.Signal(syscall.SIGTERM)
			server.Wait().Expect(t, 0)
			return nil
		}
	}
}

// onOneDevice runs the generations in this process. Processes share an adapter,
// but the software device belongs to one.
func onOneDevice(t *testing.T, host exampletest.Host) starter {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathRDMA, verbline.PathTCP}, SoftRoCE: host.Addr})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return func(addr, name string) (string, func() error) {
		ln, err := listen(t.Context(), node, addr)
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error, 1)
		go func() { done <- serve(ctx, ln, name) }()
		stop := sync.OnceValue(func() error {
			cancel()
			return <-done
		})
		t.Cleanup(func() { _ = stop() })
		return ln.Addr().String(), stop
	}
}
