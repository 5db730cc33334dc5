//go:build linux

package shm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// mappedBytes returns the address space that both ends of a link use for its segment.
func mappedBytes(t testing.TB, e end) (total int) {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	byInode, own := map[int]int{}, 0
	for line := range strings.Lines(string(maps)) {
		var from, to uint64
		var inode int
		var other string
		_, _ = fmt.Sscanf(line, "%x-%x %s %s %s %d", &from, &to, &other, &other, &other, &inode)
		if byInode[inode] += int(to - from); from == pool.Addr(e.inner.segment.Bytes()) {
			own = inode
		}
	}
	return byInode[own]
}

// fill writes data in pieces of the sizes that next gives, until the link can grow no
// further, and returns how much it took.
func fill(t testing.TB, e end, data []byte, next func() int) (sent int) {
	c := e.inner
	c.send.lock.Lock()
	defer c.send.lock.Unlock()
	for sent < len(data) {
		room, err := c.Reserve(min(next(), len(data)-sent))
		switch retryIn := c.send.growth.retryIn; {
		case err != nil:
			t.Fatal(err)
		case room != nil:
			sent += copy(room, data[sent:])
			_ = c.Commit(len(room), false)
		case retryIn == 0 || retryIn > stallTime:
			return sent
		default:
			c.Wait(link.Send) // which must end although the reader does nothing
		}
	}
	return sent
}

func always(n int) func() int { return func() int { return n } }

var plenty = conntest.Pattern(7, 24<<20)

func TestHoldsAsMuchAsTCPWhileNobodyReads(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for name, next := range map[string]func() int{
		"7": always(7), "100": always(100), "33 KiB": always(33 << 10), "all at once": always(len(plenty)),
		"mixed": func() int { return 1 + random.IntN(1<<random.IntN(18)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, b := r.pair(t)
			// The second round starts wherever the first has left the rings.
			for range 2 {
				held := fill(t, a, plenty, next)
				if held < defaultBuffer || r.SharedBytes() > 8<<20 {
					t.Fatalf("%d bytes are held, in %d", held, r.SharedBytes())
				}
				mustRead(t, b, plenty[:held])
				next = always(4096)
			}
		})
	}
}

func TestSetBufferBoundsAndRaises(t *testing.T) {
	for _, c := range []struct{ write, read, least, most int }{
		{4096, 4096, 8192, smallRing}, {32 << 10, 0, 96 << 10, 144 << 10}, {0, 32 << 10, 96 << 10, 144 << 10},
		{512 << 10, 0, 576 << 10, 1200 << 10}, {0, 10 << 20, 10 << 20, 14 << 20}, {1 << 30, 1 << 30, maxBuffer, 21 << 20},
	} {
		a, b := newRig(t).pair(t)
		if c.write > 0 {
			a.inner.SetBuffer(link.Send, c.write)
		}
		if c.read > 0 {
			b.inner.SetBuffer(link.Recv, c.read)
		}
		held := fill(t, a, plenty, always(1000))
		if held < c.least || held > c.most {
			t.Errorf("%+v: %d bytes are held", c, held)
		}
		mustRead(t, b, plenty[:held])
	}
}

// blockedWrite starts a Write that needs a larger ring than a has, and returns once it has parked.
func blockedWrite(t *testing.T, a end) <-chan error {
	done := make(chan error, 1)
	_ = a.SetWriteDeadline(time.Now().Add(time.Minute))
	go func() {
		_, err := a.Write(plenty[:1<<20])
		done <- err
	}()
	eventually(t, "the writer parks", func() bool { return a.inner.send.writer.Load()&flagParked != 0 })
	return done
}

func TestBlockedWriterGrowsOnceItMay(t *testing.T) {
	for name, lift := range map[string]func(r *rig, a, b end){
		"write buffer": func(_ *rig, a, _ end) { a.inner.SetBuffer(link.Send, 2<<20) },
		"read buffer":  func(_ *rig, _, b end) { b.inner.SetBuffer(link.Recv, 2<<20) },
		"quota":        func(r *rig, _, _ end) { _ = r.group.SetLimits("shm shared_bytes=max") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			a, b := r.pair(t)
			if name == "quota" {
				_ = r.group.SetLimits("shm shared_bytes=0")
			} else {
				a.inner.SetBuffer(link.Send, 1)
			}
			done := blockedWrite(t, a)
			lift(r, a, b)
			if err := <-done; err != nil {
				t.Error(err)
			}
		})
	}
}

