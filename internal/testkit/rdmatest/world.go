package rdmatest

import (
	"cmp"
	"net"
	"net/netip"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/wait"
)

// A Host is a node on the software device.
type Host struct {
	*Node
	Driver *simnet.Device
}

// NewHost returns a host whose device must hold nothing when the test ends.
func NewHost(t testing.TB, driver *simnet.Device, tune ...func(*rdma.Config)) Host {
	t.Cleanup(func() {
		if live := driver.Live(); live != (simnet.Objects{}) {
			t.Errorf("%v: still open after Close: %+v", driver.Addr(), live)
		}
	})
	return Host{NewNode(t, driver, driver.Addr(), tune...), driver}
}

// A World is a client and a listening server on a network in memory.
type World struct {
	t              *testing.T
	Network        *simnet.Network
	Client, Server Host
	Listener       *rdma.Listener
	Options        Options
	hosts          byte
}

// Options describe a World. Tune changes the settings of both hosts.
type Options struct {
	Client, Server simnet.Profile
	Tune           func(*rdma.Config)
}

// Both gives both hosts one profile.
func Both(p simnet.Profile) Options { return Options{Client: p, Server: p} }

// NewWorld returns a world on the real clock.
func NewWorld(t *testing.T, o Options) *World {
	w := &World{t: t, Options: o, Network: simnet.NewNetwork(1)}
	t.Cleanup(w.Network.Close)
	if o.Tune == nil {
		o.Tune = func(*rdma.Config) {}
	}
	w.Client, w.Server = w.AddHost(o.Client, o.Tune), w.AddHost(o.Server, o.Tune)
	w.Listener = w.Server.ListenAnywhere(t)
	return w
}

var simulating atomic.Bool

// Simulate runs test on a clock that jumps whenever everything waits.
func Simulate(t *testing.T, o Options, test func(*testing.T, *World)) {
	t.Helper()
	// Spinning is wasted on a clock that stands still meanwhile.
	wait.SetCPUQuota(1)
	simulating.Store(true)
	defer simulating.Store(false)
	defer wait.SetCPUQuota(float64(runtime.NumCPU()))
	synctest.Test(t, func(t *testing.T) {
		// A hang would otherwise tick on for ever.
		watchdog := time.AfterFunc(6*time.Hour, func() { panic(t.Name() + " hangs") })
		t.Cleanup(func() { watchdog.Stop() })
		test(t, NewWorld(t, o))
	})
}

// AddHost attaches one more host to the network.
func (w *World) AddHost(profile simnet.Profile, tune ...func(*rdma.Config)) Host {
	w.hosts++
	driver, err := w.Network.Attach(netip.AddrFrom4([4]byte{192, 0, 2, w.hosts}), profile)
	Check(w.t, err)
	return NewHost(w.t, driver, tune...)
}

// Pair connects the client to the server.
func (w *World) Pair() (dialed, accepted End) {
	w.t.Helper()
	return w.Client.MustDial(w.t, w.Listener.Addr()), Accept(w.t, w.Listener)
}

// Pass lets simulated time go by, and everything come to rest.
func Pass(d time.Duration) {
	time.Sleep(cmp.Or(d, 10*time.Millisecond))
	synctest.Wait()
}

// Goroutines counts the goroutines of the running simulation. runtime.NumGoroutine would
// also count those outside it, and those that have ended but are not yet recycled.
func Goroutines(t *testing.T) int {
	t.Helper()
	var stacks strings.Builder
	Check(t, pprof.Lookup("goroutine").WriteTo(&stacks, 2))
	n := strings.Count(stacks.String(), ", synctest bubble ")
	if n == 0 {
		t.Fatal("no stack is marked as part of a simulation")
	}
	return n
}

// Profiles are the kinds of device that a protocol must work on.
var Profiles = map[string]Options{
	"best":      {},
	"iWARP":     Both(simnet.Profile{IWARP: true, NoAtomics: true, NoResize: true, MaxInline: 80}),
	"depth 4":   Both(simnet.Profile{MaxQPRequests: 4, MaxInline: simnet.None}),
	"different": {Client: simnet.Profile{MaxQPRequests: 7, MTU: 1024}, Server: simnet.Profile{InitiatorDepth: 1, ResponderResources: 1}},
}

// EachProfile simulates test once for each of Profiles.
func EachProfile(t *testing.T, test func(*testing.T, *World)) {
	for name, o := range Profiles {
		t.Run(name, func(t *testing.T) { Simulate(t, o, test) })
	}
}

// Unhurried suits tests on the real clock of a machine that may be overloaded.
func Unhurried(c *rdma.Config) { c.PeerTimeout = 6 * time.Minute }

// Conform runs the conformance suite.
func Conform(t *testing.T, client *Node, l *rdma.Listener) {
	conntest.Run(t, func(t *testing.T) (dialed, accepted net.Conn) {
		return client.MustDial(t, l.Addr()), Accept(t, l)
	})
}
