// Package watch serves any number of event sources from one goroutine, which
// sleeps while none has an event.
package watch

import (
	"errors"
	"fmt"
	"sync"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
)

// ErrClosed is the error of Add after Close.
var ErrClosed = errors.New("the event watcher is closed")

// A Watcher calls each source's drain function when it may have events. The
// zero value is ready; the goroutine starts with the first Add.
type Watcher struct {
	mu      sync.Mutex // never held while calling a source or a drain function
	due     []*Entry   // in the order of their turns
	byToken map[int32]*Entry
	token   int32      // the last one given to a descriptor
	set     *sys.Epoll // nil until a source has a descriptor
	inSet   bool       // the goroutine is parked in set, and not on wake
	wake    wait.Signal
	done    chan struct{} // closed when the goroutine has returned
	closed  bool
}

// An Entry is a source that is being watched.
type Entry struct {
	watcher *Watcher

	// Guarded by Watcher.mu.
	fd    int
	token int32 // 0 unless fd is in the set
	due   bool

	mu    sync.Mutex  // held during drain
	drain func() bool // nil once removed
}

// Add watches source. The watcher calls drain once at the start, perhaps before
// Add returns, and then whenever an event may have arrived.
//
// drain handles one event, or a few, without blocking, and reports whether more
// may wait. If so it is called again after the other sources have had a turn.
// It reports false when the source is empty or has failed, and is then left
// alone until something new happens, even if the descriptor stays readable.
func (w *Watcher) Add(source verbs.Source, drain func() (more bool)) (*Entry, error) {
	e := &Entry{watcher: w}
	fd := source.Subscribe(e.ready)

	// No turn may start between a failure below and its return.
	e.mu.Lock()
	defer e.mu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, ErrClosed
	}
	if fd >= 0 {
		if err := w.addDescriptor(e, fd); err != nil {
			return nil, fmt.Errorf("watch event descriptor %d: %w", fd, err)
		}
	}
	e.drain = drain
	if w.done == nil {
		w.wake, w.done = wait.NewSignal(), make(chan struct{})
		go w.run()
	}
	w.schedule(e)
	w.wakeUp()
	return e, nil
}

// addDescriptor puts a descriptor in the set. Its events carry a token and not its
// number, which another source may have by the time they are read.
func (w *Watcher) addDescriptor(e *Entry, fd int) error {
	if w.set == nil {
		set, err := sys.NewEpoll()
		if err != nil {
			return err
		}
		w.set, w.byToken = set, map[int32]*Entry{}
	}
	for w.token++; w.token == 0 || w.byToken[w.token] != nil; {
		w.token++
	}
	if err := w.set.Add(fd, w.token, sys.Input); err != nil {
		return err
	}
	e.fd, e.token = fd, w.token
	w.byToken[e.token] = e
	return nil
}

// ready is what a source without a descriptor calls.
func (e *Entry) ready() {
	w := e.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed {
		w.schedule(e)
		w.wakeUp()
	}
}

// Remove stops watching, and comes before the source is closed. It waits for
// a call of drain that is under way, and none follows. So the entry's own drain
// must not call it, nor may the caller hold a lock that drain takes. It may be
// called again, and after Close.
func (e *Entry) Remove() {
	w := e.watcher
	w.mu.Lock()
	if e.token != 0 && !w.closed {
		w.set.Remove(e.fd)
		delete(w.byToken, e.token)
		e.token = 0
		if len(w.byToken) == 0 {
			w.wakeUp()
		}
	}
	w.mu.Unlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	e.drain = nil
}

// Close stops the goroutine and waits for it, so no drain function may call it.
func (w *Watcher) Close() {
	w.mu.Lock()
	w.closed = true
	w.wakeUp()
	done := w.done
	w.mu.Unlock()
	if done != nil {
		<-done
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.set != nil {
		w.set.Close()
	}
	w.set, w.byToken, w.due = nil, nil, nil
}
