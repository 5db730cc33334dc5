package channel_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
)

func numbered(source []byte, i int) []byte {
	message := source[:8+i*7919%(len(source)-8)]
	binary.LittleEndian.PutUint64(message, uint64(i))
	return message
}

// writeUntilKilled is the child of TestKilledWriter.
func writeUntilKilled(t *testing.T, p path, address string) {
	ctx, source := bounded(t), pattern(6, 300_000)
	node, _ := p.open(t, verbline.Config{})
	conn, err := (&verbline.Dialer{Node: node}).DialContext(ctx, "tcp", address)
	check(t, err)
	c, err := node.NewChannel(ctx, conn, verbline.ChannelConfig{})
	check(t, err)
	for i := 0; ; i++ {
		check(t, sendInTurn(ctx, c, i, numbered(source, i)))
	}
}

func TestKilledWriter(t *testing.T) {
	each(t, []path{overSHM, overTCP}, func(t *testing.T, p path) {
		role := child.NewRole(t, "writer", func(args []string) { writeUntilKilled(t, p, args[0]) })
		ctx, pair, source := bounded(t), p.nodes(t, verbline.Config{}), pattern(6, 300_000)
		for round := range 6 {
			writer := child.Start(t, role.Command(t, pair.listener.Addr().String()))
			conn, err := pair.listener.Accept()
			check(t, err)
			c, err := pair.nodeA.NewChannel(ctx, conn, verbline.ChannelConfig{})
			check(t, err)
			for i := 0; err == nil; i++ {
				if i == 1+11*round {
					check(t, writer.Kill())
				}
				var got []byte
				if got, err = recvInTurn(ctx, c, i, nil); err == nil {
					wantBytes(t, "a message of the dying writer", got, numbered(source, i))
				}
			}
			wantError(t, "after the last message", err, syscall.ECONNRESET)
			_, _ = c.Close(), writer.Wait()
		}
	})
}

func TestFiles(t *testing.T) {
	const size = 100_000
	content := pattern(7, size)
	memfd := func(flags int) *os.File {
		fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|flags)
		check(t, err)
		f := os.NewFile(uintptr(fd), "test")
		_, err = f.Write(content)
		check(t, err)
		return f
	}
	each(t, basicPaths(), func(t *testing.T, p path) {
		ctx, pair, got := bounded(t), p.pair(t), make([]byte, size)
		for _, flags := range []int{unix.MFD_ALLOW_SEALING, 0} {
			f := memfd(flags)
			defer f.Close()
			region, err := pair.nodeA.MapRegion(f, verbline.ReadWrite)
			check(t, err)
			remote := pair.attach(t, region, verbline.ReadWrite)
			check(t, remote.Write(ctx, []byte("new"), 0))
			check(t, pair.attach(t, region, verbline.ReadOnly).Read(ctx, got, 0))
			wantBytes(t, "the memfd", got, append([]byte("new"), content[3:]...))
			if err := f.Truncate(0); (err == nil) != (flags == 0) {
				t.Errorf("with flags %d, truncation gives %v", flags, err)
			} else if err == nil && p.via != verbline.PathRDMA {
				// The owner serves this file, and must survive its missing pages.
				if err := remote.Read(ctx, got, 0); err == nil || !strings.Contains(err.Error(), "shrunk") {
					t.Errorf("reading a truncated file gives %v", err)
				}
			}
			check(t, region.Close())
		}

		name := filepath.Join(t.TempDir(), "file")
		check(t, os.WriteFile(name, content, 0o400))
		f, err := os.Open(name)
		check(t, err)
		_, err = pair.nodeA.MapRegion(f, verbline.ReadWrite)
		wantError(t, "a read-only file as ReadWrite", err, verbline.ErrReadOnly)
		theirs, errA := pair.nodeA.MapRegion(f, verbline.ReadOnly)
		ours, errB := pair.nodeB.MapRegion(f, verbline.ReadOnly)
		check(t, errors.Join(errA, errB, f.Close()))
		defer theirs.Close()
		defer ours.Close()
		remote := pair.attach(t, theirs, verbline.ReadOnly)
		check(t, remote.Read(ctx, got, 0))
		wantBytes(t, "the file", got, content)
		wantError(t, "reading into a file", remote.Read(ctx, ours.Bytes(), 0), verbline.ErrReadOnly)
		target := newRegion(t, pair.nodeA, size, verbline.ReadWrite)
		check(t, pair.attach(t, target, verbline.ReadWrite).Write(ctx, ours.Bytes(), 0))
		wantBytes(t, "a write from a file", target.Bytes(), content)
	})
}

func regionMappings(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	check(t, err)
	return strings.Count(string(maps), "memfd:verbline-region")
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

func TestNothingIsLeftBehind(t *testing.T) {
	each(t, basicPaths(), func(t *testing.T, p path) {
		ctx, pair := bounded(t), p.nodes(t, verbline.Config{})
		cycle := func() {
			pair.connect(t)
			before := regionMappings(t)
			region := newRegion(t, pair.nodeA, 4096, verbline.ReadWrite)
			check(t, pair.attach(t, region, verbline.ReadOnly).Read(ctx, make([]byte, 8), 0))
			remote := pair.attach(t, region, verbline.ReadWrite)
			if mapped := regionMappings(t)-before > 2; mapped != (p.via == verbline.PathSHM) {
				t.Errorf("that the holder maps the region is %v", mapped)
			}
			pair.lease(t, region, 0, 8, verbline.ReadOnly)
			check(t, loanOf(t, pair.b, []byte("never taken")).Send(ctx, 5))
			check(t, errors.Join(pair.a.Close(), pair.b.Close(), region.Close()))
			runtime.KeepAlive(remote)
		}
		cycle()
		files, goroutines := descriptors(t), runtime.NumGoroutine()
		for range 5 {
			cycle()
		}
		eventually(t, "counts to return", func() bool {
			return descriptors(t) <= files && runtime.NumGoroutine() <= goroutines && regionMappings(t) == 0
		})
	})
}

func TestLeasesStayOutOfCoreDumps(t *testing.T) {
	pair := overSHM.pair(t)
	pair.lease(t, newRegion(t, pair.nodeA, 8, verbline.ReadOnly), 0, 8, verbline.ReadOnly)
	smaps, err := os.ReadFile("/proc/self/smaps")
	check(t, err)
	mappings := regexp.MustCompile(`(?s)memfd:verbline-leases.*?VmFlags:([a-z ]*)`).FindAllSubmatch(smaps, -1)
	if len(mappings) < 2 || slices.ContainsFunc(mappings, func(m [][]byte) bool { return !bytes.Contains(m[1], []byte(" dd")) }) {
		t.Errorf("the %d mappings of leases are not all marked", len(mappings))
	}
}

func TestForgottenRemoteIsUnmapped(t *testing.T) {
	pair := overSHM.pair(t)
	region := newRegion(t, pair.nodeA, 4096, verbline.ReadOnly)
	remote := pair.attach(t, region, verbline.ReadOnly)
	attached := regionMappings(t)
	runtime.KeepAlive(remote)
	eventually(t, "the view to go", func() bool {
		runtime.GC()
		return regionMappings(t) < attached
	})
}
