package stream

import "sync/atomic"

// A Loan names one period in which a user holds a buffer, and with it one half
// of the connection. Zero names none.
type Loan uint64

// loans is a half's record of its Loans, of which it has one at a time.
type loans struct {
	issued  uint64
	current atomic.Uint64 // whoever swaps it for 0 ends the loan
	memory  *heldLink     // the link whose memory is lent, if any
}

// Lend keeps other calls out of the half after the caller's Unlock, until the
// loan ends. With inPlace the user holds the link's own memory, which then stays
// mapped even if the link is closed or replaced.
func (h *half) Lend(inPlace bool) Loan {
	h.taken = true
	if inPlace {
		h.loans.memory = h.held.Load()
		h.loans.memory.retain()
	}
	h.loans.issued++
	h.loans.current.Store(h.loans.issued)
	return Loan(h.loans.issued)
}

// Reclaim takes the half in order to end a loan, and reports false if that loan
// has ended already. The caller then calls EndLoan in place of Unlock.
func (h *half) Reclaim(loan Loan) bool {
	if loan == 0 || !h.loans.current.CompareAndSwap(uint64(loan), 0) {
		return false
	}
	h.mu.Lock()
	return true
}

// InPlace reports whether the reclaimed loan is memory of a link that is still
// in use. If so, the caller owes that link a Commit or a Release.
func (h *half) InPlace() bool { return h.loans.memory == h.held.Load() && !h.isClosed() }

// EndLoan finishes what Reclaim began, and lets other calls in.
func (h *half) EndLoan() {
	memory := h.loans.memory
	h.taken, h.loans.memory = false, nil
	h.mu.Unlock()
	h.wakeQueue()
	if memory != nil {
		memory.release()
	}
}
