package channel_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
)

func testMode(t *testing.T, p path) {
	pair := p.nodes(t, verbline.Config{})
	a, b := pair.conns(t)
	// The application's own exchange comes first.
	wait := background(t, func() error { _, err := b.Write([]byte("upgrade")); return err })
	_, err := io.ReadFull(a, make([]byte, len("upgrade")))
	check(t, err)
	wait()
	check(t, errors.Join(pair.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{})))
	if pair.a.Direct() != p.direct || pair.b.Direct() != p.direct {
		t.Errorf("Direct is %v and %v, want %v", pair.a.Direct(), pair.b.Direct(), p.direct)
	}
	pair.exchange(t)

	var want error
	if !p.direct {
		want = verbline.ErrNotDirect
	}
	a, b = pair.conns(t)
	errA, errB := pair.handshake(t, a, b, verbline.ChannelConfig{RequireDirect: true}, verbline.ChannelConfig{})
	wantError(t, "the end that requires direct mode", errA, want)
	wantError(t, "the other end", errB, want)
}

// around returns the sizes at which a message, with up to two headers, meets
// each boundary.
func around(boundaries ...int) (sizes []int) {
	for _, b := range boundaries {
		for _, d := range []int{-17, -16, -15, -9, -8, -7, -1, 0, 1} {
			if b+d >= 0 && (b < 256<<10 || d >= -1) {
				sizes = append(sizes, b+d)
			}
		}
	}
	return sizes
}

// sendInTurn uses Send and Reserve in turn.
func sendInTurn(ctx context.Context, c *verbline.Channel, turn int, message []byte) error {
	if turn%2 == 0 {
		return c.Send(ctx, message)
	}
	out, err := c.Reserve(ctx, len(message)+turn%4/2)
	if err != nil {
		return err
	}
	return out.Send(ctx, copy(out.Bytes(), message))
}

// recvInTurn uses a buffer, none, and Borrow in turn.
func recvInTurn(ctx context.Context, c *verbline.Channel, turn int, buf []byte) ([]byte, error) {
	switch turn % 3 {
	case 0:
		return c.Recv(ctx, buf)
	case 1:
		return c.Recv(ctx, nil)
	}
	in, err := c.Borrow(ctx)
	defer in.Release()
	return bytes.Clone(in.Bytes()), err
}

func exchangeSizes(t *testing.T, from, to *verbline.Channel, sizes []int) {
	ctx, source, buf := bounded(t), pattern(1, slices.Max(sizes)+len(sizes)), make([]byte, 0, 1<<20)
	wait := background(t, func() error {
		for i, size := range sizes {
			if err := sendInTurn(ctx, from, i, source[i:i+size]); err != nil {
				return err
			}
		}
		return nil
	})
	for i, size := range sizes {
		got, err := recvInTurn(ctx, to, i, buf)
		check(t, err)
		wantBytes(t, fmt.Sprint("message ", i), got, source[i:i+size])
		if i%3 == 0 && size > 0 && size <= cap(buf) && &got[0] != &buf[:1][0] {
			t.Fatalf("a message of %d bytes did not use a buffer of %d", size, cap(buf))
		}
	}
	wait()
}

func testSizes(t *testing.T, p path) {
	pair := p.pair(t)
	sizes := around(0, 8, 64, 256, 1<<10, 4<<10, 8<<10, 12<<10, 32<<10, 64<<10, 128<<10)
	exchangeSizes(t, pair.b, pair.a, sizes)
	if sizes = append(sizes, around(256<<10, 1<<20)...); !p.slow {
		sizes = append(sizes, around(4<<20)...)
	}
	exchangeSizes(t, pair.a, pair.b, sizes)
}

func testSmallFragments(t *testing.T, p path) {
	pair := p.nodes(t, verbline.Config{EagerLimit: 256, MaxFragSize: 1024})
	pair.connect(t)
	exchangeSizes(t, pair.a, pair.b, append(around(256, 1024, 2048, 3072), 100_000))
}

