package cqpool

import (
	"errors"
	"runtime"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/quota"
)

func expectHeld(t *testing.T, p *Pool, cqs, entries, reserved, pollers int) {
	t.Helper()
	s := p.Stats()
	if got, want := [...]int{s.CQs, s.Entries, s.Reserved, s.Pollers}, [...]int{cqs, entries, reserved, pollers}; got != want {
		t.Fatalf("CQs, entries, reserved and pollers are %v, want %v", got, want)
	}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func setProcs(t *testing.T, n int) {
	old := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(old) })
}

func TestPickQueue(t *testing.T) {
	for _, c := range []struct {
		name        string
		resizable   bool
		queues      []fill
		entries     int
		index, size int
	}{
		{"none", true, nil, 1, -1, 0},
		{"exact fit", true, []fill{{100, 60}}, 40, 0, 100},
		{"room comes before growth", true, []fill{{100, 61}, {100, 60}}, 40, 1, 100},
		{"doubles", true, []fill{{100, 61}}, 40, 0, 200},
		{"more than doubles", true, []fill{{100, 100}}, 500, 0, 600},
		{"stops at the maximum", true, []fill{{600, 600}}, 400, 0, 1000},
		{"passes over one that cannot grow enough", true, []fill{{700, 601}, {100, 100}}, 400, 1, 500},
		{"no resizing", false, []fill{{100, 61}}, 40, -1, 0},
	} {
		z := sizing{initial: 100, largest: 1000, resizable: c.resizable}
		if index, size := z.pickQueue(c.queues, c.entries); index != c.index || size != c.size {
			t.Errorf("%s: queue %d at size %d, want %d at %d", c.name, index, size, c.index, c.size)
		}
	}
}

func TestReuseThenResizeThenCreate(t *testing.T) {
	p := newFake(t, 200, 1).pool(Config{Size: 100})
	expectHeld(t, p, 0, 0, 0, 0)
	for i, want := range []struct{ cqs, entries int }{{1, 100}, {1, 100}, {1, 200}, {1, 200}, {2, 300}} {
		record(t, p, 50, uint32(i))
		expectHeld(t, p, want.cqs, want.entries, 50*(i+1), 1)
	}
}

func TestFailedResizeCreates(t *testing.T) {
	// Only a device that cannot resize at all is not asked again.
	for refusal, attempts := range map[error]int32{errors.ErrUnsupported: 1, syscall.ENOMEM: 2} {
		d := newFake(t, 1000, 1)
		d.resizeErr = refusal
		p := d.pool(Config{Size: 100})
		for qp := range uint32(3) {
			record(t, p, 60, qp)
		}
		expectHeld(t, p, 3, 300, 180, 1)
		if got := d.resizes.Load(); got != attempts {
			t.Errorf("%v: %d attempts to resize, want %d", refusal, got, attempts)
		}
	}
}

func TestSizesAtTheLimits(t *testing.T) {
	p := newFake(t, 1000, 1).pool(Config{Size: 5000})
	if _, err := p.Reserve(1001, new(recorder)); !errors.Is(err, ErrTooLarge) {
		t.Errorf("above the maximum: %v", err)
	}
	if _, err := p.Reserve(0, new(recorder)); err == nil {
		t.Error("no entries were reserved without an error")
	}
	expectHeld(t, p, 0, 0, 0, 0)
	record(t, p, 1000, 1)
	expectHeld(t, p, 1, 1000, 1000, 1)

	p = newFake(t, 1000, 1).pool(Config{Size: 10})
	record(t, p, 300, 1)
	expectHeld(t, p, 1, 300, 300, 1)
}

func TestFirstConnectionsShareNoQueue(t *testing.T) {
	for _, c := range []struct{ procs, vectors, most, shards int }{{4, 2, 0, 2}, {3, 8, 0, 3}, {4, 1, 0, 1}, {8, 8, 0, 8}, {8, 8, 4, 4}} {
		setProcs(t, c.procs)
		p := newFake(t, 1000, c.vectors).pool(Config{MaxShards: c.most})
		perVector := map[int]int{}
		const slots = 48
		for i := range slots {
			s, _ := record(t, p, 1, uint32(i))
			perVector[cqOf(s).vector]++
			if got, want := p.Stats().CQs, min(i+1, c.shards); got != want {
				t.Fatalf("%+v: %d queues for %d slots, want %d", c, got, i+1, want)
			}
		}
		for vector, n := range perVector {
			if n != slots/c.shards || vector >= c.vectors {
				t.Errorf("%+v: slots by vector are %v", c, perVector)
			}
		}
	}
}

