//go:build linux

package shm

import (
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/waittest"
	"github.com/verbline/verbline/internal/wait"
)

// stallSweeper gives an end a sweeper that does nothing until resume, so that
// a waiter stays seated however slow the test is.
func stallSweeper(t *testing.T, e end) (stalled <-chan struct{}, resume func()) {
	entered, gate := make(chan struct{}), make(chan struct{})
	enter, resume := sync.OnceFunc(func() { close(entered) }), sync.OnceFunc(func() { close(gate) })
	e.inner.sweeper = wait.NewSweeper(func() {
		enter()
		<-gate
	})
	t.Cleanup(func() {
		resume()
		e.inner.sweeper.Close()
	})
	return entered, resume
}

// sitDown starts one wait with the sweeper, past any spell in which all must park.
func sitDown(e end, d link.Direction) <-chan bool {
	waittest.EndParking()
	news := make(chan bool, 1)
	go func() { news <- e.inner.sit(d) }()
	return news
}

func TestSeatedWaiterHearsOfEverything(t *testing.T) {
	for name, c := range map[string]struct {
		direction link.Direction
		swept     bool // the news is the sweeper's to find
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
			stalled, resume := stallSweeper(t, a)
			news := sitDown(a, c.direction)
			<-stalled
			if c.event(t, a, b); c.swept {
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

// More connections wait than may poll, while others close and are unmapped
// under the sweeper's eyes.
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

// Each turn must be ended by its own signal, without the counter being read.
func TestTurnsEnd(t *testing.T) {
	turn, err := newTurn()
	if err != nil {
		t.Fatal(err)
	}
	defer turn.close()
	if allocs := testing.AllocsPerRun(1000, turn.take); allocs != 0 {
		t.Errorf("a turn allocates %v times", allocs)
	}
}
