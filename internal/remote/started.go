package remote

import (
	"context"
	"sync"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/wait"
)

// A Started is a read or a write that goes on after the call that started it.
type Started struct {
	// Done is closed when nothing touches the caller's bytes any more.
	Done chan struct{}
	// Err is the outcome, once Done is closed.
	Err error

	batch batch
	rest  piece
	keep  any // what must stay reachable until the end
}

// Start begins to read or write one range, and never waits for the peer.
func (s *Started) Start(p Part, verb link.Verb, r Range, keep any) {
	*s = Started{Done: make(chan struct{}), batch: batch{remote: p.remote}, keep: keep}
	ctx := context.Background()
	if s.batch.err = p.check(region.Access{Verb: verb, Offset: r.Offset, Bytes: r.Bytes}); s.batch.err == nil {
		s.batch.fail(p.remote.stopped(ctx))
		s.rest = s.batch.prepare(p, verb, r)
	}
	if pl := p.remote.accessor.uses(); pl != nil && s.unstarted() {
		pl.background.add(s)
		return
	}
	for s.unstarted() { // on a mapping, this goroutine makes the copy
		s.batch.step(ctx, &s.rest)
	}
	s.end()
}

// Fail takes the place of Start, for an operation that ends at once with err.
func (s *Started) Fail(err error) {
	*s = Started{Done: make(chan struct{}), Err: err}
	close(s.Done)
}

func (s *Started) unstarted() bool { return len(s.rest.bytes) > 0 && s.batch.err == nil }

func (s *Started) end() {
	s.rest.pin.Release()
	s.Err, s.rest, s.keep = s.batch.err, piece{}, nil
	close(s.Done)
}

// A background carries out all that has been Started on one pipeline, in order.
// Its one goroutine runs only while there is work, which ends when the channel does.
type background struct {
	added wait.Signal

	mu      sync.Mutex
	queue   []*Started
	running bool
}

func (g *background) add(s *Started) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.queue = append(g.queue, s); g.running {
		g.added.Notify()
		return
	}
	g.running = true
	go g.run()
}

// fetch moves the queue to the end of work. If there is no work, the goroutine must end.
func (g *background) fetch(work []*Started) []*Started {
	g.mu.Lock()
	defer g.mu.Unlock()
	work = append(work, g.queue...)
	clear(g.queue)
	g.queue, g.running = g.queue[:0], len(work) > 0
	return work
}

func (g *background) run() {
	var work []*Started
	begun := 0 // so many of work have nothing left to start
	for work = g.fetch(work); len(work) > 0; work = g.fetch(work) {
		for full := false; begun < len(work) && !full; {
			if s := work[begun]; s.unstarted() {
				s.rest.mayWait = begun == 0 && s.batch.oldest == nil
				full = s.batch.step(context.Background(), &s.rest)
			} else {
				begun++
			}
		}
		b := &work[0].batch
		if op := b.oldest; op != nil {
			if op.wait(g.added, op.pipeline.aborted) {
				b.oldest = op.next
				b.finish(op)
			} else if op.pipeline.isAborted() {
				b.waitForOldest(context.Background())
			}
		}
		if begun > 0 && b.oldest == nil {
			work[0].end()
			work[0], work, begun = nil, work[1:], begun-1
		}
	}
}
