//go:build kernel

package channel_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func overKernel(t *testing.T) path {
	return path{name: "kernel", via: verbline.PathRDMA, host: guest.Local(t).Addr.String(), direct: true, slow: true, noAtomics: guest.Driver == "siw"}
}

func TestKernelSuite(t *testing.T) { runSuite(t, overKernel(t)) }

// TestKernelTwoHosts has the owner's code do nothing but echo messages.
func TestKernelTwoHosts(t *testing.T) {
	const size = 300_000
	ctx := bounded(t)
	owner := guest.Role(t, "owner", func() {
		node, host := overKernel(t).open(t, verbline.Config{})
		listener, err := (&verbline.ListenConfig{Node: node}).Listen(ctx, "tcp", net.JoinHostPort(host, "0"))
		check(t, err)
		fmt.Println("listening on", listener.Addr())
		conn, err := listener.Accept()
		check(t, err)
		c, err := node.NewChannel(ctx, conn, verbline.ChannelConfig{RequireDirect: true})
		check(t, err)
		region := newRegion(t, node, size, verbline.ReadWrite)
		message, err := region.Handle(verbline.ReadWrite)
		for err == nil {
			check(t, c.Send(ctx, message))
			message, err = c.Recv(ctx, message)
		}
		wantError(t, "Recv", err, io.EOF)
		wantBytes(t, "the region", region.Bytes()[8:], pattern(8, size-8))
	})
	peer := guest.Peer(t).Start(t, owner)
	node, _ := overKernel(t).open(t, verbline.Config{})
	conn, err := (&verbline.Dialer{Node: node}).DialContext(ctx, "tcp", peer.Await(t, "listening on"))
	check(t, err)
	c, err := node.NewChannel(ctx, conn, verbline.ChannelConfig{})
	check(t, err)
	handle, err := c.Recv(ctx, nil)
	check(t, err)
	remote, err := c.Attach(ctx, handle)
	check(t, err)

	local := newRegion(t, node, size-8, verbline.ReadOnly)
	check(t, remote.Write(ctx, pattern(8, size-8), 8))
	check(t, remote.Read(ctx, local.Bytes(), 8))
	wantBytes(t, "what was read back", local.Bytes(), pattern(8, size-8))
	first, errAdd := remote.FetchAdd(ctx, 0, 5)
	second, errSwap := remote.CompareSwap(ctx, 0, 5, 9)
	if err := errors.Join(errAdd, errSwap); overKernel(t).noAtomics {
		wantError(t, "an atomic", err, errors.ErrUnsupported)
	} else if err != nil || first != 0 || second != 5 {
		t.Errorf("the atomics give %d and %d, %v", first, second, err)
	}
	exchangeSizes(t, c, c, []int{0, 64, 4096, 65536, size})
	check(t, c.Close())
	peer.Finish(t)
}

func TestKernelHugePages(t *testing.T) {
	const size = 2 << 20
	guest.Require(t)
	ctx := bounded(t)
	fd, err := unix.MemfdCreate("huge", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING|unix.MFD_HUGETLB)
	check(t, err)
	f := os.NewFile(uintptr(fd), "huge")
	defer f.Close()
	check(t, f.Truncate(size))
	node, _ := overSHM.open(t, verbline.Config{})
	if _, err := node.MapRegion(f, verbline.ReadWrite); err == nil || !strings.Contains(err.Error(), "nr_hugepages") {
		t.Errorf("without huge pages, MapRegion gives %v", err)
	}
	guest.Local(t).Change(t, "echo 1 >/proc/sys/vm/compact_memory; echo 1 >/proc/sys/vm/nr_hugepages", "echo 0 >/proc/sys/vm/nr_hugepages")
	each(t, []path{overSHM, overKernel(t)}, func(t *testing.T, p path) {
		pair := p.pair(t)
		region, err := pair.nodeA.MapRegion(f, verbline.ReadWrite)
		check(t, err)
		check(t, pair.attach(t, region, verbline.ReadWrite).Write(ctx, []byte(p.name), size-8))
		got := make([]byte, len(p.name))
		check(t, pair.attach(t, region, verbline.ReadOnly).Read(ctx, got, size-8))
		wantBytes(t, "the huge page", got, []byte(p.name))
		check(t, region.Close())
	})
}
