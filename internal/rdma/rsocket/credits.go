package rsocket

import "fmt"

// spareReceives is how many receives are kept for the messages that need no credit.
const spareReceives = 8

// credits counts the data messages of one direction. The sender may go on until
// count has reached limit. Both are modulo 65,536.
type credits struct {
	count, limit uint16
	most         uint16 // the first limit, which no later one leads the count by more than
}

func newCredits(first uint16) credits { return credits{limit: first, most: first} }

func (c *credits) left() uint16 { return c.limit - c.count }

// usable returns how many more data messages to send. rdma-core gives a credit
// for every receive that it has, so the last few are left for other messages.
func (c *credits) usable() int { return int(c.left()) - min(spareReceives, int(c.most)/4) }

// raise takes a new limit from the receiver.
func (c *credits) raise(limit uint16) error {
	if left := limit - c.count; left < c.left() || left > c.most {
		return fmt.Errorf("it moved the credit limit from %d to %d, after %d messages and a first limit of %d", c.limit, limit, c.count, c.most)
	}
	c.limit = limit
	return nil
}

// use counts a message that has arrived.
func (c *credits) use() error {
	if c.left() == 0 {
		return fmt.Errorf("it sent data beyond its credit limit of %d", c.limit)
	}
	c.count++
	return nil
}

// due reports whether the sender has used half of its credits.
func (c *credits) due() bool { return c.left() <= c.most/2 }

// renew gives back every credit, and returns the new limit.
func (c *credits) renew() uint16 {
	c.limit = c.count + c.most
	return c.limit
}
