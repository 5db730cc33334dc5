package softroce_test

import (
	"errors"
	"net/netip"
	"runtime/pprof"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

func TestIdleConnectionsEndWithTheirPeer(t *testing.T) {
	for _, restart := range []bool{false, true} {
		a, dead := socketHost(t), socketHost(t)
		const count = 3
		for range count {
			connect(a, dead)
		}
		if dead.Close(); restart {
			newHost(t, must(simnet.OnSocket(dead.Addr(), simnet.Profile{})))
		}
		for range count {
			a.event(verbs.Disconnected)
		}
	}
}

func TestUnusedDeviceHasNoGoroutineAndKeepsItsPort(t *testing.T) {
	serving := func() int {
		var stacks strings.Builder
		check(pprof.Lookup("goroutine").WriteTo(&stacks, 2))
		return strings.Count(stacks.String(), "(*socket).Serve")
	}
	before := serving()
	await := func(want int) {
		for limit := time.Now().Add(time.Minute); serving() != want; time.Sleep(5 * time.Millisecond) {
			if time.Now().After(limit) {
				t.Fatalf("%d goroutines serve sockets, want %d", serving(), want)
			}
		}
	}
	a, d := socketHost(t), must(simnet.OnSocket(loopbackAddr(), simnet.Profile{}))
	defer d.Close()
	inUse := must(d.OpenCM())
	await(before + 2)
	check(inUse.Close())
	await(before + 1)
	if _, err := softroce.New(d.Addr()); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second device on the address gives %v", err)
	}
	a.dial(netip.AddrPortFrom(d.Addr(), 1))
	a.event(verbs.Rejected)

	b := newHost(t, d)
	dialed, accepted := connect(a, b)
	exchange(t, a, b, dialed.qp, accepted.qp)
}
