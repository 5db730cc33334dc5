package watch

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A pipeSource has an event for each byte in a pipe.
type pipeSource struct {
	r, w   int
	calls  atomic.Int32
	events chan struct{}
}

func newPipe(t *testing.T) *pipeSource {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	s := &pipeSource{r: fds[0], w: fds[1], events: make(chan struct{}, 16)}
	t.Cleanup(func() { _, _ = unix.Close(s.r), unix.Close(s.w) })
	return s
}

func (s *pipeSource) Subscribe(func()) int { return s.r }

func (s *pipeSource) drain() bool {
	s.calls.Add(1)
	n, _ := unix.Read(s.r, make([]byte, 1))
	if n == 1 {
		s.events <- struct{}{}
	}
	return n == 1
}

// roundTrip raises n events and waits until they are handled.
func (s *pipeSource) roundTrip(t *testing.T, n int) {
	t.Helper()
	if _, err := unix.Write(s.w, make([]byte, n)); err != nil {
		t.Fatal(err)
	}
	for range n {
		<-s.events
	}
}

func watchPipe(t *testing.T, w *Watcher) (*pipeSource, *Entry) {
	s := newPipe(t)
	e := add(t, w, s, s.drain)
	t.Cleanup(e.Remove)
	return s, e
}

// awaitState waits until there is one watcher goroutine, in the given state.
func awaitState(t *testing.T, state string) {
	t.Helper()
	buf := make([]byte, 1<<20)
	var found [][]byte
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		found = nil
		for stack := range bytes.SplitSeq(buf[:runtime.Stack(buf, true)], []byte("\n\n")) {
			if bytes.Contains(stack, []byte("(*Watcher).run(")) {
				found = append(found, stack)
			}
		}
		if len(found) == 1 && bytes.Contains(found[0], []byte("["+state)) {
			return
		}
	}
	t.Fatalf("want one goroutine in %s, have:\n%s", state, found)
}

func TestOneGoroutineServesBothKinds(t *testing.T) {
	w := newWatcher(t)
	var memory memorySource
	served := make(chan struct{}, 1)
	add(t, w, &memory, func() bool { served <- struct{}{}; return false })
	<-served
	awaitState(t, "chan receive")

	pipes, entries := make([]*pipeSource, 100), make([]*Entry, 100)
	for i := range pipes {
		pipes[i], entries[i] = watchPipe(t, w)
	}
	awaitState(t, "IO wait")
	for _, s := range pipes {
		s.roundTrip(t, 3)
		memory.raise()
		<-served
	}
	awaitState(t, "IO wait")
	for _, e := range entries {
		e.Remove()
	}
	awaitState(t, "chan receive")
}

func TestFailedDescriptorDoesNotSpin(t *testing.T) {
	w := newWatcher(t)
	dead, _ := watchPipe(t, w)
	alive, _ := watchPipe(t, w)
	if err := unix.Close(dead.w); err != nil {
		t.Fatal(err)
	}
	dead.w = -1
	for range 100 {
		alive.roundTrip(t, 1)
	}
	awaitState(t, "IO wait")
	if n := dead.calls.Load(); n > 2 {
		t.Errorf("%d calls for one hang-up", n)
	}
}

func TestDescriptorIsServedBesideAnEndlessSource(t *testing.T) {
	w := newWatcher(t)
	s, _ := watchPipe(t, w)
	add(t, w, new(memorySource), func() bool { return true })
	for range 20 {
		s.roundTrip(t, 1)
	}
}

func TestDescriptorCanBeWatchedAgain(t *testing.T) {
	w := newWatcher(t)
	s, e := watchPipe(t, w)
	if _, err := w.Add(s, s.drain); !errors.Is(err, unix.EEXIST) {
		t.Errorf("adding it twice: %v", err)
	}
	e.Remove()
	again := add(t, w, s, s.drain)
	defer again.Remove()
	e.Remove()
	awaitState(t, "IO wait")
	s.roundTrip(t, 1)
}

func TestCloseFreesTheSet(t *testing.T) {
	count := func() int {
		fds, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(fds)
	}
	s := newPipe(t)
	count() // starts the netpoller, which has descriptors of its own
	before := count()
	w := newWatcher(t)
	add(t, w, s, s.drain)
	awaitState(t, "IO wait")
	w.Close()
	if after := count(); after != before {
		t.Errorf("%d descriptors, were %d", after, before)
	}
}
