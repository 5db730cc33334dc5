//go:build linux

package shm

import (
	"net/netip"
	"testing"

	"github.com/verbline/verbline/internal/link"
)

func TestTurnsSkipOneThatEndsEarly(t *testing.T) {
	hasCome := func(turn turn) bool {
		select {
		case <-turn:
			return true
		default:
			return false
		}
	}
	var q turns
	first, second, third := q.take(), q.take(), q.take()
	if q.end(second); !hasCome(first) || hasCome(third) {
		t.Error("only the first turn should have come")
	}
	if q.end(first); !hasCome(third) {
		t.Error("the third turn has not come after the others have ended")
	}
}

func TestDialsAreAcceptedInOrder(t *testing.T) {
	r := newRig(t)
	for range 20 {
		var dialed [20]link.Link
		for i := range dialed {
			var err error
			if dialed[i], _, err = r.Dial(t.Context(), netip.AddrPort{}, r.address, r.group, 0); err != nil {
				t.Fatal(err)
			}
		}
		for i, d := range dialed {
			taken := (<-r.listener.Accepted()).Link
			if taken.Info().Identity != d.Info().Identity {
				t.Errorf("dial %d was accepted out of turn", i)
			}
			link.Discard(taken)
			link.Discard(d)
		}
	}
}
