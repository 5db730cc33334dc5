package verbline

import (
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/rdma/tunnel"
	"github.com/verbline/verbline/internal/report"
)

// feedSize is how many events a Feed holds for a slow receiver.
const feedSize = 256

// A Feed delivers a Node's events to one receiver. A slow receiver never blocks the
// Node: once 256 events are waiting, the Feed drops new ones and counts them.
type Feed struct {
	// C delivers the events. It is closed when the Feed or its Node is closed.
	C <-chan Event

	events  chan Event
	hub     *hub
	dropped atomic.Uint64
}

// Events returns a new Feed, which delivers the Node's events from now on. Close it
// after use.
func (n *Node) Events() *Feed { return n.events.subscribe() }

// Dropped returns how many events the Feed had no room for.
func (f *Feed) Dropped() uint64 { return f.dropped.Load() }

// Close ends the Feed. Events that are waiting can still be received.
func (f *Feed) Close() {
	f.hub.mu.Lock()
	defer f.hub.mu.Unlock()
	f.hub.end(f)
}

// A hub counts events and hands them to the feeds.
type hub struct {
	mu      sync.Mutex
	feeds   map[*Feed]struct{}
	counts  map[EventKind]uint64
	dropped uint64
	closed  bool
	logging sync.WaitGroup
}

func (h *hub) subscribe() *Feed {
	events := make(chan Event, feedSize)
	f := &Feed{C: events, events: events, hub: h}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.feeds == nil {
		h.feeds = map[*Feed]struct{}{}
	}
	h.feeds[f] = struct{}{}
	if h.closed {
		h.end(f)
	}
	return f
}

// end needs mu.
func (h *hub) end(f *Feed) {
	if _, open := h.feeds[f]; open {
		delete(h.feeds, f)
		close(f.events)
	}
}

// logTo gives the logger a feed, since a handler is user code and may block.
func (h *hub) logTo(logger *slog.Logger) {
	if logger == nil {
		return
	}
	f := h.subscribe()
	h.logging.Go(func() {
		for e := range f.C {
			e.log(logger)
		}
	})
}

func (h *hub) publish(e Event) {
	e.Time = time.Now()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.counts == nil {
		h.counts = map[EventKind]uint64{}
	}
	h.counts[e.Kind]++
	for f := range h.feeds {
		select {
		case f.events <- e:
		default:
			f.dropped.Add(1)
			h.dropped++
		}
	}
}

func (h *hub) reporter(path Path) report.Reporter {
	return func(from report.Event) {
		e := Event{
			Kind: EventKind(from.Kind), Path: path, Device: from.Device, Port: int(from.Port),
			Addr: from.Addr, Detail: from.Detail, Err: from.Err,
		}
		if e.Err != nil && (e.Kind == EventRefused || e.Kind == EventListenerDown) {
			e.Reason = Reason(report.ReasonOf(e.Err))
		}
		if e.Device == tunnel.Device {
			e.Path, e.Port = PathTCP, 0
		}
		h.publish(e)
	}
}

func (h *hub) totals() (counts map[EventKind]uint64, dropped uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.counts), h.dropped
}

func (h *hub) close() {
	h.mu.Lock()
	h.closed = true
	for f := range h.feeds {
		h.end(f)
	}
	h.mu.Unlock()
	h.logging.Wait()
}
