package main

import (
	"container/list"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/verbline/verbline"
)

const (
	// grace is how long the store waits for an evicted entry's readers before it
	// does something else. A client that is running answers much sooner.
	grace = 20 * time.Millisecond
	// fillTime is how long a reservation is safe from eviction. Without that, two
	// clients with large values could evict each other's reservations for ever.
	fillTime = 10 * time.Second
)

// A store keeps values in one Region of a fixed size. It has one rule: an extent
// goes back to the free list only when every lease on it has ended.
type store struct {
	arena *verbline.Region

	mu       sync.Mutex
	free     freeList
	freed    chan struct{} // closed and replaced when free grows
	byKey    map[string]*entry
	reserved map[uint64]*entry
	order    list.List // of all entries, the least recently looked up first
	lastID   uint64
}

// An entry is a value, or a reservation that a client is filling.
type entry struct {
	extent
	key    string
	id     uint64
	leases map[*verbline.Channel]verbline.Lease
	place  *list.Element // in order
	safe   time.Time     // until when a reservation is not evicted
}

func newStore(arena *verbline.Region) *store {
	return &store{
		arena: arena, free: freeList{{0, int64(len(arena.Bytes()))}}, freed: make(chan struct{}),
		byKey: map[string]*entry{}, reserved: map[uint64]*entry{},
	}
}

// lookUp returns the client's lease on a value, which lasts until its eviction.
func (s *store) lookUp(client *verbline.Channel, key string) (lease verbline.Lease, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.byKey[key]
	if e == nil {
		return lease, errMiss
	}
	s.order.MoveToBack(e.place)
	lease, granted := e.leases[client]
	if !granted {
		if lease, err = client.Grant(s.arena, e.offset, e.size, verbline.ReadOnly); err == nil {
			e.leases[client] = lease
		}
	}
	return lease, err
}

// reserve evicts until a value fits, and lets the client write it.
func (s *store) reserve(ctx context.Context, client *verbline.Channel, key string, size int64) (uint64, verbline.Lease, error) {
	if most := min(maxValue, len(s.arena.Bytes())); size < 1 || size > int64(most) {
		return 0, verbline.Lease{}, fmt.Errorf("a value must have from 1 to %d bytes, not %d", most, size)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	room, found := s.free.take(size)
	for ; !found; room, found = s.free.take(size) {
		s.evictOldest()
		if s.await(ctx, s.freed); ctx.Err() != nil {
			return 0, verbline.Lease{}, fmt.Errorf("waiting for room: %w", ctx.Err())
		}
	}
	lease, err := client.Grant(s.arena, room.offset, size, verbline.ReadWrite)
	if err != nil {
		s.free.give(room)
		return 0, lease, err
	}
	s.lastID++
	e := &entry{extent: room, key: key, id: s.lastID, leases: map[*verbline.Channel]verbline.Lease{client: lease}}
	s.reserved[e.id], e.place, e.safe = e, s.order.PushBack(e), time.Now().Add(fillTime)
	return e.id, lease, nil
}

// commit publishes a reservation, once its writer can no longer change it.
func (s *store) commit(ctx context.Context, client *verbline.Channel, id uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.reserved[id]
	if e == nil {
		return errEvicted
	}
	lease, own := e.leases[client]
	if !own {
		return fmt.Errorf("reservation %d is another client's", id)
	}
	s.mu.Unlock()
	err := lease.End(ctx)
	s.mu.Lock()
	if err != nil {
		return err
	}
	if s.reserved[id] == nil {
		return errEvicted
	}
	delete(s.reserved, id)
	delete(e.leases, client)
	old := s.byKey[e.key]
	if s.byKey[e.key] = e; old != nil {
		s.await(ctx, s.evict(old)) // so that running clients stop seeing the old value
	}
	return nil
}

// evictOldest passes over the reservations that are still being filled.
func (s *store) evictOldest() {
	for place := s.order.Front(); place != nil; place = place.Next() {
		if e := place.Value.(*entry); s.reserved[e.id] == nil || time.Now().After(e.safe) {
			s.evict(e)
			return
		}
	}
}

// evict removes an entry, and returns a channel that is closed when its room is
// free. A paused client delays that, but holds up nothing else.
func (s *store) evict(e *entry) <-chan struct{} {
	s.order.Remove(e.place)
	delete(s.reserved, e.id)
	if s.byKey[e.key] == e {
		delete(s.byKey, e.key)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		now, cancel := context.WithCancel(context.Background())
		cancel()
		for _, ctx := range []context.Context{now, context.Background()} { // start every end, then wait
			for _, lease := range e.leases {
				_ = lease.End(ctx) // the only error is the context's
			}
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.free.give(e.extent)
		close(s.freed)
		s.freed = make(chan struct{})
	}()
	return done
}

// await waits for an event without the lock, for at most the grace period.
func (s *store) await(ctx context.Context, event <-chan struct{}) {
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-event:
	case <-time.After(grace):
	case <-ctx.Done():
	}
}

// forget drops the leases of a client whose Channel has closed. An entry that the
// client may still be touching is evicted, and so are its reservations.
func (s *store) forget(client *verbline.Channel) {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for place := s.order.Front(); place != nil; {
		e := place.Value.(*entry)
		place = place.Next()
		if lease, held := e.leases[client]; held && (s.reserved[e.id] != nil || lease.End(now) != nil) {
			s.evict(e)
		} else {
			delete(e.leases, client)
		}
	}
}
