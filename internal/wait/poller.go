package wait

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxLooks looks at one word cost about as much as parking and being woken.
	maxLooks = 256
	// netpollEvery bounds how long the program's sockets go unpolled. Go polls the network only
	// when it has nothing to run, and a busy poller keeps that from happening.
	netpollEvery = 500 * time.Microsecond
	// workPerHit is how long a woken goroutine may run without that counting as a delay.
	workPerHit = 20 * time.Microsecond
	// After osYieldAfter of fruitless polling, other threads get the CPU between scans.
	osYieldAfter = 2 * time.Microsecond
)

// A SharedPoller is one goroutine that polls for many waiters, between the goroutines
// that it wakes. So a busy process serves all its connections in rotation, and
// neither it nor its peers make a system call for each message.
type SharedPoller struct {
	call    Signal       // starts a run; Close closes it
	waiters atomic.Int32 // that sleep here, or have not run since they were woken
	done    sync.WaitGroup

	mu       sync.Mutex
	arrivals []entry
	running  bool
	closed   bool

	// looking is held during a scan, which reads the words.
	looking sync.Mutex

	// The rest belongs to the goroutine.
	entries      []entry
	netpollYield func()
	netpolled    time.Time
	slowYields   tolerance
	osYielder    osYielder
}

// An entry is one wait. It is void once its slot has another ticket.
type entry struct {
	slot   *Slot
	ticket uint64
	word   *atomic.Uint64
	seen   uint64
	looks  int
}

// NewSharedPoller starts a SharedPoller. netpollYield must block until Go has next polled the
// network.
func NewSharedPoller(netpollYield func()) *SharedPoller {
	p := &SharedPoller{netpollYield: netpollYield, call: NewSignal()}
	p.done.Go(func() {
		for range p.call {
			p.run()
		}
	})
	return p
}

// Wait sleeps until word differs from seen or the slot is woken, and reports
// whether that happened. If not, polling is unlikely to pay: the caller arms
// its wake-up, looks again and parks. Wait calls ready once, at a point from
// which a Wake is no longer missed.
func (p *SharedPoller) Wait(slot *Slot, word *atomic.Uint64, seen uint64, ready func() bool) bool {
	if mustPark() {
		return false
	}
	ticket := slot.take()
	hit := ready()
	if (hit || !p.admit(entry{slot: slot, ticket: ticket, word: word, seen: seen})) && slot.ticket.CompareAndSwap(ticket, 0) {
		return hit
	}
	if p.waiters.Add(1) == 1 {
		busyPollers.Add(1)
	}
	hit = <-slot.answer
	if p.waiters.Add(-1) == 0 {
		busyPollers.Add(-1)
	}
	return hit
}

// Forget returns once the words of waits that have ended will not be read
// again, so that they may be unmapped.
func (p *SharedPoller) Forget() {
	p.looking.Lock()
	defer p.looking.Unlock()
}

// Close turns new waits away, and returns when the others have ended.
func (p *SharedPoller) Close() {
	p.mu.Lock()
	if !p.closed {
		p.closed = true
		close(p.call)
	}
	p.mu.Unlock()
	p.done.Wait()
}

func (p *SharedPoller) admit(w entry) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return false
	}
	p.arrivals = append(p.arrivals, w)
	if !p.running {
		p.running = true
		p.call.Notify()
	}
	return true
}

// run scans until nobody waits.
func (p *SharedPoller) run() {
	var wasted time.Duration // since the last hit
	for before, hits := time.Now(), 0; ; {
		due := before.Sub(p.netpolled) > netpollEvery
		if due {
			p.netpollYield()
		} else {
			runtime.Gosched()
		}
		now := time.Now()
		if due {
			p.netpolled = now
		}
		took := now.Sub(before)
		wasted += min(took, shortWait)
		futile := wasted > budget
		arrived := p.collect()
		if len(p.entries) == 0 {
			return
		}
		delayed := p.slowYields.exceeded(took > timeSlice+time.Duration(max(hits, arrived))*workPerHit)
		if delayed {
			noteDelay(len(p.entries))
		}
		before = now
		hits = p.scan(futile || delayed)
		if p.osYielder.judge(now, hits) {
			// Other programs hold the CPUs. The kernel favours a thread that has slept, so parking is faster.
			noteDelay(len(p.entries) + hits)
		}
		if hits > 0 || futile {
			wasted = 0
			continue
		}
		var mayPoll bool
		before, mayPoll = p.osYielder.yield(now, wasted >= osYieldAfter)
		if wasted += min(before.Sub(now), shortWait); !mayPoll {
			wasted += budget
		}
	}
}

// collect takes in the new waits, and counts them. With no waits left, the run is over.
func (p *SharedPoller) collect() (arrived int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.entries = append(p.entries, p.arrivals...)
	arrived = len(p.arrivals)
	clear(p.arrivals)
	p.arrivals = p.arrivals[:0]
	p.running = len(p.entries) > 0
	return arrived
}

// scan looks once at every word. If it is the last, it ends every wait.
func (p *SharedPoller) scan(last bool) (hits int) {
	p.looking.Lock()
	defer p.looking.Unlock()
	kept := 0
	for i := range p.entries {
		switch w := &p.entries[i]; {
		case w.slot.ticket.Load() != w.ticket: // the wait has ended, and its word may be unmapped
		case w.word.Load() != w.seen:
			w.slot.end(w.ticket, true)
			hits++
		case last || w.looks == maxLooks:
			w.slot.end(w.ticket, false)
		default:
			w.looks++
			p.entries[kept] = *w
			kept++
		}
	}
	clear(p.entries[kept:])
	p.entries = p.entries[:kept]
	return hits
}
