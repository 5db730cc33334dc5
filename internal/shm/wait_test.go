//go:build linux

package shm

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/litmus"
	"github.com/verbline/verbline/internal/testkit/waittest"
	"github.com/verbline/verbline/internal/wait"
)

// stallPoller gives an end a poller that does nothing until resume, so that
// a waiter stays delegated however slow the test is.
func stallPoller(t *testing.T, e end) (stalled <-chan struct{}, resume func()) {
	entered, gate := make(chan struct{}), make(chan struct{})
	enter, resume := sync.OnceFunc(func() { close(entered) }), sync.OnceFunc(func() { close(gate) })
	stalling := wait.NewSharedPoller(func() {
		enter()
		<-gate
	})
	e.inner.poller = stalling
	t.Cleanup(func() {
		resume()
		stalling.Close()
	})
	return entered, resume
}

// startDelegated starts one wait with the poller, past any spell in which all must park.
func startDelegated(e end, d link.Direction) <-chan bool {
	waittest.EndParking()
	news := make(chan bool, 1)
	go func() { news <- e.inner.delegate(d) }()
	return news
}

func TestDelegatedWaiterHearsOfEverything(t *testing.T) {
	for name, c := range map[string]struct {
		direction link.Direction
		polled    bool // the news is the poller's to find
		event     func(t *testing.T, waiter, peer end)
	}{
		"data":     {link.Recv, true, func(t *testing.T, _, peer end) { mustWrite(t, peer, []byte("x")) }},
		"the end":  {link.Recv, true, func(_ *testing.T, _, peer end) { _ = peer.CloseWrite() }},
		"room":     {link.Send, true, func(t *testing.T, _, peer end) { mustRead(t, peer, make([]byte, 4096)) }},
		"hang-up":  {link.Send, false, func(_ *testing.T, _, peer end) { _ = peer.Close() }},
		"deadline": {link.Recv, false, func(_ *testing.T, waiter, _ end) { _ = waiter.SetReadDeadline(time.Unix(1, 0)) }},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newRig(t).pair(t)
			mustWrite(t, a, make([]byte, 4096))
			stalled, resume := stallPoller(t, a)
			news := startDelegated(a, c.direction)
			<-stalled
			if c.event(t, a, b); c.polled {
				resume()
			}
			if !<-news {
				t.Error("the waiter was told to park")
			}
			if a.inner.recv.reader.Load() != 0 || a.inner.send.writer.Load() != 0 {
				t.Error("the waiter asked for a wake-up")
			}
		})
	}
}

// net/http's server leaves a Wake behind after each request.
func TestLeftoverWakesDoNotStopThePollingForAnswers(t *testing.T) {
	a, _ := newRig(t).pair(t)
	waittest.EndParking()
	for range 20 {
		mustWrite(t, a, []byte("x"))
		a.inner.Wake(link.Recv)
		a.inner.Wait(link.Recv)
	}
	if waittest.EndParking(); !a.inner.recv.forAnswer.Spin(func() bool { return true }) {
		t.Error("the next wait for an answer does not poll")
	}
}

// makePrompt leaves an end as if its last answer had come at once.
func makePrompt(e end) {
	waittest.EndParking()
	e.inner.recv.forAnswer.Skip(0)
	e.inner.recv.forAnswer.Spin(func() bool { return true })
}

func TestOnlyAnAnswerIsNear(t *testing.T) {
	a, _ := newRig(t).pair(t)
	makePrompt(a)
	unasked := a.inner.answerIsNear()
	mustWrite(t, a, []byte("x"))
	asked := a.inner.answerIsNear()
	if a.inner.Wake(link.Recv); unasked || !asked || a.inner.answerIsNear() {
		t.Errorf("an answer is near before a write: %v, after one: %v, and after a Wake: %v", unasked, asked, a.inner.answerIsNear())
	}
}

