package bench

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// callers returns how many goroutines make the calls of a Case at once.
func (c Case) callers() int {
	switch {
	case c.API != Call:
		return 0
	case c.Test == Latency:
		return 1
	}
	return inFlight(c.Size)
}

func echoCalls(ch *verbline.Channel) error {
	return new(call.Server).Serve(ch, func(_ context.Context, request, _ []byte) ([]byte, error) { return request, nil })
}

// callLoop has the peer echo each request.
func callLoop(ctx context.Context, ch *verbline.Channel, c Case) (Loop, error) {
	client, err := call.NewClient(ctx, ch)
	if err != nil {
		return nil, err
	}
	out := payload(c.Size, markNone)
	var callers []Loop
	for range c.callers() {
		in := make([]byte, c.Size)
		loop := repeat(c, func() error {
			got, err := client.Call(ctx, out, in)
			if err != nil || len(got) != len(out) {
				return wrongMessage(len(got), len(out), err)
			}
			return nil
		})
		callers = append(callers, func(w *Window) (Tally, error) {
			t, err := loop(w)
			return t, cmp.Or(err, samePayload(in, out))
		})
	}
	return together(callers), nil
}

// repeat returns a Loop of do, which it times if the Case asks for latency.
func repeat(c Case, do func() error) Loop {
	batch := func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			err = do()
		}
		return err
	}
	if c.Test == Latency {
		return timed(batch)
	}
	return Batches(batch)
}

// endsSize is how many bytes of a loan are written and read: half of them at its
// start, and half at its end.
const endsSize = 32

// A loanCarrier moves loans of size bytes. A buffer of endsSize bytes stands for
// one, and any shorter buffer is a message by itself.
type loanCarrier struct {
	ctx  context.Context
	ch   *verbline.Channel
	size int
}

func (c *loanCarrier) length(p []byte) int {
	if len(p) == endsSize {
		return c.size
	}
	return len(p)
}

func (c *loanCarrier) send(p []byte, n int) error {
	length, half := c.length(p), len(p)/2
	for range n {
		out, err := c.ch.Loan(c.ctx, length)
		if err != nil {
			return err
		}
		copy(out.Bytes(), p[:half])
		copy(out.Bytes()[length-len(p)+half:], p[half:])
		if err := out.Send(c.ctx, length); err != nil {
			return err
		}
	}
	return nil
}

func (c *loanCarrier) receive(p []byte) (int64, error) {
	length, half := c.length(p), len(p)/2
	for count := int64(1); ; count++ {
		in, err := c.ch.Take(c.ctx)
		if err != nil || len(in.Bytes()) != length {
			in.Release()
			return 0, wrongMessage(len(in.Bytes()), length, err)
		}
		copy(p[:half], in.Bytes())
		copy(p[half:], in.Bytes()[length-len(p)+half:])
		if in.Release(); p[0] != markNone {
			return count, nil
		}
	}
}

// leaseLoop grants a lease, waits until the peer has read all of it, and ends it.
// The caller closes the Region once the loop has run for the last time.
func leaseLoop(ctx context.Context, node *verbline.Node, ch *verbline.Channel, c Case) (Loop, io.Closer, error) {
	region, err := node.NewRegion(c.Size, verbline.ReadOnly)
	if err != nil {
		return nil, nil, err
	}
	want := payload(c.Size, markNone)
	copy(region.Bytes(), want)
	var handle, last []byte
	return repeat(c, func() error {
		lease, err := ch.Grant(region, 0, int64(c.Size), verbline.ReadOnly)
		if err != nil {
			return err
		}
		handle = lease.AppendHandle(handle[:0])
		if err := ch.Send(ctx, handle); err != nil {
			return err
		}
		if last, err = ch.Recv(ctx, last); err != nil || !slices.Equal(last, want[c.Size-1:]) {
			return cmp.Or(err, errors.New("the peer did not read what was leased"))
		}
		return lease.End(ctx)
	}), region, nil
}

// readLeases is the far end of leaseLoop. It answers with the last byte that it read.
func readLeases(ctx context.Context, ch *verbline.Channel, size int) (err error) {
	var handle []byte
	for in := make([]byte, size); ; {
		if handle, err = ch.Recv(ctx, handle); err != nil {
			return err
		}
		leased, err := ch.Attach(ctx, handle)
		if err != nil {
			return err
		}
		if err := leased.Read(ctx, in, 0); err != nil {
			return err
		}
		if err := ch.Send(ctx, in[size-1:]); err != nil {
			return err
		}
	}
}
