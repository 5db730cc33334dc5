package stream

import "sync"

// hooks are functions that wait for one event.
type hooks struct {
	mu      sync.Mutex
	passed  bool
	waiting []func()
}

// add has f called by run, or calls it now if run has been called.
func (h *hooks) add(f func()) {
	h.mu.Lock()
	passed := h.passed
	if !passed {
		h.waiting = append(h.waiting, f)
	}
	h.mu.Unlock()
	if passed {
		f()
	}
}

func (h *hooks) run() {
	h.mu.Lock()
	waiting := h.waiting
	h.passed, h.waiting = true, nil
	h.mu.Unlock()
	for _, f := range waiting {
		f()
	}
}