func TestLaterShardsComeMoreSlowly(t *testing.T) {
	var loads []int
	for range 100 {
		i := pickShard(loads, 1000)
		if i == len(loads) {
			loads = append(loads, 0)
		}
		loads[i]++
	}
	if len(loads) < 2*ownQueues || len(loads) > 4*ownQueues {
		t.Errorf("100 slots are spread as %v", loads)
	}
}

func TestPoolsStartOnDifferentVectors(t *testing.T) {
	first := map[int]bool{}
	for range 32 { // the chance that all agree is 2^-124
		s, _ := record(t, newFake(t, 100, 16).pool(Config{}), 1, 1)
		first[cqOf(s).vector] = true
	}
	if len(first) == 1 {
		t.Errorf("every pool starts on %v", first)
	}
}

func TestEmptyQueuesAreGivenBackAfterGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{Grace: time.Minute})
		first, _ := record(t, p, 100, 1)
		second, _ := record(t, p, 100, 2)
		second.Release()
		second.Release()
		pass(59 * time.Second)
		expectHeld(t, p, 2, 200, 100, 1)

		second, _ = record(t, p, 100, 2)
		pass(time.Hour)
		second.Release()
		pass(59 * time.Second)
		expectHeld(t, p, 2, 200, 100, 1)
		pass(time.Second)
		expectHeld(t, p, 1, 100, 100, 1)

		first.Release()
		pass(time.Minute)
		expectHeld(t, p, 0, 0, 0, 0)

		again, r := record(t, p, 1, 3)
		cqOf(again).complete(3, 7)
		synctest.Wait()
		r.expect(t, 7)
	})
}

func TestChurnDoesNotGrowThePool(t *testing.T) {
	for _, resizeErr := range []error{nil, errors.ErrUnsupported} {
		d := newFake(t, 32767, 4)
		d.resizeErr = resizeErr
		p := d.pool(Config{Grace: time.Hour})
		var first Stats
		for round := range 10 {
			slots := make([]*Slot, 500)
			for i := range slots {
				slots[i], _ = record(t, p, 150, uint32(i))
			}
			for _, s := range slots {
				s.Release()
			}
			if round == 0 {
				first = p.Stats()
			}
			expectHeld(t, p, first.CQs, first.Entries, 0, first.Pollers)
		}
	}
}

func limitedGroup(t *testing.T, limits string) *quota.Group {
	g := quota.NewRoot()
	if err := errors.Join(g.Register("fake0", quota.CQ), g.SetLimits(limits)); err != nil {
		t.Fatal(err)
	}
	return g
}

func expectRefunded(t *testing.T, g *quota.Group) {
	t.Helper()
	if _, err := g.Charge("fake0", quota.CQ, 1); err != nil {
		t.Errorf("a CQ is still charged: %v", err)
	}
}

func TestQuotaBoundsQueues(t *testing.T) {
	setProcs(t, 2)
	g := limitedGroup(t, "fake0 cq=1")
	p := newFake(t, 100, 2).pool(Config{Size: 20, Quota: g})
	// A second shard is due and refused, so the first one takes them all.
	for qp := range uint32(100) {
		record(t, p, 1, qp)
	}
	_, err := p.Reserve(1, new(recorder))
	if limit, ok := errors.AsType[*quota.LimitError](err); !ok || limit.Resource != quota.CQ {
		t.Fatalf("past the limit: %v", err)
	}
	expectHeld(t, p, 1, 100, 100, 1)
	if err := p.Close(); err != nil {
		t.Fatal(err)
	}
	expectRefunded(t, g)
}

