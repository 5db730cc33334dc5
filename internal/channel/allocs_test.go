//go:build !race

package channel_test

import (
	"errors"
	"runtime/debug"
	"testing"

	"github.com/verbline/verbline"
)

// The counts cover both ends, and a context that can be cancelled.
func TestNoAllocations(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection empties pools
	each(t, basicPaths(), func(t *testing.T, p path) {
		ctx, pair := bounded(t), p.pair(t)
		region, local := newRegion(t, pair.nodeA, 1<<20, verbline.ReadWrite), newRegion(t, pair.nodeB, 4096, verbline.ReadOnly)
		remote := pair.attach(t, region, verbline.ReadWrite)
		wait := background(t, func() error {
			for {
				in, err := pair.a.Borrow(ctx)
				if err != nil || len(in.Bytes()) == 0 {
					in.Release()
					return err
				}
				out, err := pair.a.Reserve(ctx, len(in.Bytes()))
				if err == nil {
					err = out.Send(ctx, copy(out.Bytes(), in.Bytes()))
				}
				if in.Release(); err != nil {
					return err
				}
			}
		})
		buf := make([]byte, 200_000)
		echo := func(size int) error {
			err := pair.b.Send(ctx, buf[:size])
			_, failed := pair.b.Recv(ctx, buf)
			return errors.Join(err, failed)
		}
		ranges := []verbline.Range{{Bytes: buf[:100]}, {Offset: 100, Bytes: local.Bytes()}}
		loans, handle := p.pair(t), make([]byte, 0, 64)
		if p.via == verbline.PathRDMA { // a large message that is copied needs a reader meanwhile
			loans.takeOnce(t)
		}
		loan := func(size int) error {
			out, err := loans.b.Loan(ctx, size)
			if err == nil {
				err = out.Send(ctx, size)
			}
			in, failed := loans.a.Take(ctx)
			in.Release()
			return errors.Join(err, failed)
		}
		for name, call := range map[string]func() error{
			"parts": func() error {
				err := pair.b.SendParts(ctx, buf[:8], buf[8:64])
				_, failed := pair.b.Recv(ctx, buf)
				return errors.Join(err, failed)
			},
			"small loan": func() error { return loan(64) },
			"large loan": func() error { return loan(100_000) },
			"lease": func() error {
				lease, err := pair.a.Grant(region, 100, 4096, verbline.ReadOnly)
				check(t, err)
				leased, err := pair.b.Attach(ctx, lease.AppendHandle(handle))
				check(t, err)
				return errors.Join(leased.Read(ctx, buf[:4096], 0), lease.End(ctx))
			},
			"small message": func() error { return echo(64) },
			"large message": func() error { return echo(len(buf)) },
			"Read":          func() error { return remote.Read(ctx, buf[:70_000], 0) },
			"Write":         func() error { return remote.Write(ctx, local.Bytes(), 0) },
			"ReadRanges":    func() error { return remote.ReadRanges(ctx, ranges) },
			"FetchAdd":      func() error { _, err := remote.FetchAdd(ctx, 0, 1); return err },
		} {
			run := func() { check(t, call()) }
			testing.AllocsPerRun(30, run) // windows grow
			if n := testing.AllocsPerRun(60, run); n != 0 {
				t.Errorf("%s: %v allocations", name, n)
			}
		}
		check(t, pair.b.Send(ctx, nil))
		wait()
	})
}
