package rdma

import (
	"slices"

	"github.com/verbline/verbline/internal/verbs"
)

// A readOrder puts the completions of a send queue back in order. Sessions take a
// completion to mean that every earlier request has ended too. Soft-iWARP breaks
// that rule: it completes a SEND or WRITE once it has left, even if an earlier READ
// still waits for its data (siw_qp_sq_process in Linux). READs end in their own order.
type readOrder struct {
	reads  []uint32 // the sequence numbers of the READs that are under way, oldest first
	newest uint32   // of the requests that have completed
}

// posted notes the READs in a batch. Each must be signaled.
func (o *readOrder) posted(batch []verbs.SendRequest) {
	for i := range batch {
		if batch[i].Opcode == verbs.Read {
			o.reads = append(o.reads, uint32(batch[i].ID))
		}
	}
}

// completed takes a completion, and returns the request up to which all have ended.
func (o *readOrder) completed(sequence uint32) (through uint32) {
	if len(o.reads) > 0 && o.reads[0] == sequence {
		o.reads = slices.Delete(o.reads, 0, 1)
	}
	if int32(sequence-o.newest) > 0 {
		o.newest = sequence
	}
	if len(o.reads) > 0 && int32(o.newest-o.reads[0]) >= 0 {
		return o.reads[0] - 1
	}
	return o.newest
}
