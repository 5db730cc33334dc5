//go:build kernel

package kernel

import (
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// The rates are logged for docs/performance.md, and are an emulator's.
func TestKernelCallsUnderLoss(t *testing.T) {
	role := echoRole(t)
	guest.RequireRoCE(t, "iWARP leaves loss to TCP")
	peer := guest.Peer(t)
	address := at(peer.Addr, startEcho(t, peer, role, anyPort(peer.Addr)))
	calls := 600
	if guest.Long() {
		calls = 5000
	}
	for _, path := range []verbline.Path{verbline.PathRDMA, verbline.PathTCP} {
		conn := dial(t, verbline.Dialer{Node: open(t, []verbline.Path{path})}, address, path)
		here, there := guest.Local(t).Netem(t, "loss 1%"), peer.Netem(t, "loss 1%")
		request, reply := conntest.Pattern(1, 64), make([]byte, 64)
		began, done := time.Now(), 0
		for ; done < calls; done++ {
			check(t, conntest.Call(conn, request, reply))
		}
		took, dropped := time.Since(began), here.Dropped(t)+there.Dropped(t)
		if t.Logf("%v: %.0f calls/s, with %d packets lost", path, float64(done)/took.Seconds(), dropped); dropped == 0 {
			t.Error("loss went untested")
		}
		here.Remove(t)
		there.Remove(t)
	}
}
