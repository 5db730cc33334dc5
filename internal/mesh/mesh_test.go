//go:build linux

package mesh

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func invitation(key string, rank int) Invitation {
	return Invitation{Key: []byte(key), Rank: rank, Users: []uint32{uint32(os.Geteuid())}}
}

// build makes a mesh whose processes are all this one.
func build(t testing.TB, plan Plan) []*Mesh {
	t.Helper()
	key, ranks := rand.Text(), make([]int, plan.Procs)
	meetings, meshes := make([]*Meeting, plan.Procs), make([]*Mesh, plan.Procs)
	each(t, plan.Procs, func(i int) (err error) {
		ranks[i] = i
		meetings[i], err = Meet(t.Context(), invitation(key, i))
		return err
	})
	each(t, plan.Procs, func(i int) (err error) {
		defer meetings[i].Close()
		if meshes[i], err = meetings[i].Build(t.Context(), ranks, plan); err == nil {
			t.Cleanup(meshes[i].Close)
		}
		return err
	})
	return meshes
}

func usual(t testing.TB, procs int) []*Mesh { return build(t, mustPlan(t, procs, 4<<10, 64<<10)) }

// each runs body n times at once.
func each(t testing.TB, n int, body func(i int) error) {
	t.Helper()
	var wg sync.WaitGroup
	errs := make([]error, n)
	for i := range n {
		wg.Go(func() { errs[i] = body(i) })
	}
	wg.Wait()
	must(t, errors.Join(errs...))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 4<<20)
	rand.Read(b)
	return b
})

// message returns size bytes that depend on seed. They are shared.
func message(seed, size int) []byte { return noise()[seed%4096:][:size] }

// background starts call, and returns once it has parked at s.
func background(t *testing.T, s *sleeper, call func(context.Context) error) (result <-chan error, cancel func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- call(ctx) }()
	for !s.parked.Load() {
		if len(done) > 0 {
			t.Fatalf("the call did not wait: %v", <-done)
		}
		time.Sleep(50 * time.Microsecond)
	}
	return done, cancel
}

// halfSend leaves a Send parked in the middle of a message.
func halfSend(t *testing.T, m *Mesh, to int) (result <-chan error, cancel func()) {
	return background(t, &m.peers[to].out.sleeper, func(ctx context.Context) error {
		return m.Send(ctx, to, message(to, 1<<20))
	})
}

func expect(t *testing.T, m *Mesh, buf []byte, from int, want []byte) {
	t.Helper()
	got, peer, err := m.Recv(t.Context(), buf)
	if err != nil || peer != from || !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes from %d, %v; want the %d from %d", len(got), peer, err, len(want), from)
	}
}

func expectEnd(t *testing.T, err error, peer int, cause error) {
	t.Helper()
	if e, ok := errors.AsType[*PeerError](err); !ok || e.Peer != peer || !errors.Is(err, cause) {
		t.Fatalf("got %v; want peer %d: %v", err, peer, cause)
	}
}

// drain takes what has arrived, which must be no whole message.
func drain(t *testing.T, m *Mesh, buf []byte) {
	t.Helper()
	m.Interrupt()
	if msg, _, err := m.Recv(t.Context(), buf); !errors.Is(err, ErrInterrupted) {
		t.Fatalf("got %d bytes, %v", len(msg), err)
	}
}

func TestAllToAll(t *testing.T) {
	for name, plan := range map[string]Plan{
		"defaults":     mustPlan(t, 4, 4<<10, 64<<10),
		"tiny pieces":  mustPlan(t, 3, 0, 61),
		"eager":        mustPlan(t, 3, 20000, 20000),
		"narrow rings": mustPlan(t, 40, 4<<10, 8<<10),
	} {
		t.Run(name, func(t *testing.T) {
			var sizes []int
			for _, edge := range []int{1, headerBytes, plan.inlineLimit(), plan.EagerLimit + 1, plan.ring(), plan.MaxFragSize, 5 * plan.MaxFragSize} {
				sizes = append(sizes, edge-1, edge, edge+1)
			}
			meshes, active := build(t, plan), min(plan.Procs, 5)
			each(t, active*(active+1), func(job int) error {
				i, to := job%active, job/active
				if to < active {
					for n, size := range sizes {
						if err := meshes[i].Send(t.Context(), to, message(job*32+n, size)); err != nil {
							return err
						}
					}
					return nil
				}
				var buf []byte
				next := make([]int, active)
				for count := range active * len(sizes) {
					msg, from, err := meshes[i].Recv(t.Context(), buf)
					if err != nil {
						return err
					}
					if n := next[from]; !bytes.Equal(msg, message((i*active+from)*32+n, sizes[n])) {
						t.Errorf("message %d from %d to %d differs", n, from, i)
					}
					next[from]++
					if buf = msg; count%7 == 0 {
						buf = nil
					}
				}
				return nil
			})
		})
	}
}