// openRecordPair returns a link whose reader has caught up with an open record.
func openRecordPair(t *testing.T) (a, b end) {
	a, b = newRig(t).pair(t)
	held := fill(t, a, plenty[:2<<20], always(100))
	mustRead(t, b, plenty[:held])
	if data, err := b.inner.Peek(); data != nil || err != nil || b.inner.receivable() || b.inner.recv.taken == 0 {
		t.Fatalf("the reader found %d bytes, %v, or no open record", len(data), err)
	}
	return a, b
}

func TestWhatFollowsAnOpenRecord(t *testing.T) {
	for name, c := range map[string]struct {
		act  func(a end)
		data string
		err  error
	}{
		"more":  {func(a end) { _, _ = a.Write([]byte("more")); _ = a.CloseWrite() }, "more", nil},
		"end":   {func(a end) { _ = a.Close() }, "", nil},
		"death": {func(a end) { _ = unix.Shutdown(int(a.inner.doorbell.fd), unix.SHUT_RDWR) }, "", syscall.ECONNRESET},
		"a shorter length": {func(a end) {
			o := &a.inner.send.open
			o.headerWord().Store(header(o.position, kindOpen, o.length-1))
		}, "", syscall.EPROTO},
	} {
		a, b := openRecordPair(t)
		c.act(a)
		if got, err := io.ReadAll(b); string(got) != c.data || !errors.Is(err, c.err) {
			t.Errorf("%s: read %q, %v", name, got, err)
		}
	}
}

func TestLoanThatCloseWriteVoidsKeepsItsBytesAndHarmsNobody(t *testing.T) {
	for _, sent := range []int{200 << 10, 2 << 20} { // the second loan extends an open record
		a, b := newRig(t).pair(t)
		fill(t, a, plenty[:sent], always(1000))
		a.inner.send.lock.Lock()
		room, _ := a.inner.Reserve(5000)
		_ = a.inner.CloseWrite()
		a.inner.send.lock.Unlock()
		want := bytes.Repeat([]byte{0xff}, len(room))
		copy(room, want)
		if got, err := io.ReadAll(b); !bytes.Equal(got, plenty[:sent]) || err != nil {
			t.Errorf("read %d of %d bytes, %v", len(got), sent, err)
		}
		if a.inner.shrink(); len(room) == 0 || !bytes.Equal(room, want) {
			t.Errorf("the loan of %d bytes has lost them", len(room))
		}
	}
}

func TestHalfClosedLinkGivesItsRingsBack(t *testing.T) {
	r := newRig(t)
	a, b := r.pair(t)
	mustWrite(t, a, plenty[:3<<20])
	_ = a.CloseWrite()
	a.inner.shrink() // which must leave what is unread
	if got, err := io.ReadAll(b); !bytes.Equal(got, plenty[:3<<20]) || err != nil {
		t.Fatalf("read %d bytes, %v", len(got), err)
	}
	if a.inner.shrink(); r.SharedBytes() != 2*headSize || backed(t, a) > 64<<10 {
		t.Errorf("%d bytes are charged, and %d have pages", r.SharedBytes(), backed(t, a))
	}
}

// The process keeps too little address space for its reserve, so the reader may map no whole ring.
func TestShortOfAddressSpace(t *testing.T) {
	role := child.NewRole(t, "reader", func([]string) {
		r := newRig(t)
		a, b := r.pair(t)
		idle, _ := r.pair(t)
		sizes := slices.Repeat([]int{1, maxPayload, 3000, 70 << 10, 17}, 1000)
		held := fill(t, a, plenty, func() int { sizes = sizes[1:]; return sizes[0] })
		got := make([]byte, held)
		text, _ := os.ReadFile("/proc/self/statm")
		var pages uint64
		_, _ = fmt.Sscan(string(text), &pages)
		if err := unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: pages*uint64(os.Getpagesize()) + 100<<20, Max: unix.RLIM_INFINITY}); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(b, got); err != nil || !bytes.Equal(got, plenty[:held]) || len(b.inner.recv.view) > mediumRing {
			t.Errorf("reading gave %v, the wrong bytes, or a view of %d bytes", err, len(b.inner.recv.view))
		}
		if held := fill(t, idle, plenty, always(1000)); held > smallRing {
			t.Errorf("a writer grew into the reserve, and holds %d bytes", held)
		}
		if _, _, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0); report.ReasonOf(err) != report.Resources || !strings.Contains(err.Error(), "ulimit -v") {
			t.Errorf("a dial gave %v", err)
		}
	})
	child.Run(t, role.Command(t)).Expect(t, 0)
}
