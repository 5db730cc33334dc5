package stream_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/channel"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

const moves = 30

// eachStart runs test with the path to start on, and all paths to move among.
func eachStart(t *testing.T, test func(t *testing.T, first path, all []path)) {
	for i, name := range []string{"shm", "rdma"} {
		t.Run(name, func(t *testing.T) {
			all := []path{shmPath(t), rdmaPath(t)}
			test(t, all[i], all)
		})
	}
}

// moveDuring changes the link again and again, each time after both ends have
// read more, and then closes done.
func moveDuring(t *testing.T, all []path, a, b *stream.Conn, done chan<- struct{}) {
	defer close(done)
	for range moves {
		readA, readB := a.Receiver().Position(), b.Receiver().Position()
		for start := time.Now(); a.Receiver().Position() == readA || b.Receiver().Position() == readB; time.Sleep(50 * time.Microsecond) {
			if t.Failed() || time.Since(start) > time.Minute {
				t.Error("the traffic has stopped")
				return
			}
		}
		all[rand.IntN(len(all))].move(t, a, b)
	}
}

// sizes returns a repeatable series of sizes, from a byte to more than a ring holds.
func sizes(seed uint64) func() int {
	random := rand.New(rand.NewPCG(seed, 0))
	return func() int { return 1 + random.IntN(1<<random.IntN(18)) }
}

