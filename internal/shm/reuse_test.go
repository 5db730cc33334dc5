//go:build linux

package shm

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// keepSpares makes spares last for the whole test, however slow the machine is.
func keepSpares(t *testing.T) {
	usual := spareTime
	spareTime = time.Hour
	t.Cleanup(func() { spareTime = usual })
}

func closeBoth(a, b end) { _, _ = a.Close(), b.Close() }

// reusablePair returns a pair that will leave a spare.
func (r *rig) reusablePair(t *testing.T) (a, b end) {
	closeBoth(r.pair(t))
	return r.pair(t)
}

func (r *rig) links() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.conns)
}

func TestConformanceOnSpares(t *testing.T) {
	keepSpares(t)
	conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) {
		r := newRig(t)
		first, second := r.reusablePair(t)
		closeBoth(first, second)
		a, b := r.pair(t)
		if a.inner.segment != first.inner.segment {
			t.Fatal("the dial made a new segment")
		}
		return a, b
	})
}

func TestSpareShowsNothingOfTheLastConnection(t *testing.T) {
	keepSpares(t)
	r := newRig(t)
	oldA, oldB := r.reusablePair(t)
	mustWrite(t, oldA, []byte("secret, and never read"))
	mustWrite(t, oldB, []byte("secret as well"))
	closeBoth(oldA, oldB)
	for _, u := range r.group.Usage() {
		if u.Use != 0 {
			t.Errorf("a spare is charged %d of %v", u.Use, u.Resource)
		}
	}

	a, b := r.pair(t)
	if a.inner.segment != oldA.inner.segment || b.inner.segment != oldB.inner.segment {
		t.Fatal("the dial made a new segment")
	}
	if bytes.Contains(a.inner.segment.Bytes(), []byte("secret")) {
		t.Error("the segment holds the last connection's bytes")
	}
	if id := a.Info().Identity; id == oldA.Info().Identity || id != b.Info().Identity || a.LocalAddr().String() != b.RemoteAddr().String() {
		t.Errorf("the ends are %x at %v and %x from %v", id, a.LocalAddr(), b.Info().Identity, b.RemoteAddr())
	}
	if oldA.inner.SendFile(os.Stdin) == nil || oldA.inner.lendSocket(func(uintptr) {}) == nil {
		t.Error("the closed link can still use the socket")
	}
	mustWrite(t, a, []byte("new"))
	mustRead(t, b, []byte("new"))
}

func TestOnlyAnOrderlyEndLeavesASpare(t *testing.T) {
	keepSpares(t)
	for name, end := range map[string]func(a, b end){
		"one end is open": func(a, _ end) { _ = a.Close() },
		"a reset":         func(a, b end) { _ = b.SetLinger(0); closeBoth(a, b) },
		"a grown ring":    func(a, b end) { mustWrite(t, b, make([]byte, mediumRing/2)); closeBoth(a, b) },
		"a passed file":   func(a, b end) { _ = b.inner.SendFile(os.Stdin); closeBoth(a, b) },
		"a loan is out": func(a, b end) {
			mustWrite(t, a, []byte("lent"))
			reader := b.Receiver()
			if err := reader.Lock(t.Context()); err != nil {
				t.Fatal(err)
			}
			_, _ = reader.Peek(t.Context())
			reader.Lend(true)
			t.Cleanup(reader.EndLoan)
			reader.Unlock()
			closeBoth(a, b)
		},
	} {
		r := newRig(t)
		oldA, oldB := r.reusablePair(t)
		end(oldA, oldB)
		if a, _ := r.pair(t); a.inner.segment == oldA.inner.segment {
			t.Errorf("%s: the segment was used again", name)
		}
	}
}

func TestSpareWakesAPeerThatWaitsForRoom(t *testing.T) {
	keepSpares(t)
	r := newRig(t)
	a, b := r.reusablePair(t)
	a.inner.SetBuffer(link.Recv, 1)
	b.inner.SetBuffer(link.Send, 1)
	failed := make(chan error)
	go func() {
		_, err := io.CopyN(b, zeros{}, 1<<30)
		failed <- err
	}()
	eventually(t, "the writer parks", func() bool { return a.inner.recv.writer.Load()&flagParked != 0 })
	_ = a.Close()
	if err := <-failed; !errors.Is(err, syscall.EPIPE) {
		t.Errorf("the writer got %v", err)
	}
}

