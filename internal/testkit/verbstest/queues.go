package verbstest

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

func testFullQueues(t *testing.T, a, b *end) {
	connect(a, b)
	if a.iwarp() {
		t.Skip("iWARP cannot hold sends back for want of receives")
	}
	const tooMany = 16 * depth // a device may round the depth up
	receives := slices.Repeat([]verbs.RecvRequest{{Local: a.buffer(0, 1)}}, tooMany)
	if n, err := a.qp.PostRecv(receives); n < depth || n == tooMany || !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("a receive queue of %d took %d: %v, want ENOMEM", depth, n, err)
	}
	sends := slices.Repeat([]verbs.SendRequest{{Opcode: verbs.Send, Local: a.buffer(0, 1)}}, tooMany)
	if n, err := a.qp.PostSend(sends); n < depth || n == tooMany || !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("a send queue of %d took %d: %v, want ENOMEM", depth, n, err)
	}
}

// Each side's RNR retry count governs the other's sends.
func testReceiverNotReady(t *testing.T, a, b *end) {
	a.terms.RNRRetryCount = 1
	connect(a, b)
	if a.iwarp() {
		t.Skip("iWARP has no RNR retry")
	}
	a.send(1, a.buffer(0, 8))
	// A second pair of QPs is the clock: a's send has been refused at least as
	// often by the time that one with a count of 6 gives up.
	c, d := newEnd(t, a.Host), newEnd(t, b.Host)
	d.terms.RNRRetryCount = 6
	connect(c, d)
	for range 2 {
		c.send(2, c.buffer(0, 8))
	}
	c.complete(2, verbs.RNRRetryExceeded)
	c.complete(2, verbs.Flushed)

	a.expectEmpty()
	b.receive(3, b.buffer(0, 8))
	b.complete(3, verbs.Success)
	a.complete(1, verbs.Success)

	b.send(4, b.buffer(0, 8))
	b.complete(4, verbs.RNRRetryExceeded)
}

func testFlush(t *testing.T, a, b *end) {
	connect(a, b)
	want := []uint64{1, 2}
	a.receive(1, a.buffer(0, 8))
	a.receive(2, a.buffer(0, 8))
	if !a.iwarp() { // these wait for a receive, and are not signalled
		want = append(want, 3, 4)
		a.post(verbs.SendRequest{ID: 3, Opcode: verbs.Send, Local: a.buffer(0, 8)}, verbs.SendRequest{ID: 4, Opcode: verbs.Send, Local: a.buffer(0, 8)})
	}
	check(t, a.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
	var got []uint64
	for _, c := range a.completions(len(want)) {
		if got = append(got, c.ID); c.Status != verbs.Flushed || c.QP != a.qp.Number() {
			t.Errorf("got %+v, want a flush", c)
		}
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("flushed %v, want %v", got, want)
	}
	if a.iwarp() {
		return // Soft-iWARP flushes no late send, and the engine posts none
	}
	// No such promise holds for a late receive: Soft-RoCE has no doorbell for it.
	a.send(5, a.buffer(0, 8))
	a.complete(5, verbs.Flushed)
}

// Notifications of two CQs on one channel come in order, so one from the
// second shows that the first has sent none.
func testArm(t *testing.T, a, b *end) {
	connect(a, b)
	other := own(b.device.CreateCQ(4, b.channel, b.device.Limits().CompletionVectors-1))(t)
	failed := own(b.pd.CreateQP(verbs.QPConfig{CQ: other, SendDepth: 2, RecvDepth: 2}))(t)
	initial := must(b.id.QPAttr(verbs.StateInit))(t)
	check(t, failed.Modify(&initial))

	deliver := func() {
		b.receive(1, b.buffer(0, 8))
		a.send(2, a.buffer(0, 8))
		a.complete(2, verbs.Success)
	}
	check(t, b.cq.Arm())
	deliver()
	if b.notified() != b.cq {
		t.Fatal("Watch gave another CQ than the armed one")
	}
	deliver()

	must(failed.PostRecv([]verbs.RecvRequest{{Local: b.buffer(0, 8)}}))(t)
	check(t, other.Arm())
	check(t, failed.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
	if b.notified() != other {
		t.Fatal("one Arm gave two notifications")
	}

	ended := make(chan error)
	go func() {
		_, err := NextNotified(b.channel)
		ended <- err
	}()
	b.channel.Interrupt()
	if err := <-ended; !errors.Is(err, os.ErrClosed) {
		t.Errorf("an interrupted Watch: %v, want os.ErrClosed", err)
	}
	check(t, b.cq.Arm())
	deliver() // and this notification, never fetched, must not hold up Close
	if _, err := NextNotified(b.channel); !errors.Is(err, os.ErrClosed) {
		t.Errorf("Watch after Interrupt: %v, want os.ErrClosed", err)
	}
}

func testResize(t *testing.T, a, b *end) {
	connect(a, b)
	deliver := func(from, to uint64) {
		for id := from; id < to; id++ {
			b.receive(id, b.buffer(0, 8))
			a.send(id, a.buffer(0, 8))
			a.complete(id, verbs.Success)
		}
	}
	size := b.cq.Size()
	if size < 2*depth {
		t.Fatalf("asked for %d entries and got %d", 2*depth, size)
	}
	deliver(0, 5)
	if err := b.cq.Resize(2 * size); errors.Is(err, errors.ErrUnsupported) {
		t.Skip("the device cannot resize a CQ")
	} else if err != nil || b.cq.Size() < 2*size {
		t.Fatalf("resized to %d and got %d: %v", 2*size, b.cq.Size(), err)
	}
	grown := b.cq.Size()
	if err := b.cq.Resize(b.device.Limits().MaxCQEntries + 1); err == nil || b.cq.Size() != grown {
		t.Errorf("resized above the device's limit, to %d: %v", b.cq.Size(), err)
	}
	deliver(5, 10)
	for id := range uint64(10) {
		b.complete(id, verbs.Success)
	}
}

// One Watch gets every notification: those of one CQ that come while it is in its
// callback, and those of several CQs that were waiting before it began.
func testWatch(t *testing.T, a, b *end) {
	connect(a, b)
	defer time.AfterFunc(waitLimit, b.channel.Interrupt).Stop()
	notify := func() {
		check(t, b.cq.Arm())
		b.receive(1, b.buffer(0, 8))
		a.send(2, a.buffer(0, 8))
		a.complete(2, verbs.Success)
	}
	left := 100
	notify()
	check(t, b.channel.Watch(func(verbs.CQ) bool {
		must(b.cq.Poll(make([]verbs.Completion, 1)))(t)
		if left--; left > 0 {
			notify()
		}
		return left > 0
	}))

	initial := must(b.id.QPAttr(verbs.StateInit))(t)
	for ; left < 3; left++ {
		cq := own(b.device.CreateCQ(4, b.channel, 0))(t)
		qp := own(b.pd.CreateQP(verbs.QPConfig{CQ: cq, SendDepth: 2, RecvDepth: 2}))(t)
		check(t, qp.Modify(&initial))
		must(qp.PostRecv([]verbs.RecvRequest{{Local: b.buffer(0, 8)}}))(t)
		check(t, cq.Arm())
		check(t, qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
	}
	check(t, b.channel.Watch(func(verbs.CQ) bool {
		left--
		return left > 0
	}))
}
