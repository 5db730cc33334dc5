package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/selftest"
)

// With the self-test, an examination ends within a minute however many ports
// there are, and whatever stalls.
const (
	checksLimit   = 20 * time.Second
	selfTestLimit = 50 * time.Second // from the start, so the checks are within it
	// trafficTime is shared among all the tests, each of which takes at most Options.TestLength.
	trafficTime = 20 * time.Second
)

// A SelfTest is the outcome of sending checked data over RDMA.
type SelfTest struct {
	Passed bool `json:"passed"`
	// Error says why nothing was tested.
	Error string    `json:"error,omitempty"`
	Runs  []TestRun `json:"runs"`
	// Counters has the increase of each of the devices' own counters during the
	// tests, as "device name". Other programs' traffic counts too.
	Counters map[string]uint64 `json:"counters"`
}

// A TestRun is every test against one server.
type TestRun struct {
	Device string `json:"device"` // empty if no connection was made
	// Peer is the server's address, or empty if the doctor was its own server.
	Peer    string            `json:"peer,omitempty"`
	Results []selftest.Result `json:"results"`
}

func (r TestRun) failed() bool {
	return slices.ContainsFunc(r.Results, func(r selftest.Result) bool {
		return r.Outcome == selftest.Failed || r.Outcome == selftest.NotRun
	})
}

// selfTest tests against the address in the options, or else each port against itself.
func (e *exam) selfTest(ctx context.Context) {
	s := &SelfTest{Runs: []TestRun{}, Counters: map[string]uint64{}}
	e.Test = s
	before, ports := e.counters(), e.readyPorts()
	switch {
	case !e.allows(verbline.PathRDMA):
		s.Error = "there is nothing to test, since VERBLINE_PATHS leaves out rdma"
	case len(e.Devices) == 0:
		s.Error = "there is nothing to test, since this host has no RDMA adapter"
	case len(ports) == 0:
		s.Error = "there is nothing to test, since no RDMA port is ready, as the checks explain"
	case e.options.Address != "":
		s.Runs = append(s.Runs, e.testAgainst(ctx, e.options.Address, e.pathsToPeer(), 1))
		s.Runs[0].Peer = e.options.Address
	default:
		for _, port := range ports {
			run := e.testAlone(ctx, port.addr, len(ports))
			run.Device = port.device
			s.Runs = append(s.Runs, run)
		}
	}
	for name, now := range e.counters() {
		if then, ok := before[name]; ok && now > then {
			s.Counters[name] = now - then
		}
	}
	s.Passed = s.Error == "" && !slices.ContainsFunc(s.Runs, TestRun.failed)
}

// pathsToPeer allows RDMA alone, unless that would ask for iWARP where the user has not.
func (e *exam) pathsToPeer() []verbline.Path {
	if slices.ContainsFunc(e.Devices, func(d Device) bool { return d.Transport == iWARP }) && !e.asksForIWARP() {
		return []verbline.Path{verbline.PathRDMA, verbline.PathTCP}
	}
	return []verbline.Path{verbline.PathRDMA}
}

func (e *exam) testAlone(ctx context.Context, at netip.Addr, runs int) TestRun {
	only := []verbline.Path{verbline.PathRDMA}
	l, err := (&verbline.ListenConfig{Node: e.node, Paths: only}).Listen(ctx, "tcp", netip.AddrPortFrom(at, 0).String())
	if err != nil {
		return TestRun{Results: []selftest.Result{{Name: "listen", Outcome: selftest.Failed, Detail: causeOf(err).Error()}}}
	}
	var server sync.WaitGroup
	defer server.Wait()
	serving, stop := context.WithCancel(ctx)
	defer stop()
	server.Go(func() { _ = bench.Serve(serving, e.node, l) }) // its failure shows in the tests
	return e.testAgainst(ctx, l.Addr().String(), only, runs)
}

// testAgainst runs the tests once, with a share of the time that suits so many runs.
func (e *exam) testAgainst(ctx context.Context, address string, paths []verbline.Path, runs int) (run TestRun) {
	var first sync.Once
	dialer := verbline.Dialer{Node: e.node, Paths: paths}
	dial := func(ctx context.Context) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, "tcp", address)
		if cause, ok := errors.AsType[*verbline.PathError](err); ok && cause.Reason == verbline.ReasonNoListener {
			return nil, fmt.Errorf("%w; run `verbline bench --listen` there, and `verbline doctor` if that does not listen over rdma", cause.Err)
		} else if err != nil {
			return nil, err
		}
		fast, ok := conn.(*verbline.Conn)
		if !ok {
			_ = conn.Close()
			return nil, errors.New("the dial took TCP; to test iWARP, set VERBLINE_PATHS=rdma at both ends")
		}
		first.Do(func() { run.Device = fast.Device() })
		return conn, nil
	}
	results := selftest.Suite{
		Node: e.node, Dial: dial, Timeout: e.options.Timeout, Starting: e.options.TestStarting,
		Length: min(e.options.TestLength, trafficTime/time.Duration(runs*selftest.Count())),
	}.Run(ctx)
	run.Results = results
	return run
}

// counters reads the counters of every usable device.
func (e *exam) counters() map[string]uint64 {
	all := map[string]uint64{}
	for _, d := range e.Devices {
		device, err := e.driver.Open(d.Name)
		if err != nil {
			continue
		}
		for name, n := range device.Counters() {
			all[d.Name+" "+name] = n
		}
		_ = device.Close()
	}
	return all
}
