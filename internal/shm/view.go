//go:build linux

package shm

import (
	"fmt"
	"os"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
)

// The reader maps a grown ring when it gets there, and unmaps it when it leaves.
// If the process cannot afford that, the reader maps about viewSize bytes at a time,
// which hold the longest record. That is slow, but the bytes have been delivered
// and must stay readable.
const viewSize = 80 << 10

// ringOffset returns the cursor's place in the whole ring.
func (r *receiver) ringOffset() int { return int(r.position-r.start) & (ringSize(r.tier) - 1) }

// leaveRing passes the last record of a ring, and goes to the start of another.
func (c *conn) leaveRing(tier int) {
	r := &c.recv
	if r.view != nil && !r.partial && c.down.Load() {
		_ = pool.Discard(r.view) // the writer is no longer there to do it
	}
	c.dropView()
	r.position += recordAlign
	r.tier, r.start, r.partial = tier, r.position, tier > 0
}

// dropView unmaps the reader's view. The cursor then rests in the small ring, where a stray look is harmless.
func (c *conn) dropView() {
	r := &c.recv
	if r.view != nil {
		c.poller.Forget() // or a scan that is under way could read the view after it is unmapped
		pool.Unmap(r.view)
	}
	r.ring, r.offset, r.view, r.unread = r.small, 0, nil, nil
}

// inView reports whether the cursor's place is mapped, with room for any record after it.
func (r *receiver) inView() bool {
	offset := r.ringOffset()
	return r.view != nil && offset >= r.viewAt && min(offset+recordSize(maxPayload), ringSize(r.tier)) <= r.viewAt+len(r.view)
}

// moveView points the cursor at its place in a ring that is not mapped whole.
func (c *conn) moveView() error {
	r := &c.recv
	if !r.inView() {
		c.dropView()
		size, page := ringSize(r.tier), os.Getpagesize()
		view := func(from, length int) (err error) {
			r.view, err = c.segment.View(ringOffset(r.tier, r.index)+from, length)
			r.viewAt = from
			return err
		}
		if sys.Spend(sys.Cost{AddressSpace: int64(size), Mappings: 1}, func() error { return view(0, size) }) != nil {
			from := r.ringOffset() / page * page
			if err := view(from, min((viewSize/page+2)*page, size-from)); err != nil {
				return fmt.Errorf("cannot map the peer's data; check ulimit -v and vm.max_map_count: %w", err)
			}
		}
		r.ring, r.partial = r.view, len(r.view) < size
		restart(&r.follower, idleAfter, c.followWriter)
	}
	r.offset = r.ringOffset() - r.viewAt
	return nil
}