func testMaximum(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	if got := pair.a.MaxMessageSize(); got != 1<<30 {
		t.Errorf("the default maximum is %d", got)
	}
	a, b := pair.conns(t)
	check(t, errors.Join(pair.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{MaxMessageSize: 100})))
	for _, c := range []*verbline.Channel{pair.a, pair.b} {
		wantError(t, "Send", c.Send(ctx, make([]byte, 101)), verbline.ErrMessageTooLarge)
		_, err := c.Reserve(ctx, 101)
		wantError(t, "Reserve", err, verbline.ErrMessageTooLarge)
		if _, err := c.Reserve(ctx, -1); err == nil || c.MaxMessageSize() != 100 {
			t.Errorf("Reserve(-1) gives %v, and the maximum is %d", err, c.MaxMessageSize())
		}
	}
	exchangeSizes(t, pair.a, pair.b, []int{100, 100, 100})
}

func testManyGoroutines(t *testing.T, p path) {
	const senders, receivers, count = 6, 3, 40
	ctx, pair := bounded(t), p.pair(t)
	body := func(sender, i int) []byte {
		size := i * 37
		if i%10 == 9 {
			size = 70_000
		}
		return append([]byte{byte(sender), byte(i)}, pattern(sender*count+i, size)...)
	}
	var all sync.WaitGroup
	for sender := range senders {
		all.Go(func() {
			for i := range count {
				wantError(t, "send", sendInTurn(ctx, pair.a, i, body(sender, i)), nil)
			}
		})
	}
	var seen [senders][count]atomic.Bool
	for range receivers {
		all.Go(func() {
			var next [senders]int
			for i := range senders * count / receivers {
				got, err := recvInTurn(ctx, pair.b, i, nil)
				if err != nil {
					t.Error(err)
					return
				}
				sender, number := int(got[0]), int(got[1])
				if !bytes.Equal(got, body(sender, number)) || number < next[sender] || seen[sender][number].Swap(true) {
					t.Errorf("message %d of sender %d is damaged, late or repeated", number, sender)
				}
				next[sender] = number + 1
			}
		})
	}
	all.Wait()
}

// testCancelledSend cancels a Send at each of its steps in turn.
func testCancelledSend(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	source := pattern(2, 300_000)
	var sent, received [][]byte
	wait := background(t, func() error {
		for turn := 0; ; turn++ {
			got, err := recvInTurn(ctx, pair.b, turn, nil)
			if err != nil || len(got) == 0 {
				return err
			}
			received = append(received, got)
		}
	})
	for steps, whole := 0, false; !whole; steps += 1 + steps/4 {
		message := source[steps:]
		if err := sendInTurn(cancelAfter(t, steps), pair.a, steps, message); err == nil {
			sent, whole = append(sent, message), true
		} else if err != context.Canceled { //nolint:errorlint // it comes back bare
			t.Fatal(err)
		}
		if steps%3 == 0 {
			sent = append(sent, source[:1+steps])
			check(t, pair.a.Send(ctx, source[:1+steps]))
		}
	}
	check(t, pair.a.Send(ctx, nil))
	wait()
	if len(received) != len(sent) || len(sent) < 3 {
		t.Fatalf("%d sends succeeded and %d messages arrived", len(sent), len(received))
	}
	for i := range sent {
		wantBytes(t, fmt.Sprint("message ", i), received[i], sent[i])
	}
}

// testCancelledRecv cancels each call after a few steps, and spoils its buffer.
func testCancelledRecv(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	const count = 4
	source, buf := pattern(3, 400_000), make([]byte, 400_000)
	wait := background(t, func() (err error) {
		for i := 0; i < count && err == nil; i++ {
			err = pair.a.Send(ctx, source[i:])
		}
		return err
	})
	cancelled := 0
	for i, turn := 0, 0; i < count && ctx.Err() == nil; turn++ {
		got, err := recvInTurn(cancelAfter(t, 1+turn%4), pair.b, turn, buf)
		if errors.Is(err, context.Canceled) {
			cancelled++
			clear(buf)
			continue
		}
		check(t, err)
		wantBytes(t, fmt.Sprint("message ", i), got, source[i:])
		i++
	}
	wait()
	if cancelled < count {
		t.Errorf("only %d calls were cancelled", cancelled)
	}
	_, err := pair.b.Recv(brief(t), nil)
	wantError(t, "Recv with nothing to come", err, context.DeadlineExceeded)
	pair.exchange(t)
}

