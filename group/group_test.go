package group

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
	"github.com/verbline/verbline/internal/pool"
)

func allToAll(t *testing.T, gs []*Group) {
	t.Helper()
	sizes := []int{0, 1, 4095, 4096, 4097, 64 << 10, 64<<10 + 1, 300 << 10, 7}
	n := len(gs)
	must(t, errors.Join(all(n*(n+1), func(job int) error {
		g, to := gs[job%n], job/n
		if to < n {
			for i, size := range sizes {
				if err := g.Send(t.Context(), to, message(job*16+i, size)); err != nil {
					return err
				}
			}
			return nil
		}
		next, buf := make([]int, n), make([]byte, 5000)
		for range n * len(sizes) {
			msg, from, err := g.Recv(t.Context(), buf)
			if err != nil {
				return err
			}
			if i := next[from]; !bytes.Equal(msg, message((g.Rank()*n+from)*16+i, sizes[i])) {
				return fmt.Errorf("message %d from %d to %d differs", i, from, g.Rank())
			}
			if len(msg) > 0 && (&msg[0] == &buf[0]) != (len(msg) <= len(buf)) {
				return fmt.Errorf("%d bytes are in the wrong buffer", len(msg))
			}
			next[from]++
		}
		return nil
	})...))
}

func TestAllToAll(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		gs := form(t, 4, l)
		if _, ok := gs[1].Path(2); ok != (gs[2].SharedBytes() > 0) {
			t.Errorf("connected before first use: %v", ok)
		}
		allToAll(t, gs)
		for _, to := range []int{0, 2} {
			if path, ok := gs[1].Path(to); !ok || path != l(to).Paths[0] {
				t.Errorf("rank %d is reached over %v", to, path)
			}
		}
		must(t, errors.Join(all(len(gs), func(i int) error { return gs[i].Close() })...))
	})
}

func TestTwoSegments(t *testing.T) {
	needLinux(t)
	gs := form(t, 5, func(rank int) verbline.Config {
		return verbline.Config{SHMUsers: []string{strconv.Itoa(os.Geteuid() + rank%2)}}
	})
	for rank, g := range gs {
		if plan, _ := mesh.NewPlan(3-rank%2, 4<<10, 64<<10); g.SharedBytes() != plan.Total() {
			t.Errorf("rank %d maps %d bytes, not %d", rank, g.SharedBytes(), plan.Total())
		}
	}
	allToAll(t, gs)
}

func TestGroupOfOne(t *testing.T) {
	huge, err := pool.Private(MaxMessageSize + 1) // never touched
	must(t, err)
	defer huge.Close()
	for _, l := range []layout{mixed, overTCP} {
		g, err := join(t.Context(), Config{Node: configs(t, 1, l)[0].Node}, env())
		must(t, err)
		if g.Rank() != 0 || g.Size() != 1 {
			t.Errorf("rank %d of %d", g.Rank(), g.Size())
		}
		must(t, errors.Join(g.Send(t.Context(), 0, []byte("a")), g.Send(t.Context(), 0, []byte("b")), g.Barrier(t.Context())))
		expect(t, g, 0, []byte("a"))
		expect(t, g, 0, []byte("b"))
		if _, _, err := g.Recv(impatient(t), nil); !errors.Is(err, context.Canceled) {
			t.Error(err)
		}
		if _, ok := g.Path(1); ok || g.Send(t.Context(), 1, nil) == nil || g.Send(t.Context(), -1, nil) == nil {
			t.Error("a rank out of range is accepted")
		}
		if err := g.Send(t.Context(), 0, huge.Bytes()); !errors.Is(err, verbline.ErrMessageTooLarge) {
			t.Error(err)
		}
		must(t, g.Close())
	}
}

func TestBarrierPassesUnreadMessages(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		const size, rounds = 4, 20
		gs := form(t, size, l)
		var arrivals atomic.Int32
		must(t, errors.Join(all(size, func(i int) error {
			for round := range int32(rounds) {
				arrivals.Add(1)
				if err := errors.Join(gs[i].Send(t.Context(), (i+1)%size, nil), gs[i].Barrier(t.Context())); err != nil {
					return err
				}
				if arrivals.Load() < (round+1)*size {
					return fmt.Errorf("rank %d passed barrier %d early", i, round)
				}
			}
			return nil
		})...))
	})
}

func TestCancelledBarrierResumes(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		gs := form(t, 3, l)
		for _, g := range gs[:2] {
			if err := g.Barrier(impatient(t)); !errors.Is(err, context.Canceled) {
				t.Fatal(err)
			}
		}
		for _, rank := range []int{2, 1, 0} {
			must(t, gs[rank].Barrier(t.Context()))
		}
		must(t, gs[2].Close())
		for _, g := range gs[:2] {
			must(t, blames(g.Barrier(t.Context()), 2, syscall.EPIPE))
		}
	})
}

