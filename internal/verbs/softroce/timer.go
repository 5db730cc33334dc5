package softroce

import "time"

// A timer calls expired, under the driver's lock, once its deadline has passed.
// Postponing or clearing it leaves the runtime's timer alone, so either may be
// done for every packet.
type timer struct {
	d        *Driver
	expired  func()
	runtime  *time.Timer
	deadline time.Time // zero when clear
	wakes    time.Time // when the runtime timer fires; zero when it is idle
}

func (t *timer) isSet() bool { return !t.deadline.IsZero() }

func (t *timer) set(after time.Duration) {
	t.deadline = t.d.now().Add(after)
	if !t.wakes.IsZero() && !t.wakes.After(t.deadline) {
		return
	}
	t.wakes = t.deadline
	if t.runtime == nil {
		t.runtime = time.AfterFunc(after, t.wake)
	} else {
		t.runtime.Reset(after)
	}
}

func (t *timer) clear() { t.deadline = time.Time{} }

// stop is clear that also stops the runtime timer, which would keep the owner alive.
func (t *timer) stop() {
	t.deadline, t.wakes = time.Time{}, time.Time{}
	if t.runtime != nil {
		t.runtime.Stop()
	}
}

func (t *timer) wake() {
	t.d.mu.Lock()
	defer t.d.unlock()
	t.wakes = time.Time{}
	if !t.isSet() || t.d.closed {
		return
	}
	if left := t.deadline.Sub(t.d.now()); left > 0 {
		t.set(left)
		return
	}
	t.clear()
	t.expired()
}

// timeout decodes the five bits in which InfiniBand gives a time.
func timeout(code uint8) time.Duration { return 4096 << code }

// rnrDelay decodes an RNR timer. From code 2 up, the times run 20, 30, 40,
// 60, 80 µs and so on, and code 0 stands for 32.
func rnrDelay(code uint8) time.Duration {
	switch code {
	case 0:
		code = 32
	case 1:
		return 10 * time.Microsecond
	}
	return time.Duration(2+code&1) * 10 * time.Microsecond << (code/2 - 1)
}
