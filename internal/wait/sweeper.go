package wait

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxLooks at one word cost about as much as parking and being woken.
	maxLooks = 256
	// turnEvery bounds how long sockets go unheard. Go polls the network only
	// when it has nothing to run, and a busy sweeper keeps that from happening.
	turnEvery = 500 * time.Microsecond
	// workPerHit is what a woken goroutine may take without counting as a delay.
	workPerHit = 20 * time.Microsecond
	// stepAsideAfter fruitless polling, other threads get the CPU between sweeps.
	stepAsideAfter = 2 * time.Microsecond
)

// A Sweeper is one goroutine that polls for many waiters, between the goroutines
// that it wakes. So a busy process serves all its connections in turn, and
// neither it nor its peers make a system call for each message.
type Sweeper struct {
	call chan struct{} // starts a run
	done sync.WaitGroup

	mu       sync.Mutex
	arrivals []watch
	running  bool
	closed   bool
	refuse   int // waits left that are turned away
	backoff  int

	// looking is held while words are read.
	looking sync.Mutex

	// The rest belongs to the goroutine.
	watches  []watch
	takeTurn func()
	turned   time.Time
	credit   credit
	courtesy courtesy
}

// A watch is one wait. It is void once the seat has another ticket.
type watch struct {
	seat   *Seat
	ticket uint64
	word   *atomic.Uint64
	seen   uint64
	looks  int
}

// NewSweeper starts a Sweeper. takeTurn must block until Go has next polled the
// network.
func NewSweeper(takeTurn func()) *Sweeper {
	s := &Sweeper{takeTurn: takeTurn, call: make(chan struct{}, 1)}
	s.done.Go(func() {
		for range s.call {
			s.run()
		}
	})
	return s
}

// Wait sleeps until word differs from seen or the seat is woken, and reports
// whether that happened. If not, polling is unlikely to pay: the caller arms
// its wake-up, looks again and parks. ready is asked once, after Wake would be heard.
func (s *Sweeper) Wait(seat *Seat, word *atomic.Uint64, seen uint64, ready func() bool) bool {
	if mustPark() {
		return false
	}
	ticket := seat.take()
	hit := ready()
	if (hit || !s.admit(watch{seat: seat, ticket: ticket, word: word, seen: seen})) && seat.ticket.CompareAndSwap(ticket, 0) {
		return hit
	}
	seated.Add(1)
	hit = <-seat.answer
	seated.Add(-1)
	return hit
}

// Forget returns once the words of waits that have ended will not be read
// again, so that they may be unmapped.
func (s *Sweeper) Forget() {
	s.looking.Lock()
	defer s.looking.Unlock()
}

// Close turns new waits away, and returns when the others have ended.
func (s *Sweeper) Close() {
	s.mu.Lock()
	if !s.closed {
		s.closed = true
		close(s.call)
	}
	s.mu.Unlock()
	s.done.Wait()
}

func (s *Sweeper) admit(w watch) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refuse > 0 || s.closed {
		s.refuse = max(s.refuse-1, 0)
		return false
	}
	s.arrivals = append(s.arrivals, w)
	if !s.running {
		s.running = true
		s.call <- struct{}{}
	}
	return true
}

// run sweeps until nobody waits.
func (s *Sweeper) run() {
	var wasted time.Duration // since the last hit
	for before, hits := time.Now(), 0; ; {
		turn := before.Sub(s.turned) > turnEvery
		if turn {
			s.takeTurn()
		} else {
			runtime.Gosched()
		}
		now := time.Now()
		if turn {
			s.turned = now
		}
		took := now.Sub(before)
		wasted += min(took, longestRound)
		futile := wasted > budget
		arrived := s.collect(hits > 0, futile)
		if len(s.watches) == 0 {
			return
		}
		delayed := s.credit.overdrawn(took > timeSlice+time.Duration(max(hits, arrived))*workPerHit)
		if delayed {
			noteDelay(len(s.watches))
		}
		before = now
		hits = s.sweep(futile || delayed)
		s.courtesy.judge(now, hits)
		if hits > 0 || futile {
			wasted = 0
		} else if alone := runtime.NumCPU() == 1; alone || wasted >= stepAsideAfter {
			var offered bool
			before, offered = s.courtesy.stepAside(now)
			if wasted += min(before.Sub(now), longestRound); alone && !offered {
				wasted += budget // no peer can run while this thread does
			}
		}
	}
}

// collect learns from the last sweep, takes in the new waits, and counts them.
// With no waits left, the run is over.
func (s *Sweeper) collect(paid, futile bool) (arrived int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if futile {
		s.backoff = min(2*s.backoff+1, maxSkip)
		s.refuse = s.backoff / 2
	} else if paid {
		s.backoff /= 2
	}
	s.watches = append(s.watches, s.arrivals...)
	arrived = len(s.arrivals)
	clear(s.arrivals)
	s.arrivals = s.arrivals[:0]
	s.running = len(s.watches) > 0
	return arrived
}

// sweep looks once at every word. If it is the last, it ends every wait.
func (s *Sweeper) sweep(last bool) (hits int) {
	s.looking.Lock()
	defer s.looking.Unlock()
	kept := 0
	for i := range s.watches {
		switch w := &s.watches[i]; {
		case w.seat.ticket.Load() != w.ticket: // and the word may be gone
		case w.word.Load() != w.seen:
			w.seat.end(w.ticket, true)
			hits++
		case last || w.looks == maxLooks:
			w.seat.end(w.ticket, false)
		default:
			w.looks++
			s.watches[kept] = *w
			kept++
		}
	}
	clear(s.watches[kept:])
	s.watches = s.watches[:kept]
	return hits
}