func TestRefusalsLeaveNothing(t *testing.T) {
	g := limitedGroup(t, "fake0 cq=1")
	d := newFake(t, 100, 1)
	p := d.pool(Config{Quota: g})
	for _, call := range []*error{&d.channelErr, &d.createErr} {
		*call = syscall.EMFILE
		if _, err := p.Reserve(1, new(recorder)); !errors.Is(err, syscall.EMFILE) {
			t.Fatal(err)
		}
		*call = nil
		expectHeld(t, p, 0, 0, 0, 0)
	}
	expectRefunded(t, g)
}

func TestCgroupRefusalIsALimitError(t *testing.T) {
	d := newFake(t, 100, 1)
	d.createErr = syscall.EAGAIN
	_, err := d.pool(Config{}).Reserve(1, new(recorder))
	if limit, ok := errors.AsType[*quota.LimitError](err); !ok || !limit.Kernel || limit.Resource != quota.HCAObject {
		t.Errorf("got %v", err)
	}
}

func TestFailureRetiresOneQueue(t *testing.T) {
	for name, breakQueue := range map[string]func(*Pool, *fakeCQ){
		"event": func(p *Pool, cq *fakeCQ) { p.Fail(cq, syscall.EIO); p.Fail(cq, syscall.EINVAL) },
		"poll":  func(_ *Pool, cq *fakeCQ) { cq.with(func() { cq.pollErr = syscall.EIO }); cq.complete(9, 0) },
		"arm":   func(_ *Pool, cq *fakeCQ) { cq.with(func() { cq.armErr = syscall.EIO }); cq.complete(9, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newFake(t, 100, 1).pool(Config{})
				a, ra := record(t, p, 10, 1)
				unattached := new(recorder)
				b, _ := p.Reserve(10, unattached)
				other, ro := record(t, p, 100, 3)

				breakQueue(p, cqOf(a))
				synctest.Wait()
				ra.expectFailure(t, syscall.EIO)
				unattached.expectFailure(t, syscall.EIO)
				cqOf(a).complete(1, 5)
				cqOf(other).complete(3, 6)
				synctest.Wait()
				a.Poll()
				ra.expect(t)
				ro.expect(t, 6)
				ro.expectFailure(t, nil)

				if next, _ := record(t, p, 10, 4); next.CQ() == a.CQ() {
					t.Fatal("a slot was placed on the failed queue")
				}
				a.Release()
				expectHeld(t, p, 3, 300, 120, 1)
				b.Release()
				expectHeld(t, p, 2, 200, 110, 1)
			})
		})
	}
}

func TestFailedEmptyQueueGoesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		s, r := record(t, p, 10, 1)
		s.Release()
		p.Fail(s.CQ(), syscall.EIO)
		pass(time.Nanosecond)
		expectHeld(t, p, 0, 0, 0, 0)
		r.expectFailure(t, nil)
		p.Fail(s.CQ(), syscall.EIO) // a late event
	})
}

func TestBrokenChannelFailsItsShard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(t, 100, 1).pool(Config{})
		a, ra := record(t, p, 100, 1)
		b, rb := record(t, p, 10, 2)
		cqOf(a).channel.end <- syscall.EIO
		synctest.Wait()
		ra.expectFailure(t, syscall.EIO)
		rb.expectFailure(t, syscall.EIO)

		c, rc := record(t, p, 10, 3)
		cqOf(c).complete(3, 1)
		synctest.Wait()
		rc.expect(t, 1)
		a.Release()
		b.Release()
		expectHeld(t, p, 1, 100, 10, 1)
	})
}

func TestCloseOnADeadDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := limitedGroup(t, "fake0 cq=2")
		d := newFake(t, 100, 1)
		p := d.pool(Config{Quota: g})
		held, r := record(t, p, 100, 1)
		released, _ := record(t, p, 100, 2)
		released.Release()

		d.closeErr = syscall.EIO
		if err := p.Close(); !errors.Is(err, syscall.EIO) {
			t.Errorf("Close: %v", err)
		}
		r.expectFailure(t, ErrClosed)
		held.Attach(5)
		held.Poll()
		held.Park()
		held.Unpark()
		held.Release()
		if _, err := p.Reserve(1, r); !errors.Is(err, ErrClosed) {
			t.Errorf("Reserve after Close: %v", err)
		}
		pass(time.Hour)
		expectHeld(t, p, 0, 0, 0, 0)
		expectRefunded(t, g)
	})
}
