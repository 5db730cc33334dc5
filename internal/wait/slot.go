package wait

import "sync/atomic"

// A Slot is where one waiter at a time sleeps while a SharedPoller polls for it. The
// zero value is ready.
type Slot struct {
	// ticket names the current wait. Whoever changes it to zero ends that wait,
	// and owes the waiter one answer unless it is the waiter itself.
	ticket atomic.Uint64
	issued uint64
	answer chan bool
}

func (s *Slot) take() (ticket uint64) {
	if s.answer == nil {
		s.answer = make(chan bool, 1)
	}
	s.issued++
	s.ticket.Store(s.issued)
	return s.issued
}

func (s *Slot) end(ticket uint64, hit bool) {
	if s.ticket.CompareAndSwap(ticket, 0) {
		s.answer <- hit
	}
}

// Wake ends the current wait, if there is one. Any goroutine may call it, after
// it has made the waiter's ready function true.
func (s *Slot) Wake() {
	if ticket := s.ticket.Load(); ticket != 0 {
		s.end(ticket, true)
	}
}
