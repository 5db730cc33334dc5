package rdma

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wait"
)

// Operations go out in pieces, and only so many at once, so that frames and
// keepalives never wait behind a gigabyte.
const (
	operationPiece = 256 << 10
	operationBytes = 2 << 20
)

// operations is the queue of accesses to the peer's memory.
type operations struct {
	waiting []*link.Operation // from first on, not yet posted in full
	first   int
	offset  uint32 // of the next piece of waiting[first]
	confirm bool   // its pieces are posted, and only the READ that proves their arrival is left

	posted, bytes int // pieces on the send queue, and their size
	fetches       int // READs and atomics there, keepalives included
	depth         int // the most fetches that both devices allow
}

// Domain implements link.Fabric.
func (c *conn) Domain() link.Domain { return c.device }

// Spin implements link.Fabric.
func (c *conn) Spin(waiter *wait.Waiter, ready func() bool) bool { return c.slot.Spin(waiter, ready) }

// Park implements link.Fabric.
func (c *conn) Park() { c.slot.Park() }

// Unpark implements link.Fabric.
func (c *conn) Unpark() { c.slot.Unpark() }

// Start implements link.Fabric.
func (c *conn) Start(op *link.Operation) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if err := c.checkOperation(op); err != nil {
		return err
	}
	o := &c.remote
	if len(o.waiting) == cap(o.waiting) && o.first >= len(o.waiting)/2 {
		n := copy(o.waiting, o.waiting[o.first:])
		clear(o.waiting[n:])
		o.waiting, o.first = o.waiting[:n], 0
	}
	o.waiting = append(o.waiting, op)
	c.transmit()
	return nil
}

func (c *conn) checkOperation(op *link.Operation) error {
	local, _ := op.Local.(*registration)
	atomic := op.Verb == link.FetchAdd || op.Verb == link.CompareSwap
	length := uint64(op.Length)
	if atomic {
		length = 8
	}
	switch {
	case op.Verb != link.Read && op.Verb != link.Write && !atomic:
		return fmt.Errorf("unknown remote operation %d", op.Verb)
	case atomic && !c.device.Atomics():
		return fmt.Errorf("%s has no atomic operations: %w", c.route.Device, errors.ErrUnsupported)
	case local == nil || local.device != c.device || local.revoked.Load():
		return fmt.Errorf("the local memory is not registered with %s", c.route.Device)
	case op.LocalOffset > uint64(len(local.mem)) || length > uint64(len(local.mem))-op.LocalOffset:
		return fmt.Errorf("%d bytes at %d lie outside the %d that are registered", length, op.LocalOffset, len(local.mem))
	case op.Verb != link.Write && local.access&verbs.LocalWrite == 0:
		return errors.New("the local memory is not registered as a destination")
	}
	return nil
}

func (c *conn) queueOperations() {
	o := &c.remote
	for o.first < len(o.waiting) && !c.tx.closing {
		op := o.waiting[o.first]
		fetch := op.Verb != link.Write || o.confirm
		// The stream keeps half of the queue, and a keepalive its turn.
		if o.posted >= max(1, c.queue.depth/2-1) || o.bytes >= operationBytes || !c.queue.allows(1, false) ||
			fetch && (o.fetches >= o.depth || c.liveness.probeDue) {
			return
		}
		r := request{kind: requestRemote, op: op, length: 8, last: true}
		work := verbs.SendRequest{
			RemoteAddr: op.Remote.Addr + op.RemoteOffset + uint64(o.offset),
			RKey:       op.Remote.RKey,
			CompareAdd: op.Operand,
			Swap:       op.Swap,
		}
		switch op.Verb {
		case link.FetchAdd:
			work.Opcode = verbs.FetchAdd
		case link.CompareSwap:
			work.Opcode = verbs.CompareSwap
		case link.Read, link.Write:
			r.length = min(op.Length-o.offset, uint32(min(operationPiece, c.device.maxMessage)))
			r.last = o.offset+r.length == op.Length
			if fetch {
				work.Opcode = verbs.Read
			} else if work.Opcode = verbs.Write; r.length > 0 && int(r.length) <= c.inline {
				work.Flags = verbs.Inline
			}
		}
		work.Local = op.Local.(*registration).buffer(int(op.LocalOffset)+int(o.offset), int(r.length))
		if o.confirm {
			work, o.confirm = c.beaconRead(), false
		} else if r.last && !fetch && c.device.iwarp() {
			r.last, o.confirm = false, true // a WRITE completes there when it has left
		}
		if fetch {
			r.kind = requestFetch
			o.fetches++
		}
		o.posted, o.bytes, o.offset = o.posted+1, o.bytes+int(r.length), o.offset+r.length
		if r.last {
			o.waiting[o.first] = nil
			o.first, o.offset = o.first+1, 0
		}
		c.queueRequest(r, true, work)
	}
}

// operated accounts for a piece that has completed.
func (c *conn) operated(r request) {
	o := &c.remote
	o.posted, o.bytes = o.posted-1, o.bytes-int(r.length)
	if r.kind == requestFetch {
		o.fetches--
	}
	if r.kind == requestFetch || !c.device.iwarp() {
		c.liveness.silent = 0
	}
	if r.last {
		r.op.Done(nil)
	}
}

// failOperations ends every operation that is left, in order. The queue pair is
// destroyed, so the device no longer touches their memory.
func (c *conn) failOperations() {
	err := c.usable()
	for c.queue.head != c.queue.tail {
		if r := c.queue.pop(); r.op != nil && r.last {
			r.op.Done(err)
		}
	}
	for _, op := range c.remote.waiting[c.remote.first:] {
		op.Done(err)
	}
	c.remote = operations{}
}
