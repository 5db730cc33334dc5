package rdma

import (
	"github.com/verbline/verbline/quota"
)

const (
	// SendBuffersSize is the size of a block of send buffers.
	SendBuffersSize = 12 << 10
	// spareBlocks is how many unused blocks a pool keeps pinned.
	spareBlocks = 4
)

// A blockPool holds the spare send buffers of one tenant on one device. Only busy
// endpoints have a block, so idle ones pin less. Engine.mu guards the pool.
type blockPool struct {
	users  int // endpoints that have borrowed, and not yet ended
	blocks []*Memory
}

// BorrowSendBuffers lends the endpoint a pinned block, until ReturnSendBuffers or
// teardown. It returns nil if a limit refuses. If the pool is empty it pins a new
// block, and releases the endpoint's lock meanwhile.
func (ep *Endpoint) BorrowSendBuffers() *Memory {
	if ep.fault != nil {
		return nil
	}
	d, e := ep.device, ep.engine
	e.mu.Lock()
	if ep.pool == nil {
		if d.pools[ep.tenant] == nil {
			d.pools[ep.tenant] = new(blockPool)
		}
		ep.pool = d.pools[ep.tenant]
		ep.pool.users++
	}
	if last := len(ep.pool.blocks) - 1; last >= 0 {
		ep.block, ep.pool.blocks = ep.pool.blocks[last], ep.pool.blocks[:last]
	}
	e.mu.Unlock()
	if ep.block == nil {
		ep.tasks.Add(1)
		defer ep.tasks.Done()
		ep.Unlock()
		block := d.newBlock(ep.tenant)
		ep.Lock()
		ep.block = block
	}
	return ep.block
}

func (d *Device) newBlock(tenant *quota.Group) *Memory {
	d.pinning.Lock() // each goroutine in the driver would hold a thread
	defer d.pinning.Unlock()
	block, _ := d.newMemory(tenant, SendBuffersSize, SendBuffersSize, 0) // the session can do without
	return block
}

// ReturnSendBuffers gives the block back. No request that uses it is outstanding.
func (ep *Endpoint) ReturnSendBuffers() {
	if ep.fault != nil {
		return // teardown does it
	}
	e, block := ep.engine, ep.block
	ep.block = nil
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(ep.pool.blocks) < spareBlocks {
		ep.pool.blocks = append(ep.pool.blocks, block)
	} else {
		ep.background(block.free)
	}
}

// leavePool ends the endpoint's use of its pool, once the queue pair is
// destroyed or reset. The tenant's last endpoint frees the spare blocks.
func (ep *Endpoint) leavePool() {
	p, e := ep.pool, ep.engine
	if p == nil {
		return
	}
	ep.pool = nil
	e.mu.Lock()
	if ep.block != nil {
		p.blocks = append(p.blocks, ep.block)
	}
	keep := min(len(p.blocks), spareBlocks)
	if p.users--; p.users == 0 {
		keep = 0
		delete(ep.device.pools, ep.tenant)
	}
	surplus := p.blocks[keep:]
	p.blocks = p.blocks[:keep:keep]
	e.mu.Unlock()
	for _, block := range surplus {
		block.free()
	}
}
