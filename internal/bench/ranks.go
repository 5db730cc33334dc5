package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/group"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// MaxRanks is the most processes that Ranks starts.
const MaxRanks = 256

const joinTimeout = time.Minute

// Ranks measures a group of size processes on this machine. Latency is between
// the first rank and the last while the others rest. For rate and bandwidth
// every rank sends to all the others in turn, and the figure is their sum.
// node serves only for its settings.
func Ranks(ctx context.Context, node *verbline.Node, launch Launcher, size int, o Options) ([]Row, error) {
	began := time.Now()
	var ranks rankSet
	defer func() {
		_ = ranks.each(ctx, func(_ context.Context, _ int, child *Child) error { child.Stop(); return nil })
	}()
	for range size {
		child, err := launch.start()
		if err != nil {
			return nil, err
		}
		ranks = append(ranks, child)
	}
	var attempts []attempt
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP} {
		// Connections between all pairs take the software device too long to be a default.
		if o.allows(node, path) && (path != verbline.PathRDMA || len(o.Paths) > 0) {
			attempts = append(attempts, attempt{path.String(), path, func() (subject, error) { return ranks.join(ctx, path) }})
		}
	}
	return o.interleave(ctx, began, attempts)
}

// A rankSet holds one child for each rank.
type rankSet []*Child

// each calls f for all ranks at once, and returns the first failure. That failure
// ends the context of the other calls, since their ranks would wait for its rank.
func (r rankSet) each(ctx context.Context, f func(ctx context.Context, rank int, child *Child) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var calls sync.WaitGroup
	for rank, child := range r {
		calls.Go(func() {
			if err := f(ctx, rank, child); err != nil {
				cancel(fmt.Errorf("rank %d: %w", rank, err))
			}
		})
	}
	calls.Wait()
	return context.Cause(ctx)
}

// join makes the ranks a group whose messages take path.
func (r rankSet) join(ctx context.Context, path verbline.Path) (subject, error) {
	master := netip.AddrFrom4([4]byte{127, 0, 0, 1}) // macOS has no other
	if path == verbline.PathRDMA {
		master = RandomLoopback()
	}
	spare, err := net.Listen("tcp", netip.AddrPortFrom(master, 0).String())
	if err != nil {
		return subject{}, err
	}
	shared := joinOrder{Size: len(r), Master: spare.Addr().String(), Token: rand.Text()}
	_ = spare.Close()
	label := Row{Ranks: len(r)}
	if path == verbline.PathRDMA {
		label.Device, label.Software = softroce.DeviceName, true
	}
	err = r.each(ctx, func(wanted context.Context, rank int, child *Child) error {
		o := shared
		o.Rank, o.Endpoint = rank, Endpoint{Path: path, Host: master, Software: label.Software}
		if o.Software && rank > 0 {
			o.Host = RandomLoopback()
		}
		return child.askUntil(ctx, wanted, order{Join: &o}, nil) // the rank may yet serve another path
	})
	return subject{label: label, round: func(ctx context.Context, c Case, length time.Duration) (Sample, error) {
		return r.round(ctx, roundOrder{path, c, length})
	}}, err
}

// round adds up what the ranks did.
func (r rankSet) round(ctx context.Context, o roundOrder) (Sample, error) {
	samples := make([]Sample, len(r))
	err := r.each(ctx, func(ctx context.Context, rank int, child *Child) error {
		return child.Ask(ctx, order{Round: &o}, &samples[rank])
	})
	sum := samples[0]
	for _, s := range samples[1:] {
		sum.Ops, sum.Elapsed = sum.Ops+s.Ops, max(sum.Elapsed, s.Elapsed)
	}
	return sum, err
}

type joinOrder struct {
	Endpoint
	Rank, Size    int
	Master, Token string
}

func (w *worker) join(ctx context.Context, o joinOrder) error {
	node, err := w.open(o.Endpoint)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	g, err := group.Join(ctx, group.Config{Node: node, Rank: o.Rank, Size: o.Size, Master: o.Master, Addr: o.Host, Token: o.Token})
	if err == nil {
		w.groups[o.Path] = g
	}
	return err
}

type roundOrder struct {
	Path   verbline.Path
	Case   Case
	Length time.Duration
}

// run is one rank's part in a round.
func (o roundOrder) run(ctx context.Context, g *group.Group) (Sample, error) {
	if o.Case.Test == Latency {
		return o.firstToLast(ctx, g)
	}
	loop := allToAll(ctx, g, o.Case.Size)
	if err := WarmUp(o.Length, loop); err != nil {
		return Sample{}, err
	}
	if err := g.Barrier(ctx); err != nil {
		return Sample{}, err
	}
	return Run(o.Length, loop)
}

func (o roundOrder) firstToLast(ctx context.Context, g *group.Group) (Sample, error) {
	switch last := g.Size() - 1; g.Rank() {
	case 0:
		s, err := measure(o.Length, roundTrips(&rankCarrier{ctx, g, last}, o.Case.Size))
		if err == nil {
			err = g.Send(ctx, last, nil)
		}
		return s, err
	case last:
		if err := respond(&rankCarrier{ctx, g, 0}, o.Case.Size); !errors.Is(err, errRoundOver) {
			return Sample{}, err
		}
	}
	return Sample{}, nil
}

// errRoundOver stands for an empty message, with which a rank ends its part.
var errRoundOver = errors.New("the round is over")

// rankCarrier sends to one rank, and receives from any.
type rankCarrier struct {
	ctx  context.Context
	g    *group.Group
	peer int
}

func (c *rankCarrier) send(p []byte, n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = c.g.Send(c.ctx, c.peer, p)
	}
	return err
}

func (c *rankCarrier) receive(p []byte) (count int64, err error) {
	for {
		got, _, err := c.g.Recv(c.ctx, p)
		if err == nil && len(got) == 0 {
			return count, errRoundOver
		}
		if err != nil || len(got) != len(p) {
			return count, wrongMessage(len(got), len(p), err)
		}
		if count++; p[0] != markNone {
			return count, nil
		}
	}
}

// allToAll sends to each other rank in turn, and counts what this one receives
// until all the others have finished.
func allToAll(ctx context.Context, g *group.Group, size int) Loop {
	out, in := payload(size, markNone), make([]byte, size)
	others := make([]int, g.Size()-1)
	for i := range others {
		others[i] = (g.Rank() + 1 + i) % g.Size()
	}
	return func(w *Window) (t Tally, err error) {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		var sender sync.WaitGroup
		sender.Go(func() {
			if err := sendToAll(ctx, g, others, out, w); err != nil {
				cancel(err)
			}
		})
		for range others {
			n, err := (&rankCarrier{ctx: ctx, g: g}).receive(in)
			if t.Ops += n; !errors.Is(err, errRoundOver) {
				cancel(err)
				break
			}
		}
		sender.Wait()
		if err := context.Cause(ctx); err != nil || t.Ops == 0 {
			return t, err
		}
		return t, samePayload(in, out)
	}
}

func sendToAll(ctx context.Context, g *group.Group, others []int, p []byte, w *Window) error {
	next := 0
	_, err := Batches(func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			err = g.Send(ctx, others[next], p)
			if next++; next == len(others) {
				next = 0
			}
		}
		return err
	})(w)
	for _, rank := range others {
		if err == nil {
			err = g.Send(ctx, rank, nil)
		}
	}
	return err
}
