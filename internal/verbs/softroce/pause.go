package softroce

import "time"

// pauseAfter is how long a device with nothing open keeps its goroutine, which a
// program's check for leaked goroutines would find.
const pauseAfter = time.Second

// A pauser is a Carrier whose Serve can be stopped for a while. The socket is one.
type pauser interface {
	pause()
	resume() (stopped bool)
}

// opened counts a device handle or CM channel that has been opened, or with -1 closed.
func (d *Driver) opened(n int) {
	if d.pauser == nil || d.closed {
		return
	}
	if d.handles += n; d.handles == 0 {
		d.unused.set(pauseAfter)
		return
	}
	if d.unused.stop(); d.pauser.resume() {
		d.served.Go(func() { d.carrier.Serve(d.receive) })
	}
}
