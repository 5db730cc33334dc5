package stream

import (
	"context"
	"net"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// The bits of half.state. While any is set, calls leave the fast path and go
// through half.Check.
const (
	stateClosed    uint32 = 1 << iota // Close has been called
	stateShut                         // CloseWrite has been called
	stateExpired                      // the deadline has passed
	stateSuspended                    // calls wait for Replace
	stateBehind                       // the receiver still reads a link that has been replaced
	stateNoWait                       // CloseRead has been called
	stateRawWrites                    // a callback of SyscallConn has written bytes, which go first

	stateFailing = stateClosed | stateShut | stateExpired
)

// A half is what the Sender and the Receiver have in common.
type half struct {
	// mu is held for a whole call, so that concurrent calls are not mixed.
	mu wait.Mutex
	// state is set before the link is woken, and read after every wait.
	state atomic.Uint32
	// taken means that the half belongs to a loan or to a suspended call, which
	// has released mu. Other calls wait in a queue until it is given back.
	taken     bool
	link      link.Link
	position  *wait.Counter
	cancelled bool // Close has interrupted a wait

	conn      *Conn
	direction link.Direction
	held      atomic.Pointer[heldLink] // link, for those who do not hold mu

	queued    atomic.Int32 // calls in the queue; raised under mu
	givenBack wait.Signal  // wakes one of them, which wakes the next
	resumed   wait.Signal  // wakes a suspended call

	// The context whose end wakes the half. The hook outlives a call, so that a
	// loop with one context allocates only once. Guarded by mu.
	hooked <-chan struct{}
	unhook func() bool

	loans    loans
	deadline deadline

	_ [64]byte // keeps a reader and a writer off each other's cache line
}

func (h *half) init(c *Conn, d link.Direction) {
	h.conn, h.direction, h.givenBack, h.resumed = c, d, wait.NewSignal(), wait.NewSignal()
	h.mu.Init()
}

// use makes l the half's link. The caller holds mu.
func (h *half) use(l *heldLink) {
	h.link = l.Link
	h.held.Store(l)
}

// ready reports whether a call that has just taken mu may use the link at once.
func (h *half) ready() bool { return h.state.Load() == 0 && !h.taken }

// Lock gives the half to the caller until Unlock. It waits for other calls and
// for a loan to end.
func (h *half) Lock(ctx context.Context) error {
	if locked := h.mu.TryLock(); !locked || h.taken {
		return h.queue(ctx, locked)
	}
	return nil
}

// Unlock undoes Lock.
func (h *half) Unlock() { h.mu.Unlock() }

// queue is the slow part of Lock, for a caller that may hold mu already.
func (h *half) queue(ctx context.Context, locked bool) error {
	defer h.wakeQueue() // this call may have used up the notification that others wait for
	for ; locked || h.mu.LockUnless(ctx.Done()); locked = false {
		if !h.taken {
			return nil
		}
		h.queued.Add(1) // before the look at the state, so that whoever leaves next wakes this call
		err := h.failure(ctx)
		h.mu.Unlock()
		if err == nil {
			_ = h.givenBack.Wait(ctx)
		}
		if h.queued.Add(-1); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (h *half) wakeQueue() {
	if h.queued.Load() > 0 {
		h.givenBack.Notify()
	}
}

// failure returns the reason, if any, why a call must end.
func (h *half) failure(ctx context.Context) error {
	switch state := h.state.Load(); {
	case state&stateFailing == 0:
		return ctx.Err()
	case state&stateClosed != 0:
		return net.ErrClosed
	case state&stateExpired != 0:
		return os.ErrDeadlineExceeded
	}
	return syscall.EPIPE
}

// Check returns nil once the caller, who holds the half, may use the link. It
// waits while the connection is suspended.
func (h *half) Check(ctx context.Context) error {
	for {
		if err := h.failure(ctx); err != nil || h.state.Load()&stateSuspended == 0 {
			return err
		}
		// Suspend and Replace need mu, but no other call may come in between.
		lent := h.taken
		h.taken = true
		h.mu.Unlock()
		_ = h.resumed.Wait(ctx)
		h.mu.Lock()
		h.taken = lent
		h.wakeQueue()
	}
}

// wait blocks until the link may have news, or until the call is interrupted.
func (h *half) wait(ctx context.Context) {
	if done := ctx.Done(); done != nil && done != h.hooked {
		h.forgetContext()
		h.hooked, h.unhook = done, context.AfterFunc(ctx, h.wakeLink)
	}
	h.link.Wait(h.direction)
	if h.isClosed() {
		h.cancelled = true
	}
}

func (h *half) wakeLink() { h.held.Load().Wake(h.direction) }

func (h *half) forgetContext() {
	if h.unhook != nil {
		h.unhook()
		h.hooked, h.unhook = nil, nil
	}
}

// interrupt sets a bit of the state, wakes the calls in progress, and returns the earlier state.
func (h *half) interrupt(bit uint32) uint32 {
	before := h.state.Or(bit)
	h.wakeLink()
	h.resumed.Notify()
	h.givenBack.Notify()
	return before
}

// resume undoes a suspension.
func (h *half) resume() {
	h.state.And(^stateSuspended)
	h.resumed.Notify()
}

func (h *half) isClosed() bool { return h.state.Load()&stateClosed != 0 }