// fill sends numbered messages until the peer has no room, and returns how many.
func fill(t *testing.T, c *verbline.Channel) int {
	const size, bound = 16 << 10, 32 << 20
	message := make([]byte, size)
	for count := range bound / size {
		binary.LittleEndian.PutUint32(message, uint32(count))
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
		err := c.Send(ctx, message)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			return count
		}
		check(t, err)
	}
	t.Fatalf("%d bytes were accepted for a peer that does not read", bound)
	return 0
}

func drain(t *testing.T, c *verbline.Channel, count int) {
	ctx := bounded(t)
	for i := range count {
		got, err := c.Recv(ctx, nil)
		check(t, err)
		if number := binary.LittleEndian.Uint32(got); int(number) != i {
			t.Fatalf("message %d came in place of %d", number, i)
		}
	}
}

// A message that is sent after a call was cancelled belongs to the next call.
func testRecvEndsBeforeLaterMessage(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	const rounds = 20
	taken := 0
	for i := range rounds {
		abandoned, cancel := context.WithCancel(ctx)
		result := make(chan error)
		go func() {
			_, err := pair.b.Recv(abandoned, make([]byte, 8))
			result <- err
		}()
		time.Sleep(time.Millisecond) // so that it is waiting, most of the time
		cancel()
		check(t, pair.a.Send(ctx, []byte{byte(i)}))
		if err := <-result; err == nil {
			taken++
			continue
		} else if !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		got, err := pair.b.Recv(ctx, nil)
		check(t, err)
		wantBytes(t, "the message", got, []byte{byte(i)})
	}
	// A call that loses its CPU between the context and the link may take one.
	if taken > rounds/2 {
		t.Errorf("%d of %d cancelled calls took the message", taken, rounds)
	}
}

// testSlowReader shows that unread messages stop their sender and nothing else.
func testSlowReader(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	toA, toB := fill(t, pair.b), fill(t, pair.a)
	region := newRegion(t, pair.nodeA, 4096, verbline.ReadWrite)
	check(t, pair.attach(t, region, verbline.ReadWrite).Write(ctx, []byte("beside"), 0))
	wantBytes(t, "the region", region.Bytes()[:6], []byte("beside"))
	drain(t, pair.a, toA)
	drain(t, pair.b, toB)
	pair.exchange(t)
}

func testLoans(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	for _, size := range []int{10, 200_000} {
		out, err := pair.a.Reserve(ctx, size)
		check(t, err)
		if len(out.Bytes()) != size || cap(out.Bytes()) != size {
			t.Errorf("reserved %d bytes, with capacity %d", len(out.Bytes()), cap(out.Bytes()))
		}
		wantError(t, "Send beside a reservation", pair.a.Send(brief(t), nil), context.DeadlineExceeded)
		wait := background(t, func() error { return pair.a.Send(ctx, []byte("second")) })
		check(t, out.Send(ctx, copy(out.Bytes(), "first")))
		wait()
		if out.Send(ctx, 1) == nil {
			t.Error("a reservation was sent twice")
		}

		in, err := pair.b.Borrow(ctx)
		check(t, err)
		_, err = pair.b.Borrow(brief(t))
		wantError(t, "a second Borrow", err, context.DeadlineExceeded)
		var second verbline.Incoming
		wait = background(t, func() (err error) { second, err = pair.b.Borrow(ctx); return err })
		wantBytes(t, "the borrowed message", in.Bytes(), []byte("first"))
		in.Release()
		wait()
		in.Release() // must not end the second loan
		check(t, pair.a.Send(ctx, []byte("third")))
		_, err = pair.b.Recv(brief(t), nil)
		wantError(t, "Recv beside a loan", err, context.DeadlineExceeded)
		wantBytes(t, "the next message", second.Bytes(), []byte("second"))
		second.Release()
		third, err := pair.b.Recv(ctx, nil)
		check(t, err)
		wantBytes(t, "the last message", third, []byte("third"))

		stale := out
		for _, end := range []func(verbline.Outgoing) bool{
			func(o verbline.Outgoing) bool { o.Discard(); return true },
			func(o verbline.Outgoing) bool { return o.Send(ctx, size+1) != nil },
			func(o verbline.Outgoing) bool { return o.Send(cancelAfter(t, 0), size) != nil },
		} {
			out, err = pair.a.Reserve(ctx, size)
			check(t, err)
			if stale.Send(ctx, 0) == nil || !end(out) {
				t.Error("a Send that had to fail did not")
			}
			pair.exchange(t)
		}
	}
	verbline.Outgoing{}.Discard()
	verbline.Incoming{}.Release()
}

