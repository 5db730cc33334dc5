package watch

// run gives every source that is due one turn in each round.
func (w *Watcher) run() {
	defer close(w.done)
	var round []*Entry
	for {
		w.gather()

		w.mu.Lock()
		if w.closed {
			w.mu.Unlock()
			return
		}
		round, w.due = w.due, round[:0]
		for _, e := range round {
			e.due = false
		}
		w.mu.Unlock()

		for _, e := range round {
			if e.serve() {
				w.mu.Lock()
				w.schedule(e)
				w.mu.Unlock()
			}
		}
		clear(round)
	}
}

func (e *Entry) serve() (more bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.drain != nil && e.drain()
}

// gather schedules the descriptors that have news, and first sleeps if no
// source is due. Without descriptors it sleeps on a channel, which
// testing/synctest recognises as idle where the netpoller is not.
func (w *Watcher) gather() {
	w.mu.Lock()
	idle := len(w.due) == 0 && !w.closed
	if len(w.byToken) == 0 {
		w.mu.Unlock()
		if idle {
			<-w.wake
		}
		return
	}
	set := w.set
	set.Resume()
	w.inSet = idle
	w.mu.Unlock()

	tokens := set.Collect(idle)

	w.mu.Lock()
	defer w.mu.Unlock()
	w.inSet = false
	for _, token := range tokens {
		if e := w.byToken[token]; e != nil {
			w.schedule(e)
		}
	}
}

// schedule gives e a turn in the next round. The caller holds mu.
func (w *Watcher) schedule(e *Entry) {
	if !e.due {
		e.due = true
		w.due = append(w.due, e)
	}
}

// wakeUp ends the goroutine's sleep, wherever that is. The caller holds mu.
func (w *Watcher) wakeUp() {
	if w.inSet {
		w.inSet = false
		w.set.Interrupt()
		return
	}
	w.wake.Notify()
}