// runInParallel is for tests in which one goroutine must act in the midst of another's call.
func runInParallel(t *testing.T) {
	if runtime.NumCPU() == 1 {
		t.Skip("this test needs two CPUs")
	}
	before := runtime.GOMAXPROCS(2)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

func TestGetPollsForAnAnswerThatIsNear(t *testing.T) {
	runInParallel(t)
	a, b := newRig(t).pair(t)
	eventually(t, "Get found an answer by polling", func() bool {
		makePrompt(a)
		mustWrite(t, a, []byte("?"))
		mustRead(t, b, []byte("?"))
		var answering atomic.Bool
		var peer sync.WaitGroup
		peer.Go(func() {
			answering.Store(true)
			wait.Pause(rand.IntN(64))
			mustWrite(t, b, []byte("!"))
		})
		for !answering.Load() { //nolint:revive // a yield could put both goroutines on one thread
		}
		wait.Pause(rand.IntN(256))
		_, taken := a.inner.Get(link.Unframed, make([]byte, 1))
		if peer.Wait(); !taken {
			mustRead(t, a, []byte("!"))
		}
		return taken && a.inner.recv.sentAtWait == a.inner.send.sent.Load()
	})
}

func TestAReaderWhosePeerRanInItsPlaceGivesATurn(t *testing.T) {
	runInParallel(t)
	a, b := newRig(t).pair(t)
	exchange := func() {
		mustWrite(t, a, []byte("x"))
		mustRead(t, b, []byte("x"))
	}
	b.inner.recv.reader.Store(flagParked)
	if exchange(); a.inner.recv.turnDue.Load() {
		t.Fatal("a turn is due although the peer has not parked again")
	}

	var done atomic.Bool
	var others sync.WaitGroup
	defer others.Wait()
	defer done.Store(true)
	others.Go(func() { // stands for a peer that parks again at once
		for !done.Load() {
			b.inner.recv.reader.Store(flagParked)
		}
	})
	eventually(t, "a turn is due", func() bool {
		for i := 0; i < 1000 && !a.inner.recv.turnDue.Load(); i++ {
			exchange()
		}
		return a.inner.recv.turnDue.Load()
	})
	done.Store(true)
	others.Wait()

	// With one processor, another goroutine runs during a Read only if that yields.
	runtime.GOMAXPROCS(1)
	eventually(t, "a Read gives a turn", func() bool {
		var turns atomic.Int32
		for range 10 {
			others.Go(func() { turns.Add(1) })
		}
		a.inner.recv.turnDue.Store(true)
		mustWrite(t, b, []byte("x"))
		mustRead(t, a, []byte("x"))
		return turns.Load() > 0 && !a.inner.recv.turnDue.Load()
	})
}

// More connections wait than may poll, while others close and are unmapped
// while the poller scans.
func TestCrowdOfConnections(t *testing.T) {
	r := newRig(t)
	var all sync.WaitGroup
	for i := range 200 {
		a, b := r.pair(t)
		all.Go(func() { _, _ = io.Copy(b, b) })
		all.Go(func() {
			defer a.Close()
			want, got := conntest.Pattern(byte(i), 100), make([]byte, 100)
			for range 5 * (i + 1) {
				_, err := a.Write(want)
				if err == nil {
					_, err = io.ReadFull(a, got)
				}
				if err != nil || string(got) != string(want) {
					t.Errorf("connection %d: %v, or the wrong bytes", i, err)
					return
				}
			}
			all.Go(func() { _ = a.Close() })
			if _, err := a.Read(got); !errors.Is(err, net.ErrClosed) {
				t.Errorf("connection %d: a read beside Close gave %v", i, err)
			}
		})
	}
	all.Wait()
}

// Each yield must be ended by its own signal, without the counter being read.
func TestNetpollYieldsEnd(t *testing.T) {
	netpoll, err := newNetpollYield()
	if err != nil {
		t.Fatal(err)
	}
	defer netpoll.close()
	if allocs := testing.AllocsPerRun(1000, netpoll.yield); allocs != 0 {
		t.Errorf("a yield allocates %v times", allocs)
	}
}

// A forgetfulPoller runs a function in place of Forget.
type forgetfulPoller struct {
	sharedPoller
	forget func()
}

func (p forgetfulPoller) Forget() { p.forget() }

func TestPollerForgetsBeforeTheSegmentIsUnmapped(t *testing.T) {
	a, _ := newRig(t).pair(t)
	mapped := false
	a.inner.poller = forgetfulPoller{a.inner.poller, func() { mapped = a.inner.segment.Bytes() != nil }}
	if _ = a.Close(); !mapped || a.inner.segment.Bytes() != nil {
		t.Error("the segment was unmapped before the poller had forgotten it, or not at all")
	}
}

// Either the writer sees the reader's flag, or the reader sees the record.
func TestPublishAndParkNeverMissEachOther(t *testing.T) {
	a, b := newRig(t).pair(t)
	s, place := &a.inner.send, a.inner.send.headerWord()
	var notified, found bool
	publish := func() { notified = s.publish(place, header(0, kindData, 1)) }
	park := func() { found = b.inner.doorbell.arm(&b.inner.doorbell.sleepers[link.Recv]) }
	if missed := litmus.Run(park, publish, func() bool {
		place.Store(0)
		s.reader.Store(0)
		return !notified && !found
	}); missed > 0 {
		t.Errorf("%d wake-ups were lost", missed)
	}
}
