package softroce

import (
	"net/netip"
	"testing"
)

const MaxSegments = maxSegments

var CanPopulate = canPopulate

func TestSmallPacketsJoinOnlyInLargeBatches(t *testing.T) {
	b := new(sendBatch)
	b.init(new(socket), -1, true)
	for i := range loneRuns + maxSegments {
		if _, id := b.reserve(netip.IPv6Loopback(), 0, 32); int(id) != max(0, i-loneRuns) {
			t.Fatalf("packet %d is number %d of its run", i, id)
		}
	}
}
