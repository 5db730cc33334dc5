//go:build kernel

package kernel

import (
	"bytes"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func openWithRails(t *testing.T) *verbline.Node {
	node, err := verbline.Open(verbline.Config{Paths: onlyRDMA, Rails: []string{"eth0", "eth1"}, PeerTimeout: guest.Patience})
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func TestKernelStripesOverTwoDevices(t *testing.T) {
	const size = 1 << 20
	role := guest.Role(t, "owner", func() {
		node := openWithRails(t)
		l := listen(t, node, anyPort(guest.Local(t).Addr))
		region, err := node.NewRegion(size, verbline.ReadWrite)
		check(t, err)
		defer region.Close()
		handle, err := region.Handle(verbline.ReadWrite)
		check(t, err)
		serve(t, node, l, func(conn net.Conn) {
			if owner, err := node.NewChannel(t.Context(), conn, verbline.ChannelConfig{}); err == nil && owner.Send(t.Context(), handle) == nil {
				_, _ = owner.Recv(t.Context(), nil)
			}
		})
		fmt.Println("port", portOf(l))
		guest.Line()
	})
	guest.RequireRoCE(t, "iWARP has no rails")
	here, there := guest.Local(t), guest.Peer(t)
	for _, h := range []*guest.Host{here, there} {
		h.Change(t, "rdma link add rxe1 type rxe netdev eth1", "! test -e /sys/class/infiniband/rxe1 || rdma link del rxe1")
	}
	owner, node := there.Start(t, role), openWithRails(t)
	holder, err := node.NewChannel(t.Context(), dialRDMA(t, node, at(there.Addr, owner.Await(t, "port"))), verbline.ChannelConfig{})
	check(t, err)
	handle, err := holder.Recv(t.Context(), nil)
	check(t, err)
	remote, err := holder.Attach(t.Context(), handle)
	check(t, err)

	var want []byte
	read := func() {
		got := make([]byte, size)
		if err := remote.Read(t.Context(), got, 0); err != nil || !bytes.Equal(got, want) {
			t.Errorf("the read brought other bytes: %v", err)
		}
	}
	// A stripe's set-up takes fewer than 30 requests, and an even share of a read is 8.
	guest.Eventually(t, "reads and writes on the second device", func() bool {
		want = conntest.Pattern(byte(time.Now().UnixNano()), size)
		check(t, remote.Write(t.Context(), want, 0))
		before := requestsOn(node, "rxe1")
		read()
		return before > 30 && requestsOn(node, "rxe1") >= before+4
	})

	var removed atomic.Bool
	var reading sync.WaitGroup
	reading.Go(func() {
		for last := false; !last && !t.Failed(); read() {
			last = removed.Load()
		}
	})
	func() {
		defer reading.Wait()
		defer removed.Store(true)
		there.Shell(t, "rdma link del rxe1")
	}()
	check(t, holder.Close())
	owner.Finish(t)
}

func requestsOn(node *verbline.Node, device string) uint64 {
	for _, d := range node.Stats().Devices {
		if d.Name == device {
			return d.WorkRequests
		}
	}
	return 0
}