func isDone(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func TestConnCarriesOnAcrossLinks(t *testing.T) {
	eachStart(t, func(t *testing.T, first path, all []path) {
		a, b := first.conns(t)
		done := make(chan struct{})
		var traffic sync.WaitGroup
		for seed, ends := range [][2]*stream.Conn{{a, b}, {b, a}} {
			traffic.Go(func() {
				source, size := rand.NewChaCha8([32]byte{byte(seed)}), sizes(1)
				for !isDone(done) {
					p := make([]byte, size())
					_, _ = source.Read(p)
					if _, err := ends[0].Write(p); err != nil {
						t.Error(err)
						break
					}
				}
				_ = ends[0].CloseWrite()
			})
			traffic.Go(func() {
				source, size := rand.NewChaCha8([32]byte{byte(seed)}), sizes(2)
				for {
					got := make([]byte, size())
					n, err := ends[1].Read(got)
					want := make([]byte, n)
					_, _ = source.Read(want)
					if err == nil && bytes.Equal(got[:n], want) {
						continue
					}
					if read, sent := ends[1].Receiver().Position(), ends[0].Sender().Position(); !errors.Is(err, io.EOF) || read != sent {
						t.Errorf("after %d of %d bytes: wrong bytes, or %v", read, sent, err)
						_ = ends[0].Close()
					}
					return
				}
			})
		}
		moveDuring(t, all, a, b, done)
		traffic.Wait()
		check(t, errors.Join(a.Close(), b.Close()))
	})
}

func openChannels(t *testing.T, a, b *stream.Conn, regions *region.Registry) (ends [2]*channel.Channel) {
	var errs [2]error
	var both sync.WaitGroup
	for i, conn := range []*stream.Conn{a, b} {
		both.Go(func() {
			ends[i], errs[i] = channel.New(t.Context(), conn, channel.Config{
				MaxMessageSize: 1 << 20, EagerLimit: 64 << 10, MaxFragSize: 64 << 10, RequireDirect: true, Bare: conn, Regions: regions,
			})
		})
	}
	both.Wait()
	check(t, errors.Join(errs[:]...))
	return ends
}

// send and receive use a loan for every other message, and hold it for a moment.
func send(ctx context.Context, c *channel.Channel, i int, message []byte) error {
	if i%2 == 0 {
		return c.Send(ctx, message)
	}
	room, loan, err := c.Reserve(ctx, len(message))
	if err != nil {
		return err
	}
	time.Sleep(time.Microsecond)
	return c.Commit(ctx, loan, room, copy(room, message))
}

func receive(ctx context.Context, c *channel.Channel, i int) ([]byte, error) {
	if i%3 == 0 {
		return c.Recv(ctx, nil)
	}
	message, loan, err := c.Borrow(ctx)
	defer c.Release(loan)
	time.Sleep(time.Microsecond)
	return bytes.Clone(message), err
}

func TestChannelCarriesOnAcrossLinks(t *testing.T) {
	eachStart(t, func(t *testing.T, first path, all []path) {
		ctx, regions := t.Context(), new(region.Registry)
		counter, err := regions.New(8, region.ReadWrite, newQuota(t))
		check(t, err)
		defer counter.Close()
		a, b := first.conns(t)
		ends := openChannels(t, a, b, regions)
		handle, err := counter.Handle(region.ReadWrite)
		check(t, err)

		done := make(chan struct{})
		var traffic sync.WaitGroup
		run := func(f func() error) {
			traffic.Go(func() {
				if err := f(); err != nil {
					t.Error(err)
					_, _ = a.Close(), b.Close()
				}
			})
		}
		for i := range ends {
			run(func() (err error) {
				for n, size := 0, sizes(3); err == nil && !isDone(done); n++ {
					err = send(ctx, ends[i], n, conntest.Pattern(byte(n), size()))
				}
				return errors.Join(err, ends[i].Send(ctx, nil))
			})
			run(func() error {
				for n, size := 0, sizes(3); ; n++ {
					got, err := receive(ctx, ends[1-i], n)
					if err != nil || len(got) == 0 {
						return err
					}
					if !bytes.Equal(got, conntest.Pattern(byte(n), size())) {
						return fmt.Errorf("message %d arrived changed", n)
					}
				}
			})
		}
		run(func() (err error) {
			for n := uint64(0); err == nil && !isDone(done); n++ {
				var held remote.Part
				if held, err = ends[0].Attach(ctx, handle); err == nil {
					var old uint64
					if old, err = held.Atomic(ctx, region.Access{Verb: link.FetchAdd, Operand: 1}); err == nil && old != n {
						err = fmt.Errorf("the counter was %d, want %d", old, n)
					}
					held.Close()
				}
			}
			return err
		})
		moveDuring(t, all, a, b, done)
		traffic.Wait()
		check(t, errors.Join(ends[0].Close(), ends[1].Close()))
	})
}

func TestLoansOutliveTheirLink(t *testing.T) {
	eachStart(t, func(t *testing.T, first path, _ []path) {
		a, b := first.conns(t)
		ctx, ends := t.Context(), openChannels(t, a, b, nil)
		check(t, ends[1].Send(ctx, []byte("borrowed")))
		borrowed, in, err := ends[0].Borrow(ctx)
		check(t, err)
		room, out, err := ends[0].Reserve(ctx, 8)
		check(t, err)
		first.move(t, a, b)
		check(t, ends[0].Commit(ctx, out, room, copy(room, borrowed)))
		ends[0].Release(in)
		if got, err := ends[1].Recv(ctx, nil); string(got) != "borrowed" {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func TestSuspendedCallsObeyDeadlinesAndClose(t *testing.T) {
	p := shmPath(t)
	a, _ := p.conns(t)
	a.Suspend()
	errs := make(chan error)
	both := func(want error, end func()) {
		for range 2 { // the second call of each kind waits behind the first
			go func() { _, err := a.Read(make([]byte, 1)); errs <- err }()
			go func() { _, err := a.Write(make([]byte, 1)); errs <- err }()
		}
		end()
		for range 4 {
			if err := <-errs; !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		}
	}
	both(os.ErrDeadlineExceeded, func() { check(t, a.SetDeadline(time.Now().Add(10*time.Millisecond))) })
	check(t, a.SetDeadline(time.Time{}))
	both(net.ErrClosed, func() {
		time.Sleep(10 * time.Millisecond) // lets the calls begin
		_ = a.Close()
	})
	next, peer := p()
	defer link.Discard(peer)
	if err := a.Replace(next, 0); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Replace after Close gives %v", err)
	}
}

func TestHalfCloseSurvivesAMove(t *testing.T) {
	eachStart(t, func(t *testing.T, first path, _ []path) {
		a, b := first.conns(t)
		_, err := a.Write([]byte("last"))
		check(t, errors.Join(err, a.CloseWrite()))
		first.move(t, a, b)
		first.move(t, a, b)
		if got, err := io.ReadAll(b); string(got) != "last" || err != nil {
			t.Errorf("got %q, %v", got, err)
		}
	})
}
