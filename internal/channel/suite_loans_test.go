package channel_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/quota"
)

// takeOnce lets B know that A takes loans, so that on rdma B's pool is used from now on.
func (p *pair) takeOnce(t testing.TB) {
	ctx := bounded(t)
	check(t, p.b.Send(ctx, nil))
	in, err := p.a.Take(ctx)
	check(t, err)
	in.Release()
	// The answer to this comes after A's notice.
	_, err = p.b.Attach(ctx, append(verbline.Handle("VLH\x01"), make([]byte, 16)...))
	wantError(t, "an unknown handle", err, verbline.ErrRevoked)
}

func loanOf(t testing.TB, c *verbline.Channel, content []byte) verbline.Outgoing {
	t.Helper()
	out, err := c.Loan(bounded(t), len(content))
	check(t, err)
	copy(out.Bytes(), content)
	return out
}

func testEnding(t *testing.T, p path) {
	pair := p.nodes(t, verbline.Config{})
	a, b := pair.conns(t)
	check(t, errors.Join(pair.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{})))
	if pair.a.LocalAddr().String() != a.LocalAddr().String() || pair.a.RemoteAddr().String() != a.RemoteAddr().String() || pair.a.Path() != verbline.PathOf(a) {
		t.Errorf("the Channel goes from %v to %v over %v", pair.a.LocalAddr(), pair.a.RemoteAddr(), pair.a.Path())
	}
	check(t, pair.b.Send(bounded(t), []byte("last")))
	select {
	case <-pair.a.Done():
		t.Fatal("an open Channel is done")
	default:
		check(t, pair.a.Err())
	}
	check(t, pair.b.Close())
	<-pair.b.Done()
	<-pair.a.Done()
	wantError(t, "the end that closed", pair.b.Err(), net.ErrClosed)
	wantError(t, "its peer", pair.a.Err(), syscall.EPIPE)
	got, err := pair.a.Recv(bounded(t), nil)
	check(t, err)
	wantBytes(t, "the message before Close", got, []byte("last"))
}

func testParts(t *testing.T, p path) {
	ctx, pair, source := bounded(t), p.pair(t), pattern(1, 200_000)
	for _, cuts := range [][3]int{{0, 0, 0}, {0, 0, 5}, {16, 16, 80}, {3, 70_000, 70_000}, {65_535, 65_537, 200_000}} {
		wait := background(t, func() error {
			return pair.a.SendParts(ctx, source[:cuts[0]], source[cuts[0]:cuts[1]], nil, source[cuts[1]:cuts[2]])
		})
		got, err := pair.b.Recv(ctx, nil)
		check(t, err)
		wantBytes(t, "the parts", got, source[:cuts[2]])
		wait()
	}
}

// Many loans are out at both ends, are sent in another order than they were made,
// and are released in a third, on other goroutines.
func testManyLoans(t *testing.T, p path) {
	const count = 150
	ctx, pair := bounded(t), p.pair(t)
	pair.takeOnce(t)
	content := func(i int) []byte {
		if i%30 == 0 {
			return pattern(i, 70_000+i)
		}
		return pattern(i, i*7%500)
	}
	for range 2 { // the second round uses the buffers again
		var outs [count]verbline.Outgoing
		for i := range outs {
			outs[i] = loanOf(t, pair.b, content(i))
		}
		pair.exchange(t)
		order := rand.Perm(count)
		wait := background(t, func() (err error) {
			for _, i := range order {
				err = errors.Join(err, outs[i].Send(ctx, len(outs[i].Bytes())))
			}
			return err
		})
		var ins [count]verbline.Incoming
		for _, i := range order {
			var err error
			ins[i], err = pair.a.Take(ctx)
			check(t, err)
		}
		wait()
		pair.exchange(t)
		for i, in := range ins {
			wantBytes(t, "a loan", in.Bytes(), content(i))
		}
		var workers sync.WaitGroup
		for _, in := range ins {
			workers.Go(in.Release)
		}
		workers.Wait()
	}
}