func TestRopesSpanPackets(t *testing.T) {
	var limit syscall.Rlimit
	const procs = packetFDs + 2
	if must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)); limit.Cur < procs*(procs+8) {
		t.Skipf("%d processes in one need more than %d descriptors", procs, limit.Cur)
	}
	meshes := build(t, mustPlan(t, procs, 0, 64))
	each(t, procs, func(i int) error { return meshes[i].Barrier(t.Context()) })
	meshes[procs-1].close(false)
	_, _, err := meshes[1].Recv(t.Context(), nil)
	expectEnd(t, err, procs-1, ErrDied)
}

func TestStalledReceiversHoldUpNobodyElse(t *testing.T) {
	m := usual(t, 4)
	first, _ := halfSend(t, m[0], 1)
	second, _ := halfSend(t, m[0], 2)
	if index, _ := m[0].fragments.lend(&m[0].peers[3], 0); index >= 0 {
		t.Fatal("two stalled receivers do not hold every buffer")
	}
	third, _ := halfSend(t, m[0], 3)
	for to, done := range []<-chan error{third, second, first} {
		expect(t, m[3-to], nil, 0, message(3-to, 1<<20))
		must(t, <-done)
	}
}

func TestDeadReceiverGivesBuffersBack(t *testing.T) {
	m := usual(t, 3)
	for to := 1; to <= 2; to++ {
		done, _ := halfSend(t, m[0], to)
		m[to].close(false)
		expectEnd(t, <-done, to, syscall.ECONNRESET)
	}
	if index, _ := m[0].fragments.lend(m[0].self, 0); index < 0 {
		t.Error("the dead keep their buffers")
	}
}

// pieces publishes part of a message, as a sender does that then stops.
func pieces(t *testing.T, m *Mesh, to int, msg []byte, at, end int) {
	for p := &m.peers[to]; at < end; {
		m.refresh(p)
		h, ok := m.place(p, at, len(msg))
		if !ok {
			t.Fatal("no room")
		}
		m.publish(p, h, msg[at:][:h.length])
		at += int(h.length)
	}
}

func TestStalledSenderHoldsUpNobodyElse(t *testing.T) {
	const frag = 64 << 10
	for _, capacity := range []int{0, 100, 1 << 20} {
		m, buf := usual(t, 4), make([]byte, capacity)
		one, two := message(1, 2*frag), message(2, 2*frag)
		pieces(t, m[1], 0, one, 0, frag)
		pieces(t, m[2], 0, two, 0, frag)
		must(t, m[3].Send(t.Context(), 0, []byte("past")))
		expect(t, m[0], buf, 3, []byte("past"))
		clear(buf) // it is the caller's again

		// One ends while a third has started in the caller's buffer.
		three := message(3, 2*frag)
		pieces(t, m[3], 0, three, 0, frag)
		pieces(t, m[1], 0, one, frag, 2*frag)
		m[0].receiver.next = 3
		expect(t, m[0], buf, 1, one)
		pieces(t, m[2], 0, two, frag, 2*frag)
		expect(t, m[0], buf, 2, two)
		pieces(t, m[3], 0, three, frag, 2*frag)
		expect(t, m[0], buf, 3, three)
	}
}

func TestCancelledSendLeavesNothing(t *testing.T) {
	m := usual(t, 2)
	for _, next := range [][]byte{{}, []byte("next")} {
		done, cancel := halfSend(t, m[0], 1)
		if cancel(); !errors.Is(<-done, context.Canceled) {
			t.Fatal("the Send was not cancelled")
		}
		drain(t, m[1], nil)
		must(t, m[0].Send(t.Context(), 1, next))
		expect(t, m[1], nil, 0, next)
	}
}

func TestCancelledRecvLosesNothing(t *testing.T) {
	m, msg, buf := usual(t, 2), message(0, 100<<10), make([]byte, 1<<20)
	pieces(t, m[0], 1, msg, 0, 64<<10)
	done, cancel := background(t, &m[1].receiver.sleeper, func(ctx context.Context) error {
		_, _, err := m[1].Recv(ctx, buf)
		return err
	})
	if cancel(); !errors.Is(<-done, context.Canceled) {
		t.Fatal("the Recv was not cancelled")
	}
	clear(buf)
	pieces(t, m[0], 1, msg, 64<<10, len(msg))
	expect(t, m[1], buf, 0, msg)
}

func TestEndFollowsTheLastWholeMessage(t *testing.T) {
	for onPurpose, cause := range map[bool]error{true: ErrLeft, false: ErrDied} {
		m := usual(t, 3)
		must(t, m[1].Send(t.Context(), 0, []byte("whole")))
		done, _ := halfSend(t, m[1], 0)
		if m[1].close(onPurpose); !errors.Is(<-done, net.ErrClosed) {
			t.Fatal("closing did not end the Send")
		}
		expect(t, m[0], nil, 1, []byte("whole"))
		_, _, err := m[0].Recv(t.Context(), nil)
		expectEnd(t, err, 1, cause)
		expectEnd(t, m[0].Send(t.Context(), 1, nil), 1, cause)
		expectEnd(t, m[0].Barrier(t.Context()), 1, cause)
		must(t, m[2].Send(t.Context(), 0, []byte("still here")))
		expect(t, m[0], nil, 2, []byte("still here"))
	}
}