// A program can probe that socket through SyscallConn, on the network unix.
func TestLentSocketShowsTheCloseOfAPeerThatKeepsASpare(t *testing.T) {
	keepSpares(t)
	for closer := range 2 {
		a, b := newRig(t).reusablePair(t)
		ends := [2]end{a, b}
		probe := func() (err error) {
			_ = ends[1-closer].inner.lendSocket(func(fd uintptr) {
				_, _, err = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
			})
			return err
		}
		if err := probe(); !errors.Is(err, syscall.EAGAIN) {
			t.Errorf("an open connection's probe gives %v", err)
		}
		mustWrite(t, ends[closer], []byte("last"))
		_ = ends[closer].Close()
		if err := probe(); err != nil {
			t.Errorf("after end %d has closed, the probe gives %v", closer, err)
		}
		if got, err := io.ReadAll(ends[1-closer]); string(got) != "last" || err != nil {
			t.Errorf("read %q, %v", got, err)
		}
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { return len(p), nil }

func TestDialOnASpareRepeatsTheChecks(t *testing.T) {
	keepSpares(t)
	file := filepath.Join(t.TempDir(), "s")
	plain, err := net.Listen("unix", file)
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	for _, c := range []struct {
		name   string
		at     Address
		change func(*rig) error
		want   report.Reason
	}{
		{"the dialer's quota", randomAddress(), func(r *rig) error { return r.group.SetLimits("shm conn=0") }, report.Quota},
		{"the listener's quota", randomAddress(), func(r *rig) error { return r.group.SetLimits("shm conn=1") }, report.Refused},
		{"a closed listener", randomAddress(), func(r *rig) error { r.listener.Close(); return nil }, report.NoListener},
		{"the socket file's mode", Address{Unix: file}, func(*rig) error { return os.Chmod(file, 0) }, report.OtherUser},
	} {
		r := newRigAt(t, c.at)
		closeBoth(r.reusablePair(t))
		if len(r.spares.all) != 1 {
			t.Fatalf("%s: there are %d spares", c.name, len(r.spares.all))
		}
		if err := c.change(r); err != nil {
			t.Fatal(err)
		}
		if _, _, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0); report.ReasonOf(err) != c.want {
			t.Errorf("%s: the dial gives %v", c.name, err)
		}
	}
}

func TestSpareServesOnlyItsOwnAddress(t *testing.T) {
	keepSpares(t)
	r := newRig(t)
	closeBoth(r.reusablePair(t))
	if _, _, err := r.Dial(t.Context(), netip.AddrPort{}, randomAddress(), r.group, 0); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a dial to another address gives %v", err)
	}
}

func TestDialOnASpareGivesUp(t *testing.T) {
	keepSpares(t)
	usual := maxPending
	maxPending = 2
	defer func() { maxPending = usual }()
	r := newRig(t)
	closeBoth(r.reusablePair(t))
	// The accepting goroutine holds one place, and the listener admits nobody without the other.
	l := r.listener.(*listener)
	l.pending <- struct{}{}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, _, err := r.Dial(ctx, netip.AddrPort{}, r.address, r.group, 0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the dial gives %v", err)
	}
	<-l.pending
	eventually(t, "the listener drops the abandoned link", func() bool { return r.links() == 0 })
}

func TestSparesAreBounded(t *testing.T) {
	keepSpares(t)
	r := newRig(t)
	closeBoth(r.pair(t))
	var pairs [maxSpares + 8][2]end
	for i := range pairs {
		pairs[i][0], pairs[i][1] = r.pair(t)
	}
	for _, pair := range pairs {
		closeBoth(pair[0], pair[1])
	}
	if n := r.links(); n != 2*maxSpares {
		t.Errorf("%d links remain, want %d at each end", n, maxSpares)
	}
}

// Spares come and go by their timers here, while dials race with them.
func TestShortConnectionsKeepTheirBytesApart(t *testing.T) {
	usual := spareTime
	spareTime = time.Millisecond
	t.Cleanup(func() { spareTime = usual })
	r := newRig(t)
	const callers, calls = 4, 300
	var running sync.WaitGroup
	running.Go(func() {
		for range callers * calls {
			a := <-r.listener.Accepted()
			c := newEnd(t, a.Link, a.Addrs)
			running.Go(func() {
				_, _ = io.CopyN(c, c, 100)
				_ = c.Close()
			})
		}
	})
	for caller := range callers {
		running.Go(func() {
			for call := range calls {
				l, addrs, err := r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0)
				if err != nil {
					panic(err) // the accepting goroutine would wait for ever
				}
				c, sent := newEnd(t, l, addrs), bytes.Repeat([]byte{byte(caller), byte(call)}, 50)
				_, _ = c.Write(sent)
				if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, sent) {
					t.Errorf("call %d of caller %d read %x, %v", call, caller, got, err)
				}
				_ = c.Close()
			}
		})
	}
	running.Wait()
	eventually(t, "every spare has gone", func() bool { return r.links() == 0 })
}
