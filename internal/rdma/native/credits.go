package native

import "fmt"

const (
	receiveDepth = 11 // so that an idle connection pins three pages
	minDepth     = 4  // the fewest receives with which the rules below cannot deadlock
)

// credits counts receive buffers. Every frame spends one of the peer's. They
// come back as soon as the frame is dispatched, whether or not anybody reads:
// a slow reader holds back the window, and not the credits.
//
// Data leaves two credits, and other frames one. The last is only for a frame
// that returns half of this side's buffers, so a side with none has always
// given the other the means to answer.
type credits struct {
	have, most int // the peer's buffers: free, and in all
	depth      int // this side's buffers
	used       int // filled, and not yet posted again
	owed       int // posted again, and not yet reported
}

func (c *credits) allowData() bool { return c.have > 2 }

func (c *credits) allowOther() bool { return c.have > 1 || c.have == 1 && c.due() }

// due reports whether enough is owed to send a frame for that alone.
func (c *credits) due() bool { return c.owed >= c.depth/2 }

// spend takes a credit for a frame, and returns those that the frame reports.
func (c *credits) spend() uint8 {
	owed := c.owed
	c.have, c.owed = c.have-1, 0
	return uint8(owed)
}

// receive accounts for a frame that returns n credits.
func (c *credits) receive(n uint8) error {
	if c.have+int(n) > c.most {
		return fmt.Errorf("it returned %d credits and held %d", n, c.most-c.have)
	}
	if c.used+c.owed >= c.depth {
		return fmt.Errorf("it sent a frame with none of its %d credits left", c.depth)
	}
	c.have += int(n)
	c.used++
	return nil
}

// repost returns how many buffers to post now. They go in batches, so that most
// frames cost no call of the driver.
func (c *credits) repost() int {
	n := c.used
	if n < (c.depth+1)/3 {
		return 0
	}
	c.used, c.owed = 0, c.owed+n
	return n
}
