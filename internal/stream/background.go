package stream

import (
	"cmp"
	"context"
	"sync"
	"time"
)

// A Background owns the work that a Node's connections do outside any call:
// delivering after Close has stopped waiting, and dialling again.
type Background struct {
	ctx     context.Context
	abandon context.CancelFunc
	running sync.WaitGroup
	onLoss  func(*Conn, error)

	mu        sync.Mutex
	owed      int       // closed connections with undelivered bytes, plus holds
	settled   sync.Cond // on mu: owed has fallen
	reporting bool      // the Node is closing, so somebody will hear of a loss
	lost      error     // the first such loss
}

// NewBackground returns a Background with no work. onLoss hears of bytes that were
// never delivered after Close had returned, and must not block.
func NewBackground(onLoss func(*Conn, error)) *Background {
	b := &Background{onLoss: onLoss}
	b.ctx, b.abandon = context.WithCancel(context.Background())
	b.settled.L = &b.mu
	return b
}

// run starts work, whose context ends when it is abandoned. b may be nil.
func (b *Background) run(work func(context.Context)) {
	if b == nil {
		go work(context.Background())
		return
	}
	b.running.Go(func() { work(b.ctx) })
}

func (b *Background) owe() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.owed++
}

// hold keeps Wait from returning until release is called or limit has passed.
// If b is nil, so is release.
func (b *Background) hold(limit time.Duration) (release func()) {
	if b == nil {
		return nil
	}
	b.owe()
	settle := sync.OnceFunc(func() { b.settle(nil, nil) })
	timer := time.AfterFunc(limit, settle)
	return func() {
		timer.Stop()
		settle()
	}
}

// settle ends what owe began. loss is nil if the bytes were delivered.
func (b *Background) settle(c *Conn, loss error) {
	if loss != nil {
		b.onLoss(c, loss)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.owed--; b.reporting {
		b.lost = cmp.Or(b.lost, loss)
	}
	b.settled.Broadcast()
}

// Wait returns when no closed connection has bytes left to deliver, and every hold has ended.
func (b *Background) Wait() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.reporting = true; b.owed > 0; {
		b.settled.Wait()
	}
}

// Close abandons the work, after all connections have closed. It reports bytes
// that were lost by that, or during Wait.
func (b *Background) Close() error {
	b.mu.Lock()
	b.reporting = true
	b.mu.Unlock()
	b.abandon()
	b.running.Wait()
	return b.lost
}
