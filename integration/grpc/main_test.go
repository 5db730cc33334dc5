package main

import (
	"context"
	"syscall"
	"testing"

	"google.golang.org/grpc/connectivity"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

func TestUnaryLargeAndStreamingCalls(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		host := exampletest.NewHost(path)
		server := exampletest.Serve(t, host.Command(t, "serve", host.AnyPort()))
		exampletest.Expect(t, exampletest.NewHost(path).Command(t, "call", server.Addr), "connected over "+path.String(),
			"of 64 bytes, intact: true", "of 8388608 bytes, intact: true", "streamed 100 messages")
	})
}

func TestGracefulStopLetsAStreamFinish(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		ctx, cancel := context.WithTimeout(t.Context(), exampletest.Patience)
		defer cancel()
		host := exampletest.NewHost(path)
		server := exampletest.Serve(t, host.Command(t, "serve", host.AnyPort()))
		conn, err := connect(server.Addr, &verbline.Dialer{Node: exampletest.NewHost(path).Node(t)})
		must(err)
		defer conn.Close()
		stream, err := pb.NewTestServiceClient(conn).FullDuplexCall(ctx)
		must(err)
		must(exchange(stream, 64))

		must(server.Signal(syscall.SIGTERM))
		if !conn.WaitForStateChange(ctx, connectivity.Ready) {
			t.Fatal("the server's GOAWAY never came")
		}
		must(exchange(stream, 1<<20))
		must(finish(stream))
		server.Wait().Expect(t, 0)
	})
}
