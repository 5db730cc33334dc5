package channel_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"reflect"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/shm"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/quota"
)

func TestStoreSuiteAcrossLinks(t *testing.T) {
	each(t, []path{overSHM, overSoft}, func(t *testing.T, p path) {
		p.moving = keepMoving
		for _, c := range storeSuite {
			t.Run(c.name, func(t *testing.T) { c.body(t, p) })
		}
	})
}

// keepMoving puts a connection on a new shm link now, and again every few
// milliseconds until the test ends. No public call does that yet.
func keepMoving(t testing.TB, _ *pair, a, b net.Conn) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	streamOf := func(c net.Conn) *stream.Conn {
		return (*stream.Conn)(reflect.ValueOf(c).Elem().FieldByName("stream").UnsafePointer())
	}
	group, transport := quota.NewRoot(), shm.New(shm.Config{Report: func(report.Event) {}})
	check(t, group.Register(shm.Device, quota.Conn, quota.SharedBytes))
	address := shm.Address{TCP: netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, byte(1 + rand.N(250)), byte(rand.N(256)), 1}), uint16(1024+rand.N(60000)))}
	listener, endA, endB := transport.Listen(address, group), streamOf(a), streamOf(b)
	move := func() error {
		dialed, _, err := transport.Dial(t.Context(), netip.AddrPort{}, address, group, 0)
		if err != nil {
			return err
		}
		accepted := (<-listener.Accepted()).Link
		sentA, sentB := endA.Suspend(), endB.Suspend()
		return errors.Join(endA.Replace(accepted, sentB), endB.Replace(dialed, sentA))
	}
	check(t, move())
	var mover sync.WaitGroup
	mover.Go(func() {
		for i := 0; i < 200 && ctx.Err() == nil && move() == nil; i++ {
			time.Sleep(2 * time.Millisecond)
		}
	})
	t.Cleanup(func() {
		mover.Wait()
		_, _ = a.Close(), b.Close()
		listener.Close()
		transport.Close()
	})
	return func() {
		cancel()
		mover.Wait()
	}
}

// A store to the sender's buffer shows in the receiver's only if there was no copy.
func TestLoansAreNotCopiedOnSHM(t *testing.T) {
	ctx, pair := bounded(t), overSHM.pair(t)
	for _, size := range []int{1, 4096, 64 << 20} {
		out, err := pair.b.Loan(ctx, size)
		check(t, err)
		check(t, out.Send(ctx, size))
		in, err := pair.a.Take(ctx)
		check(t, err)
		if out.Bytes()[size-1] = 7; in.Bytes()[size-1] != 7 {
			t.Errorf("a loan of %d bytes was copied", size)
		}
		in.Release()
	}
}

func TestLargeLoanIsWrittenOnRDMA(t *testing.T) {
	ctx, pair, want := bounded(t), overSoft.pair(t), pattern(1, 200_000)
	pair.takeOnce(t)
	inStream := func() uint64 { return pair.nodeB.Stats().Paths[verbline.PathRDMA-1].BytesWritten }
	before := inStream()
	check(t, loanOf(t, pair.b, want).Send(ctx, len(want)))
	in, err := pair.a.Take(ctx)
	check(t, err)
	defer in.Release()
	wantBytes(t, "the loan", in.Bytes(), want)
	if n := inStream() - before; n != 16 {
		t.Errorf("the stream carried %d bytes, and not only a reference", n)
	}
}

func TestPoolIsChargedAndShrinks(t *testing.T) {
	const size = 1 << 20
	each(t, []path{overSHM, overSoft}, func(t *testing.T, p path) {
		t.Parallel()
		ctx, pair, want := bounded(t), p.nodes(t, verbline.Config{}), pattern(1, size)
		tenant, err := pair.nodeB.Quota().NewChild("tenant")
		check(t, err)
		check(t, tenant.SetLimits("shm shared_bytes=2500KiB"))
		b, err := (&verbline.Dialer{Node: pair.nodeB, Quota: tenant}).DialContext(ctx, "tcp", pair.listener.Addr().String())
		check(t, err)
		a, err := pair.listener.Accept()
		check(t, err)
		check(t, errors.Join(pair.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{})))
		pair.takeOnce(t)

		idle := sharedBytes(tenant)
		var outs [3]verbline.Outgoing // the third is beyond the limit, and is copied
		for i := range outs {
			outs[i] = loanOf(t, pair.b, want)
		}
		if grown := sharedBytes(tenant) - idle; grown/size != 2 {
			t.Errorf("the pool is charged %d bytes", grown)
		}
		for _, out := range outs {
			wait := background(t, func() error { return out.Send(ctx, size) })
			in, err := pair.a.Take(ctx)
			check(t, err)
			wantBytes(t, "a loan", in.Bytes(), want)
			in.Release()
			wait()
		}
		eventually(t, "both ends to shrink", func() bool { return sharedBytes(tenant) < size && sharedBytes(pair.nodeA.Quota()) < size })
		check(t, loanOf(t, pair.b, want[:70_000]).Send(ctx, 70_000))
	})
}

