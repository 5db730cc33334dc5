//go:build kernel

package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func twoRailNode(t *testing.T) *verbline.Node {
	node, err := verbline.Open(verbline.Config{Rails: []string{"eth0", "eth1"}, PeerTimeout: guest.Patience})
	ok(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func TestKernelStreamOutlivesItsLinks(t *testing.T) {
	role := guest.Role(t, "server", func() {
		l, err := (&verbline.ListenConfig{Node: twoRailNode(t)}).Listen(t.Context(), "tcp", netip.AddrPortFrom(guest.Local(t).Addr, 0).String())
		ok(t, err)
		server := grpc.NewServer()
		defer server.Stop()
		pb.RegisterTestServiceServer(server, echo{})
		go func() { _ = server.Serve(l) }()
		fmt.Println("listening", l.Addr())
		guest.Line()
	})
	if !guest.Long() {
		t.Skip("waits out two hold-downs; VERBLINE_TEST_LONG=1 runs it")
	}
	guest.RequireRoCE(t, "iWARP has no rails")
	here, there := guest.Local(t), guest.Peer(t)
	const addBoth = `for n in 0 1; do test -e /sys/class/infiniband/rxe$n || rdma link add rxe$n type rxe netdev eth$n; done`
	for _, h := range []*guest.Host{here, there} {
		h.Change(t, addBoth, addBoth+"; rdma link del rxe1")
	}
	server := there.Start(t, role)

	dialer := verbline.Dialer{Node: twoRailNode(t)}
	var conn atomic.Pointer[verbline.Conn]
	client, err := grpc.NewClient("passthrough:///"+server.Await(t, "listening"), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			c, err := dialer.DialContext(ctx, "tcp", addr)
			if fast, _ := c.(*verbline.Conn); fast == nil || conn.Swap(fast) != nil {
				t.Errorf("gRPC dialed again, or got a %T: %v", c, err)
			}
			return c, err
		}))
	ok(t, err)
	defer client.Close()
	stream, err := pb.NewTestServiceClient(client).FullDuplexCall(t.Context())
	ok(t, err)

	// Checked messages flow all the time, so that each failure finds some under way.
	var calls atomic.Int64
	var stop atomic.Bool
	var longestPause atomic.Int64
	ended := make(chan error, 1)
	go func() {
		for i := 0; !stop.Load(); i++ {
			began, want := time.Now(), conntest.Pattern(byte(i), 100+i%7*3000)
			err := stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: want}})
			var reply *pb.StreamingOutputCallResponse
			if err == nil {
				reply, err = stream.Recv()
			}
			if err != nil || !bytes.Equal(reply.GetPayload().GetBody(), want) {
				ended <- fmt.Errorf("message %d was lost or changed: %w", i, err)
				return
			}
			longestPause.Store(max(longestPause.Load(), int64(time.Since(began))))
			calls.Add(1)
			time.Sleep(10 * time.Millisecond) // leaves the one CPU to the commands
		}
		ended <- nil
	}()
	// wantOn waits until messages flow on a device, or with "" on TCP.
	wantOn := func(after, device string) {
		t.Helper()
		began, since := time.Now(), calls.Load()
		guest.Eventually(t, fmt.Sprintf("messages on %q after %s", device, after), func() bool {
			if len(ended) > 0 {
				t.Fatalf("after %s: %v", after, <-ended)
			}
			if c := conn.Load(); c == nil || (verbline.PathOf(c) == verbline.PathTCP) != (device == "") || device != "" && c.Device() != device {
				since = calls.Load()
			}
			return calls.Load() > since+10
		})
		t.Logf("%s: on %q within %v; the longest call took %v", after, device, time.Since(began).Round(time.Millisecond),
			time.Duration(longestPause.Swap(0)).Round(time.Millisecond))
	}

	wantOn("the dial", "rxe0")
	plug := guest.PullCable(t)
	wantOn("pulling the cable", "rxe1")
	plug()
	wantOn("plugging it in", "rxe0")
	there.Shell(t, "rdma link del rxe0")
	wantOn("removing the server's device", "rxe1")
	here.Shell(t, "rdma link del rxe1; rdma link del rxe0")
	there.Shell(t, "rdma link del rxe1")
	wantOn("removing the client's device and all others", "")
	here.Shell(t, addBoth)
	there.Shell(t, addBoth)
	wantOn("their return", "rxe0")

	stop.Store(true)
	ok(t, <-ended)
	ok(t, client.Close())
	server.Finish(t)
}