func TestSendersTakeTurns(t *testing.T) {
	m := usual(t, 3)
	for i := range 6 {
		must(t, m[i/2].Send(t.Context(), 0, nil))
	}
	for i := range 6 {
		expect(t, m[0], nil, i%3, nil)
	}
}

func TestBarrier(t *testing.T) {
	const procs, rounds = 5, 200
	m := usual(t, procs)
	var arrivals atomic.Int32
	each(t, procs, func(i int) error {
		for round := range int32(rounds) {
			arrivals.Add(1)
			if err := m[i].Barrier(t.Context()); err != nil {
				return err
			}
			if arrivals.Load() < (round+1)*procs {
				t.Errorf("%d passed barrier %d early", i, round)
			}
		}
		return nil
	})
}

func TestCancelledBarrierResumes(t *testing.T) {
	m := usual(t, 2)
	done, cancel := background(t, &m[0].barrier.sleeper, m[0].Barrier)
	if cancel(); !errors.Is(<-done, context.Canceled) {
		t.Fatal("the Barrier was not cancelled")
	}
	must(t, m[1].Barrier(t.Context()))
	m[1].Close()
	must(t, m[0].Barrier(t.Context()))
	expectEnd(t, m[0].Barrier(t.Context()), 1, ErrLeft)
}

func TestBarrierSeesADeathBehindASlowPeer(t *testing.T) {
	m := usual(t, 3)
	done, _ := background(t, &m[0].barrier.sleeper, m[0].Barrier)
	m[2].close(false)
	expectEnd(t, <-done, 2, ErrDied)
}

func TestCloseRacesWithCalls(t *testing.T) {
	for range 20 {
		m := usual(t, 1)[0]
		flowing := make(chan struct{}, 1)
		calls := []func() error{
			func() error { return m.Send(t.Context(), 0, message(0, 300<<10)) },
			func() error { return m.Barrier(t.Context()) },
			func() error {
				_, _, err := m.Recv(t.Context(), nil)
				select {
				case flowing <- struct{}{}:
				default:
				}
				return err
			},
			func() error { <-flowing; m.Close(); return net.ErrClosed },
		}
		each(t, len(calls), func(i int) (err error) {
			for ; err == nil; runtime.Gosched() {
				err = calls[i]()
			}
			if errors.Is(err, net.ErrClosed) {
				return nil
			}
			return err
		})
	}
}

func TestNoAllocationForAMessage(t *testing.T) {
	m := build(t, mustPlan(t, 2, 16<<10, 64<<10))
	buf, echoed := make([]byte, 1<<20), make(chan struct{})
	go func() {
		defer close(echoed)
		for buf := make([]byte, 1<<20); ; {
			msg, _, err := m[1].Recv(t.Context(), buf)
			if err != nil || m[1].Send(t.Context(), 0, msg) != nil || m[1].Barrier(t.Context()) != nil {
				return
			}
		}
	}()
	for _, size := range []int{0, 64, 16 << 10, 1 << 20} {
		if n := testing.AllocsPerRun(50, func() {
			must(t, m[0].Send(t.Context(), 1, message(0, size)))
			_, _, err := m[0].Recv(t.Context(), buf)
			must(t, err)
			must(t, m[0].Barrier(t.Context()))
		}); n != 0 {
			t.Errorf("%v allocations for a round trip of %d bytes", n, size)
		}
	}
	m[0].Close()
	<-echoed
}

func BenchmarkRoundTrip(b *testing.B) {
	m, buf := usual(b, 2), make([]byte, 64)
	go func() {
		for buf := make([]byte, 64); ; {
			if _, _, err := m[1].Recv(context.Background(), buf); err != nil || m[1].Send(context.Background(), 0, buf) != nil {
				return
			}
		}
	}()
	for ctx := b.Context(); b.Loop(); {
		_ = m[0].Send(ctx, 1, buf)
		if _, _, err := m[0].Recv(ctx, buf); err != nil {
			b.Fatal(err)
		}
	}
}

// Only the race detector can fail this: it must know that a message, a barrier
// and a departure each order what came before them and what comes after.
func TestMeshOrdersMemoryForTheRaceDetector(t *testing.T) {
	meshes, shared := usual(t, 2), 0
	each(t, 2, func(i int) (err error) {
		m := meshes[i]
		for round := 0; round < 400 && err == nil; round++ {
			mine := round%2 == i
			if mine {
				shared++
			}
			switch {
			case round >= 200:
				err = m.Barrier(t.Context())
			case mine:
				err = m.Send(t.Context(), 1-i, []byte{1})
			default:
				_, _, err = m.Recv(t.Context(), nil)
			}
		}
		if i == 1 {
			shared++
			m.Close()
		} else if _, _, end := m.Recv(t.Context(), nil); !errors.Is(end, ErrLeft) || shared != 401 {
			t.Errorf("after %d steps: %v", shared, end)
		}
		return err
	})
}
