package bench

import (
	"cmp"
	"context"
	"io"
	"slices"

	"github.com/verbline/verbline"
)

// inFlight is how many remote accesses of the given size a flow asks for at once.
func inFlight(size int) int { return min(max(4<<20/size, 1), 64) }

// offerRegion is the far end of remoteLoop: it sends a handle, and then takes
// no part until the client closes.
func offerRegion(ctx context.Context, node *verbline.Node, ch *verbline.Channel, size int) error {
	region, err := node.NewRegion(size, verbline.ReadWrite)
	if err != nil {
		return err
	}
	defer region.Close()
	copy(region.Bytes(), payload(size, markNone))
	if err := sendHandle(ctx, ch, region); err != nil {
		return err
	}
	_, err = ch.Recv(ctx, nil)
	return err
}

func sendHandle(ctx context.Context, ch *verbline.Channel, region *verbline.Region) error {
	handle, err := region.Handle(verbline.ReadWrite)
	if err != nil {
		return err
	}
	return ch.Send(ctx, handle)
}

// remoteLoop reads the peer's Region into one of node's, or writes it from
// there. The caller closes that Region once the loop has run for the last time.
func remoteLoop(ctx context.Context, node *verbline.Node, ch *verbline.Channel, c Case) (Loop, io.Closer, error) {
	handle, err := ch.Recv(ctx, nil)
	if err != nil {
		return nil, nil, err
	}
	remote, err := ch.Attach(ctx, handle)
	if err != nil {
		return nil, nil, err
	}
	region, err := node.NewRegion(c.Size, verbline.ReadOnly)
	if err != nil {
		return nil, nil, err
	}
	local, want := region.Bytes()[:c.Size], payload(c.Size, markNone)
	one, many := remote.Read, remote.ReadRanges
	if c.Write {
		one, many = remote.Write, remote.WriteRanges
		for i := range want {
			want[i] ^= 0xff // unlike what the peer's Region holds already
		}
		copy(local, want)
	}

	ranges := slices.Repeat([]verbline.Range{{Bytes: local}}, inFlight(c.Size))
	loop := Batches(func(n int) (err error) {
		for ; n > 0 && err == nil; n -= len(ranges) {
			err = many(ctx, ranges[:min(n, len(ranges))])
		}
		return err
	})
	if c.Test == Latency {
		loop = timed(func(n int) (err error) {
			for ; n > 0 && err == nil; n-- {
				err = one(ctx, local, 0)
			}
			return err
		})
	}
	return func(w *Window) (Tally, error) {
		t, err := loop(w)
		if err != nil {
			return t, err
		}
		if c.Write {
			// One read of the end, which a write fills last, adds little to the round.
			end := want[max(0, c.Size-64):]
			got := make([]byte, len(end))
			return t, cmp.Or(remote.Read(ctx, got, int64(c.Size-len(end))), samePayload(got, end))
		}
		return t, samePayload(local, want)
	}, region, nil
}