// Each way of sending meets each way of receiving.
func testLoanSizes(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	pair.takeOnce(t)
	sizes := []int{0, 1, 256, 257, 65_535, 65_536, 262_145}
	if p.direct && !p.slow {
		sizes = append(sizes, 1<<20+1)
	}
	for _, size := range sizes {
		for way := range 4 {
			want := pattern(size+way, size)
			out := loanOf(t, pair.b, append(want, "unsent"...))
			wait := background(t, func() error {
				if way == 3 {
					out.Discard()
					return pair.b.Send(ctx, want)
				}
				return out.Send(ctx, size)
			})
			var in verbline.Incoming
			var got []byte
			var err error
			switch way {
			case 0:
				got, err = pair.a.Recv(ctx, nil)
			case 1:
				in, err = pair.a.Borrow(ctx)
				got = in.Bytes()
			default:
				in, err = pair.a.Take(ctx)
				got = in.Bytes()
			}
			check(t, err)
			wantBytes(t, "a loan", got, want)
			in.Release()
			wait()
		}
	}
}

func testLoanMisuse(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	_, err := pair.b.Loan(ctx, pair.b.MaxMessageSize()+1)
	wantError(t, "a loan above the maximum", err, verbline.ErrMessageTooLarge)
	if _, err := pair.b.Loan(ctx, -1); err == nil {
		t.Error("a negative loan succeeds")
	}
	stale := loanOf(t, pair.b, []byte("one"))
	if stale.Send(ctx, 4) == nil || stale.Send(ctx, 3) == nil {
		t.Error("a loan is sent beyond its end, or twice")
	}

	// A stale copy does not end the loan that has its buffer now.
	second := loanOf(t, pair.b, []byte("two"))
	stale.Discard()
	third := loanOf(t, pair.b, []byte("six"))
	check(t, second.Send(ctx, 3))
	released, err := pair.a.Take(ctx)
	check(t, err)
	wantBytes(t, "the second loan", released.Bytes(), []byte("two"))
	released.Release()
	check(t, errors.Join(loanOf(t, pair.b, []byte("ten")).Send(ctx, 3), third.Send(ctx, 3)))
	held, err := pair.a.Take(ctx)
	check(t, err)
	released.Release()
	check(t, loanOf(t, pair.b, []byte("end")).Send(ctx, 3))
	last, err := pair.a.Take(ctx)
	check(t, err)
	wantBytes(t, "a loan that is still held", held.Bytes(), []byte("ten"))
	held.Release()
	last.Release()
}

// A Send that fails at any step is never received, and loses no later message.
func testCancelledLoan(t *testing.T, p path) {
	ctx, pair := bounded(t), p.pair(t)
	pair.takeOnce(t)
	for step := range 5 {
		want := pattern(step, 100_000)
		out, results := loanOf(t, pair.b, want), make(chan error, 1)
		wait := background(t, func() error {
			results <- out.Send(cancelAfter(t, step), len(want))
			return pair.b.Send(ctx, []byte("next"))
		})
		in, err := pair.a.Take(ctx)
		check(t, err)
		if err := <-results; err == nil {
			wantBytes(t, "the loan", in.Bytes(), want)
			in.Release()
			in, err = pair.a.Take(ctx)
			check(t, err)
		} else {
			wantError(t, "Send", err, context.Canceled)
		}
		wantBytes(t, "the next message", in.Bytes(), []byte("next"))
		in.Release()
		wait()
	}
}

func testLoansOutliveBothEnds(t *testing.T, p path) {
	ctx, pair, want := bounded(t), p.pair(t), pattern(1, 66_000)
	pair.takeOnce(t)
	unsent := loanOf(t, pair.b, want)
	check(t, loanOf(t, pair.b, want).Send(ctx, len(want)))
	check(t, pair.b.Close())
	in, err := pair.a.Take(ctx)
	check(t, err)
	_, err = pair.a.Take(ctx)
	wantError(t, "after the last message", err, io.EOF)
	check(t, errors.Join(pair.a.Close(), pair.nodeA.Close(), pair.nodeB.Close()))
	wantBytes(t, "a message that is held past Close", in.Bytes(), want)
	wantBytes(t, "a buffer that is held past Close", unsent.Bytes(), want)
	wantError(t, "sending it", unsent.Send(ctx, len(want)), net.ErrClosed)
	in.Release()
	for _, node := range []*verbline.Node{pair.nodeA, pair.nodeB} {
		eventually(t, "the pools to be freed", func() bool { return sharedBytes(node.Quota()) == 0 })
	}
}

func sharedBytes(group *quota.Group) int64 {
	for _, u := range group.Usage() {
		if u.Resource == quota.SharedBytes {
			return u.Use
		}
	}
	return 0
}
