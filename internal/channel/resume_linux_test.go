package channel_test

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
)

func TestStoreSuiteAcrossResumes(t *testing.T) {
	cut, overTunnel := overSoft, overSoft
	cut.name, cut.adapter, cut.moving = "queue pairs fail", new(simnet.Profile), keepFailing
	overTunnel.name, overTunnel.adapter, overTunnel.moving = "devices go", new(simnet.Profile), removeDevices
	overTunnel.orTCP, overTunnel.noAtomics = true, true
	each(t, []path{cut, overTunnel}, func(t *testing.T, p path) {
		for _, c := range storeSuite {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				c.body(t, p)
			})
		}
	})
}

func moves(c net.Conn) int { return c.(*verbline.Conn).Stats().Moves }

// keepFailing fails the queue pair at one end now, and again within a few
// milliseconds of each resume.
func keepFailing(t testing.TB, p *pair, a, b net.Conn) (stop func()) {
	const maxFailures = 20
	ctx, cancel := context.WithCancel(t.Context())
	fail := func(count int) {
		device := p.devices[rand.N(2)]
		for _, qp := range device.QPs() {
			device.Inject(verbs.AsyncEvent{Type: verbs.QPFatal, QP: qp})
		}
		for t.Context().Err() == nil && min(moves(a), moves(b)) <= count {
			time.Sleep(100 * time.Microsecond)
		}
	}
	fail(0)
	var failing sync.WaitGroup
	failing.Go(func() {
		for count := 1; count < maxFailures; count++ {
			if time.Sleep(rand.N(3 * time.Millisecond)); ctx.Err() != nil {
				return
			}
			fail(count)
		}
	})
	t.Cleanup(failing.Wait)
	return func() {
		cancel()
		failing.Wait()
	}
}

// removeDevices moves the connection to TCP, so that all memory is registered after the move.
func removeDevices(t testing.TB, p *pair, _, _ net.Conn) (stop func()) {
	for _, device := range p.devices {
		device.Remove()
	}
	eventually(t, "the move to TCP", func() bool { return p.a.Path() == verbline.PathTCP && p.b.Path() == verbline.PathTCP })
	return func() {}
}
