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

func TestOnlySoftwareDevicesAreCheckedForPresence(t *testing.T) {
	for name, c := range map[string]struct {
		guid    uint64
		checked bool
	}{
		"software device":             {0, true},
		"Soft-RoCE on 00:15:5d:1:2:3": {0x02155dfffe010203, false},
		"adapter":                     {0xb8599f0300010203, false},
	} {
		inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
			if c.guid != 0 {
				softroce.WithState(l.b.Driver, func(s softroce.State) { s.SetGUID(c.guid) })
			}
			connect(l.a, l.b)
			before := l.a.Counters()["sent_pkts"]
			time.Sleep(time.Second)
			if n := l.a.Counters()["sent_pkts"] - before; (n > 0) != c.checked {
				t.Errorf("%s: an idle connection sent it %d packets", name, n)
			}
		})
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