func testClose(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	remote := pair.attach(t, newRegion(t, pair.nodeA, 64, verbline.ReadOnly), verbline.ReadOnly)
	count := fill(t, pair.a)
	check(t, pair.b.Send(ctx, []byte("never read")))
	wait := background(t, pair.a.Close)
	drain(t, pair.b, count)
	for range 2 {
		if _, err := pair.b.Recv(ctx, nil); err != io.EOF { //nolint:errorlint // it comes back bare
			t.Errorf("after the last message: %v", err)
		}
	}
	wait()
	var err error
	eventually(t, "Send to fail", func() bool { err = pair.b.Send(ctx, nil); return err != nil })
	wantError(t, "Send to a closed peer", err, syscall.EPIPE)
	eventually(t, "the Remote to end", func() bool { return remote.Read(ctx, make([]byte, 1), 0) != nil })

	wantError(t, "Send after Close", pair.a.Send(ctx, nil), net.ErrClosed)
	_, err = pair.a.Recv(ctx, nil)
	wantError(t, "Recv after Close", err, net.ErrClosed)
	wantError(t, "a second Close", pair.a.Close(), net.ErrClosed)
}

// testCloseRaces closes under every kind of call, with buffers on loan.
func testCloseRaces(t *testing.T, p path) {
	ctx, pair := bounded(t), p.nodes(t, verbline.Config{})
	region := newRegion(t, pair.nodeA, 128<<10, verbline.ReadWrite)
	local := newRegion(t, pair.nodeB, 128<<10, verbline.ReadOnly)
	for round := range 6 {
		pair.connect(t)
		a, b, remote := pair.a, pair.b, pair.attach(t, region, verbline.ReadWrite)
		var in verbline.Incoming
		var out verbline.Outgoing
		if round%2 == 0 {
			check(t, a.Send(ctx, []byte("kept")))
			var errIn, errOut error
			in, errIn = b.Borrow(ctx)
			out, errOut = b.Reserve(ctx, 4)
			check(t, errors.Join(errIn, errOut))
		}
		var all sync.WaitGroup
		progress := make(chan struct{}, 1)
		repeat := func(call func(turn int) error) {
			all.Go(func() {
				for turn := 0; call(turn) == nil; turn++ {
					select {
					case progress <- struct{}{}:
					default:
					}
				}
			})
		}
		for _, c := range []*verbline.Channel{a, b, b} {
			repeat(func(turn int) error { return sendInTurn(ctx, c, turn, make([]byte, turn%3*5000)) })
			repeat(func(turn int) error { _, err := recvInTurn(ctx, c, turn, nil); return err })
		}
		repeat(func(int) error { return remote.Write(ctx, make([]byte, 100_000), 0) })
		repeat(func(int) error { return remote.Read(ctx, local.Bytes(), 0) })
		for range 1 + 3*round {
			<-progress
		}
		all.Go(func() { _ = b.Close() })
		_ = b.Close()
		all.Wait()
		check(t, ctx.Err())
		if round%2 == 0 {
			wantBytes(t, "a message borrowed before Close", in.Bytes(), []byte("kept"))
			in.Release()
			wantError(t, "a reservation made before Close", out.Send(ctx, copy(out.Bytes(), "late")), net.ErrClosed)
		}
		_ = a.Close()
	}
}