func TestAMillionLeases(t *testing.T) {
	const count = 1_000_000
	ctx, pair := bounded(t), overSHM.pair(t)
	region, leases := newRegion(t, pair.nodeA, count, verbline.ReadOnly), make([]verbline.Lease, count)
	copy(region.Bytes(), pattern(1, count))
	var err error
	for i := 0; i < count && err == nil; i++ {
		leases[i], err = pair.a.Grant(region, int64(i), 1, verbline.ReadOnly)
	}
	check(t, err)
	for i, got := 0, []byte{0}; i < count; i += 997 {
		remote, err := pair.b.Attach(ctx, leases[i].AppendHandle(nil))
		check(t, err)
		check(t, remote.Read(ctx, got, 0))
		wantBytes(t, "a leased byte", got, region.Bytes()[i:i+1])
		check(t, leases[i].End(ctx))
		wantError(t, "after End", remote.Read(ctx, got, 0), verbline.ErrRevoked)
	}
	check(t, errors.Join(pair.a.Close(), region.Close()))
	eventually(t, "the table to be freed", func() bool { return sharedBytes(pair.nodeA.Quota()) == 0 })
}

// The holder is another process, and is stopped while it writes without pause.
func TestPausedHolder(t *testing.T) {
	each(t, []path{overSHM, overSoft, overTCP}, func(t *testing.T, p path) {
		const size = 4 << 20
		holder := child.NewRole(t, "holder", func(args []string) { writeUntilRevoked(t, p, args[0], size) })
		for _, outcome := range []string{"resumes", "dies", "outlasts the channel"} {
			t.Run(outcome, func(t *testing.T) {
				ctx, pair := bounded(t), p.nodes(t, verbline.Config{PeerTimeout: 8 * time.Second})
				process := child.Start(t, holder.Command(t, pair.listener.Addr().String()))
				conn, err := pair.listener.Accept()
				check(t, err)
				c, err := pair.nodeA.NewChannel(ctx, conn, verbline.ChannelConfig{})
				check(t, err)
				region := newRegion(t, pair.nodeA, size, verbline.ReadWrite)
				lease := pauseInAWrite(t, c, region, process)
				if outcome == "outlasts the channel" && p.via == verbline.PathSHM {
					check(t, c.Close())
					wantError(t, "End after Close", lease.End(brief(t)), context.DeadlineExceeded)
				}
				if outcome == "dies" {
					check(t, process.Kill())
					<-c.Done()
					wantError(t, "the Channel", c.Err(), syscall.ECONNRESET)
				} else {
					check(t, process.Signal(syscall.SIGCONT))
				}
				check(t, lease.End(ctx))
				clear(region.Bytes())
				if outcome == "resumes" {
					_, err := c.Recv(ctx, nil)
					check(t, err)
				}
				_ = c.Close()
				process.Wait()
				if n := size - bytes.Count(region.Bytes(), []byte{0}); n > 0 {
					t.Errorf("%d bytes were overwritten after End", n)
				}
			})
		}
	})
}

// pauseInAWrite stops the holder, and returns a lease that has begun to end. Unless
// access is emulated, that end is not complete.
func pauseInAWrite(t *testing.T, c *verbline.Channel, region *verbline.Region, holder *child.Process) verbline.Lease {
	ctx := bounded(t)
	for range 100 {
		lease, err := c.Grant(region, 0, int64(len(region.Bytes())), verbline.ReadWrite)
		check(t, err)
		check(t, c.Send(ctx, lease.AppendHandle(nil)))
		holder.Stdout.Await(t, "writing")
		time.Sleep(time.Millisecond)
		check(t, holder.Signal(syscall.SIGSTOP))
		var info unix.Siginfo
		check(t, unix.Waitid(unix.P_PID, holder.Pid, &info, unix.WSTOPPED, nil))
		if err := lease.End(brief(t)); !c.Direct() {
			check(t, err)
			return lease
		} else if err != nil {
			return lease
		}
		check(t, holder.Signal(syscall.SIGCONT)) // it was between two writes
		_, err = c.Recv(ctx, nil)
		check(t, err)
	}
	t.Fatal("End never waited for the paused holder")
	return verbline.Lease{}
}

// writeUntilRevoked answers each lease with a message, once it has ended.
func writeUntilRevoked(t *testing.T, p path, address string, size int) {
	ctx, ones := bounded(t), bytes.Repeat([]byte{1}, size)
	node, _ := p.open(t, verbline.Config{})
	conn, err := (&verbline.Dialer{Node: node}).DialContext(ctx, "tcp", address)
	check(t, err)
	c, err := node.NewChannel(ctx, conn, verbline.ChannelConfig{})
	check(t, err)
	for handle, err := c.Recv(ctx, nil); err == nil; handle, err = c.Recv(ctx, nil) {
		remote, err := c.Attach(ctx, handle)
		check(t, err)
		fmt.Println("writing")
		for err == nil {
			err = remote.Write(ctx, ones, 0)
		}
		if errors.Is(err, verbline.ErrRevoked) {
			_ = c.Send(ctx, nil)
		}
	}
}