// Both ends are cancelled at random moments. Exactly the messages whose Send
// succeeded must arrive.
func TestCancelledCalls(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		gs := form(t, 3, l)
		brief := func(i int, call func(context.Context)) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i%13)*40*time.Microsecond)
			defer cancel()
			call(ctx)
		}
		var sent, received [3][]int
		must(t, errors.Join(all(3, func(rank int) (err error) {
			for i := 0; rank > 0 && i < 40; i++ {
				size := 1 + i*i*300
				brief(i, func(ctx context.Context) { err = gs[rank].Send(ctx, 0, message(size, size)) })
				if err == nil {
					sent[rank] = append(sent[rank], size)
				} else if !errors.Is(err, context.DeadlineExceeded) {
					return err
				}
			}
			if rank > 0 {
				return gs[rank].Send(t.Context(), 0, nil)
			}
			buf := make([]byte, 200<<10)
			for i, ended := 0, 0; ended < 2; i++ {
				var msg []byte
				var from int
				brief(i, func(ctx context.Context) { msg, from, err = gs[0].Recv(ctx, buf) })
				switch {
				case errors.Is(err, context.DeadlineExceeded):
				case err != nil || !bytes.Equal(msg, message(len(msg), len(msg))):
					return errors.Join(errors.New("a damaged message"), err)
				case len(msg) == 0:
					ended++
				default:
					received[from] = append(received[from], len(msg))
				}
				clear(buf)
			}
			return nil
		})...))
		if fmt.Sprint(sent) != fmt.Sprint(received) {
			t.Errorf("sent %v\nreceived %v", sent, received)
		}
	})
}

func TestSlowReceiverSlowsOnlyItsSenders(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		gs := form(t, 4, l)
		for _, slow := range []int{1, 2} {
			must(t, gs[0].Send(t.Context(), slow, nil))
			for count := 0; gs[0].Send(impatient(t), slow, message(0, 64<<10)) == nil; count++ {
				if count > 1000 {
					t.Fatal("the queue has no bound")
				}
			}
		}
		done := make(chan error)
		go func() { done <- gs[0].Send(t.Context(), 3, message(3, 1<<20)) }()
		expect(t, gs[3], 0, message(3, 1<<20))
		must(t, <-done)
	})
}

func TestMessagesOutliveTheirSender(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		gs := form(t, 4, l)
		must(t, gs[3].Close()) // never connected
		for _, from := range []int{2, 0} {
			for i := range 3 {
				must(t, gs[from].Send(t.Context(), 1, message(i, 100)))
			}
			must(t, gs[from].Close())
			for i := range 3 {
				expect(t, gs[1], from, message(i, 100))
			}
		}
		for range 2 {
			if _, from, err := gs[1].Recv(t.Context(), nil); !errors.Is(err, io.EOF) || from != -1 {
				t.Errorf("from %d: %v", from, err)
			}
		}
		must(t, blames(gs[1].Send(t.Context(), 2, nil), 2, syscall.EPIPE))
	})
}

func TestRecvEndsWithoutRankZero(t *testing.T) {
	t.Parallel()
	gs := form(t, 3, overTCP)
	must(t, errors.Join(gs[0].Close(), gs[2].Close()))
	if _, _, err := gs[1].Recv(t.Context(), nil); !errors.Is(err, io.EOF) {
		t.Error(err)
	}
}

func TestLocalAndRemoteSendersTakeTurns(t *testing.T) {
	needLinux(t)
	gs := form(t, 3, mixed)
	for range 4 {
		must(t, errors.Join(gs[1].Send(t.Context(), 0, nil), gs[2].Send(t.Context(), 0, nil)))
	}
	for i := range 8 {
		for len(gs[0].inbox.deliveries) == 0 {
			time.Sleep(time.Millisecond)
		}
		expect(t, gs[0], 1+i%2, nil)
	}
}

func TestCloseEndsCalls(t *testing.T) {
	everyLayout(t, func(t *testing.T, l layout) {
		g := form(t, 3, l)[1]
		waiting := make(chan struct{}, 3)
		calls := []func(context.Context) error{
			g.Barrier,
			func(ctx context.Context) error { _, _, err := g.Recv(ctx, nil); return err },
			func(ctx context.Context) error { return g.Send(ctx, 2, message(0, 64<<10)) },
		}
		go func() {
			for range calls {
				<-waiting
			}
			g.Close()
		}()
		for _, err := range all(len(calls), func(i int) (err error) {
			var told atomic.Bool
			for err == nil {
				err = calls[i](onWait{t.Context(), func() {
					if !told.Swap(true) {
						waiting <- struct{}{}
					}
				}})
			}
			return errors.Join(err, calls[i](t.Context()))
		}) {
			if !errors.Is(err, net.ErrClosed) {
				t.Error(err)
			}
		}
		if err := g.Close(); !errors.Is(err, net.ErrClosed) {
			t.Error(err)
		}
	})
}

func TestNoAllocationForAMessage(t *testing.T) {
	needLinux(t)
	for _, l := range []layout{oneSegment, mixed} {
		gs, buf := form(t, 3, l), make([]byte, 100<<10)
		for _, size := range []int{64, len(buf)} {
			if n := testing.AllocsPerRun(100, func() {
				must(t, gs[0].Send(t.Context(), 1, message(0, size)))
				_, _, err := gs[1].Recv(t.Context(), buf)
				must(t, err)
			}); n != 0 {
				t.Errorf("%v allocations for %d bytes", n, size)
			}
		}
	}
}
