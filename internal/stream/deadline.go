package stream

import (
	"net"
	"sync"
	"time"
)

// A deadline leaves the clock to a timer, so that reads and writes only test a bit.
type deadline struct {
	mu    sync.Mutex
	at    time.Time // zero unless the timer is running
	timer *time.Timer
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.recv.setDeadline(t); err != nil {
		return err
	}
	return c.send.setDeadline(t)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.recv.setDeadline(t) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.send.setDeadline(t) }

func (h *half) setDeadline(t time.Time) error {
	d := &h.deadline
	d.mu.Lock()
	defer d.mu.Unlock()
	state := h.state.Load()
	if state&stateClosed != 0 {
		return &net.OpError{Op: "set", Net: h.conn.config.Network, Addr: h.conn.LocalAddr(), Err: net.ErrClosed}
	}
	d.stopLocked()
	if !t.IsZero() {
		left := time.Until(t)
		if left <= 0 {
			h.interrupt(stateExpired)
			return nil
		}
		d.at = t
		if d.timer == nil {
			d.timer = time.AfterFunc(left, h.expire)
		} else {
			d.timer.Reset(left)
		}
	}
	if state&stateExpired != 0 {
		h.state.And(^stateExpired)
	}
	return nil
}

// expire runs from the timer, which may have fired for an earlier deadline.
func (h *half) expire() {
	d := &h.deadline
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.at.IsZero() {
		return
	}
	if left := time.Until(d.at); left > 0 {
		d.timer.Reset(left)
		return
	}
	h.interrupt(stateExpired)
}

func (d *deadline) stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stopLocked()
}

func (d *deadline) stopLocked() {
	if !d.at.IsZero() {
		d.timer.Stop()
		d.at = time.Time{}
	}
}
