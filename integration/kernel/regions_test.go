//go:build kernel

package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

const fileSize = 200_000

// sharing is a Node with both ends of a Channel over the kernel's device.
type sharing struct {
	node   *verbline.Node
	holder *verbline.Channel
}

func share(t *testing.T) sharing {
	node := open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	config := verbline.ChannelConfig{RequireDirect: true}
	serve(t, node, l, func(conn net.Conn) {
		if owner, err := node.NewChannel(t.Context(), conn, config); err == nil {
			_, _ = owner.Recv(t.Context(), nil)
		}
	})
	holder, err := node.NewChannel(t.Context(), dialRDMA(t, node, l.Addr().String()), config)
	check(t, err)
	return sharing{node, holder}
}

// mapFile makes a file in dir with the pattern 1, and a read-only Region of it.
func (s sharing) mapFile(t *testing.T, dir string, flag int) (*verbline.Region, string) {
	dir, err := os.MkdirTemp(dir, "verbline") //nolint:usetesting // the file system matters
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	name := filepath.Join(dir, "file")
	check(t, os.WriteFile(name, conntest.Pattern(1, fileSize), 0o600))
	f, err := os.OpenFile(name, flag, 0)
	check(t, err)
	defer f.Close()
	region, err := s.node.MapRegion(f, verbline.ReadOnly)
	check(t, err)
	t.Cleanup(func() { _ = region.Close() })
	return region, name
}

func (s sharing) attach(t *testing.T, region *verbline.Region, rights verbline.Rights) *verbline.Remote {
	t.Helper()
	handle, err := region.Handle(rights)
	check(t, err)
	remote, err := s.holder.Attach(t.Context(), handle)
	check(t, err)
	return remote
}

func expectContents(t *testing.T, what string, remote *verbline.Remote, pattern byte) {
	t.Helper()
	got := make([]byte, fileSize)
	if err := remote.Read(t.Context(), got, 0); err != nil || !bytes.Equal(got, conntest.Pattern(pattern, fileSize)) {
		t.Fatalf("%s: the bytes are not those of pattern %d: %v", what, pattern, err)
	}
}

// A truncation gives a file new pages, while a device keeps those that it pinned.
func TestKernelMappedFileIsRewritten(t *testing.T) {
	s := share(t)
	region, name := s.mapFile(t, "/dev/shm", os.O_RDWR)
	first := s.attach(t, region, verbline.ReadOnly)
	copy(region.Bytes(), conntest.Pattern(2, fileSize))
	expectContents(t, "a second holder, after a write in place", s.attach(t, region, verbline.ReadOnly), 2)
	expectContents(t, "the first holder, after a write in place", first, 2)

	check(t, os.WriteFile(name, conntest.Pattern(3, fileSize), 0o600))
	second := s.attach(t, region, verbline.ReadOnly)
	expectContents(t, "a new holder, after a rewrite", second, 3)
	if err := first.Read(t.Context(), make([]byte, 1), 0); !errors.Is(err, verbline.ErrRevoked) {
		t.Errorf("an old holder, after a rewrite: %v", err)
	}

	check(t, os.WriteFile(name, conntest.Pattern(4, fileSize), 0o600))
	guest.Eventually(t, "a holder to hear of a rewrite with no further Attach", func() bool {
		return errors.Is(second.Read(t.Context(), make([]byte, 1), 0), verbline.ErrRevoked)
	})
	expectContents(t, "a new holder, after a second rewrite", s.attach(t, region, verbline.ReadOnly), 4)
}

// Linux 6.1 pins neither mapping, and later kernels pin both.
func TestKernelReadOnlyFile(t *testing.T) {
	s := share(t)
	region, name := s.mapFile(t, "/var/tmp", os.O_RDONLY)
	expectContents(t, "the file", s.attach(t, region, verbline.ReadOnly), 1)

	target, err := s.node.NewRegion(fileSize, verbline.ReadWrite)
	check(t, err)
	defer target.Close()
	remote := s.attach(t, target, verbline.ReadWrite)
	for pattern := byte(1); pattern <= 2; pattern++ {
		check(t, remote.Write(t.Context(), region.Bytes(), 0))
		expectContents(t, "a write from the file", remote, pattern)
		check(t, os.WriteFile(name, conntest.Pattern(pattern+1, fileSize), 0o600))
	}
	expectContents(t, "the rewritten file", s.attach(t, region, verbline.ReadOnly), 3)

	inMemory, _ := s.mapFile(t, "/dev/shm", os.O_RDONLY)
	handle, err := inMemory.Handle(verbline.ReadOnly)
	check(t, err)
	if remote, err = s.holder.Attach(t.Context(), handle); err == nil {
		expectContents(t, "the file in memory", remote, 1)
	} else if t.Log(err); !strings.Contains(err.Error(), "Linux 6.2") || !strings.Contains(err.Error(), "open the file for writing") {
		t.Error("the error does not name the cause and the remedy")
	}
}

func TestKernelRegionGetsHugePages(t *testing.T) {
	const setting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
	here := guest.Local(t)
	here.Change(t, "echo 1 >/proc/sys/vm/compact_memory; echo advise >"+setting, "echo never >"+setting)
	s := share(t)
	region, err := s.node.NewRegion(5<<20, verbline.ReadWrite)
	check(t, err)
	defer region.Close()
	if got := here.Shell(t, fmt.Sprintf("awk '/^ShmemPmdMapped/ {print $2}' /proc/%d/smaps_rollup", os.Getpid())); got != "4096" {
		t.Errorf("%s KiB of a Region of 5 MiB are in huge pages, want 4096", got)
	}
	remote := s.attach(t, region, verbline.ReadWrite)
	want, offset := conntest.Pattern(5, fileSize), 4<<20-fileSize/2 // across the end of the huge pages
	check(t, remote.Write(t.Context(), want, int64(offset)))
	if !bytes.Equal(region.Bytes()[offset:][:fileSize], want) {
		t.Error("a write did not arrive")
	}
}
