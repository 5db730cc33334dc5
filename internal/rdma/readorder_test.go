package rdma

import (
	"math"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

func TestCompletionDoesNotEndAnEarlierRead(t *testing.T) {
	for _, first := range []uint32{0, math.MaxUint32 - 2} {
		order := readOrder{newest: first}
		var batch []verbs.SendRequest
		for i, opcode := range []verbs.Opcode{verbs.Send, verbs.Read, verbs.Write, verbs.Read, verbs.Send, verbs.Send} {
			batch = append(batch, verbs.SendRequest{ID: uint64(first + uint32(i)), Opcode: opcode})
		}
		order.posted(batch)
		for _, step := range []struct{ completes, through uint32 }{{0, 0}, {2, 0}, {4, 0}, {1, 2}, {3, 4}, {5, 5}} {
			if got := order.completed(first+step.completes) - first; got != step.through {
				t.Errorf("from %d: request %d ends those through %d, want %d", first, step.completes, got, step.through)
			}
		}
	}
}
