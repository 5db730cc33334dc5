package softroce

import (
	"os"

	"github.com/verbline/verbline/internal/verbs"
)

// A cm is a channel on which IDs report.
type cm struct {
	d      *Driver
	events eventQueue[verbs.CMEvent]
	closed bool
}

func (c *cm) queue(event verbs.CMEvent) {
	c.d.hooks.Event(&event)
	c.events.add(event)
}

func (c *cm) Subscribe(ready func()) int {
	c.d.mu.Lock()
	defer c.d.mu.Unlock()
	c.events.ready = ready
	return -1
}

func (c *cm) CreateID() (verbs.ID, error) {
	c.d.mu.Lock()
	defer c.d.mu.Unlock()
	if c.closed {
		return nil, os.ErrClosed
	}
	id, err := c.newID()
	if err != nil {
		return nil, err
	}
	return id, nil
}

func (c *cm) newID() (*cmID, error) {
	d := c.d
	if err := d.hooks.Allocate(Object{Kind: ID}); err != nil {
		return nil, err
	}
	id := &cmID{d: d, cm: c, tos: d.profile.DefaultTOS, ackTimeout: defaultAckTimeout}
	id.timer = timer{d: d, expired: id.resend}
	id.number = unusedKey(d, d.agent.ids, 1<<32-1)
	d.agent.ids[id.number] = id
	return id, nil
}

func (c *cm) NextEvent() (verbs.CMEvent, bool, error) {
	c.d.mu.Lock()
	defer c.d.mu.Unlock()
	if c.closed {
		return verbs.CMEvent{}, false, os.ErrClosed
	}
	for c.events.len() > 0 {
		event := c.events.pop()
		id := event.ID.(*cmID)
		if id.state == idClosed {
			continue
		}
		if event.Type == verbs.ConnectRequest {
			id.listener.unclaimed--
			id.listener = nil
		}
		return event, true, nil
	}
	return verbs.CMEvent{}, false, nil
}

// Close also closes the IDs that are left, as the kernel does.
func (c *cm) Close() error {
	c.d.mu.Lock()
	defer c.d.unlock()
	if c.closed {
		return os.ErrClosed
	}
	c.closed = true
	for _, id := range c.d.agent.ids {
		if id.cm == c {
			id.close()
		}
	}
	c.events.truncate(0)
	c.d.hooks.Release(Object{Kind: CM})
	c.d.opened(-1)
	return nil
}
