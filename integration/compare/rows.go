//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

const (
	small = 64
	large = 1 << 20
	// guestStretch lengthens rounds in emulated guests, which are that much slower.
	guestStretch = 10

	shm, rdma, tcp, unixSocket = verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP, verbline.PathUnix
)

// A row compares one figure of one trial with the best of its peers', or stands alone.
type row struct {
	name   string
	metric metric
	target target
	ours   *trial
	peers  []*trial
	// byPlacement keeps rounds with near CPUs apart from those with far ones.
	byPlacement bool
}

// A target bounds a row's ratio, or its figure if it has no peer. The zero
// target bounds nothing.
type target struct {
	AtLeast float64 `json:"at_least,omitempty"`
	AtMost  float64 `json:"at_most,omitempty"`
	// Faster turns a ratio of times over, to the peer's divided by ours.
	Faster bool `json:"faster,omitempty"`
}

func atLeast(n float64) target { return target{AtLeast: n} }
func atMost(n float64) target  { return target{AtMost: n} }
func faster(n float64) target  { return target{AtLeast: n, Faster: true} }

type rowList []row

func (l *rowList) add(name string, m metric, goal target, ours *trial, peers ...*trial) {
	*l = append(*l, row{name: name, metric: m, target: goal, ours: ours, peers: peers})
}

// table lists every row. Trials of the same name are measured once.
func table() []row {
	var l rowList
	l.microbenchmarks()
	l.stores()
	l.programs()
	l.workloads()
	l.connections()
	l.steadyState()
	l.guests()
	l.otherProtocols()
	return l
}

func one(path verbline.Path, api bench.API, test bench.Test, size int) *trial {
	return raw(path, bench.Case{API: api, Test: test, Size: size}, 1)
}

func (l *rowList) microbenchmarks() {
	each := func(name string, m metric, goal target, test bench.Test, size int, peers ...*trial) {
		for _, api := range []bench.API{bench.Stream, bench.Message} {
			l.add(fmt.Sprintf("shm %s, %s", api, name), m, goal, one(shm, api, test, size), peers...)
			(*l)[len(*l)-1].byPlacement = true
		}
	}
	each("64 B round trip", p50, atMost(0.8), bench.Latency, small, ucxTest("tag_lat", small, 400*time.Nanosecond))
	each("64 B round trip, to Unix", p50, faster(60), bench.Latency, small, one(unixSocket, bench.Stream, bench.Latency, small))
	each("64 B round trip, to MPI", p50, target{}, bench.Latency, small, netpipe(small, 500*time.Nanosecond))
	each("4 KiB round trip", p50, atMost(0.8), bench.Latency, 4096, ucxTest("tag_lat", 4096, 2*time.Microsecond))
	each("64 B rate", rate, atLeast(2), bench.Rate, small, ucxTest("tag_bw", small, 60*time.Nanosecond))
	each("1 MiB bandwidth", bandwidth, atLeast(1), bench.Bandwidth, large,
		ucxTest("tag_bw", large, 100*time.Microsecond), ucxTest("stream_bw", large, 100*time.Microsecond))
	l.add("shm remote read, 1 MiB", bandwidth, atLeast(0.9), one(shm, bench.Remote, bench.Bandwidth, large), copying(large))
}

func (l *rowList) stores() {
	l.add("store: 64 B call, to a message's round trip", p50, atMost(5), one(shm, bench.Call, bench.Latency, small), one(shm, bench.Message, bench.Latency, small))
	l.add("store: 64 B calls, 64 callers, to gRPC", rate, atLeast(20), one(shm, bench.Call, bench.Rate, small), overGRPC(unixSocket, 64))
	l.add("store: 64 MiB loan, to one of 64 B", p50, atMost(10), one(shm, bench.Loan, bench.Latency, bench.MaxSize), one(shm, bench.Loan, bench.Latency, small))
	l.add("store: grant, read 4 KiB and end", rate, atLeast(200_000), one(shm, bench.Lease, bench.Rate, 4096))
}

// A workload is the same work on any path.
type workload func(verbline.Path) *trial

func pingPong(conns int) workload {
	return func(path verbline.Path) *trial {
		return raw(path, bench.Case{API: bench.Stream, Test: bench.Latency, Size: small}, conns)
	}
}

// with varies a workload.
func (w workload) with(suffix string, vary func(*trial)) workload {
	return func(path verbline.Path) *trial {
		t := w(path)
		t.name += suffix
		vary(t)
		return t
	}
}

// neverWorse holds shared memory level with a Unix socket, in rate and in p99.
func (l *rowList) neverWorse(name string, w workload) {
	l.add(name+", rate", rate, atLeast(0.95), w(shm), w(unixSocket))
	l.add(name+", p99", p99, faster(0.95), w(shm), w(unixSocket))
}

func (l *rowList) programs() {
	rpcs := func(over func(verbline.Path, int) *trial, callers int) workload {
		return func(path verbline.Path) *trial { return over(path, callers) }
	}
	names := []string{"net/http", "gRPC", "stream"}
	alone := []workload{rpcs(overHTTP, 1), rpcs(overGRPC, 1), pingPong(1)}
	for i, w := range alone[:2] {
		l.add(names[i]+", 1 caller, rate", rate, atLeast(2), w(shm), w(unixSocket))
	}
	l.neverWorse("net/http, 64 callers", rpcs(overHTTP, 64))
	many := rpcs(overHTTP, 64).with(", GOMAXPROCS=16", func(t *trial) { t.procs = 16 })
	l.add("GOMAXPROCS=16, net/http, 64 callers, rate", rate, atLeast(0.95), many(shm), many(unixSocket))
	l.add("GOMAXPROCS=16, net/http, 64 callers, p99", p99, faster(0), many(shm), many(unixSocket))
	l.neverWorse("gRPC, 64 callers", rpcs(overGRPC, 64))
	names, all := append(names, "net/http, 64 callers"), append(slices.Clone(alone), rpcs(overHTTP, 64))
	for i, w := range all {
		l.neverWorse("one CPU, "+names[i], w.with(", one CPU", func(t *trial) { t.oneCPU = true }))
	}
	for i, w := range all {
		// A call can take several of the scheduler's 10 ms slices here.
		l.neverWorse("busy CPUs, "+names[i], w.with(", busy CPUs", func(t *trial) { t.hogs, t.pooled, t.stretch = true, true, 6 }))
	}
	for _, i := range []int{0, len(all) - 1} {
		l.neverWorse("busy processes, "+names[i], all[i].with(", busy processes", func(t *trial) { t.rivals, t.stretch = true, 4 }))
	}
	l.add("one request a millisecond, round trip", p50, atMost(1), paced(shm), paced(unixSocket))
	l.add("one request a millisecond, CPU", cpu, atMost(2), paced(shm), paced(unixSocket))
}

func (l *rowList) connections() {
	for _, conns := range []int{10, 100, 1000, 10000} {
		name, w := fmt.Sprintf("%d busy connections", conns), pingPong(conns)
		if conns == 1000 {
			l.neverWorse(name, w)
		} else {
			l.add(name+", rate", rate, target{}, w(shm), w(unixSocket))
			l.add(name+", p99", p99, faster(0), w(shm), w(unixSocket))
		}
		l.add(name+", CPU a round trip", cpu, target{}, w(shm), w(unixSocket))
		l.add(name+", memory each", resident, target{}, w(shm))
	}
	for _, conns := range []int{10, 1000} {
		l.add(fmt.Sprintf("a socket beside %d busy connections, p99", conns), p99, faster(0), bystander(shm, conns), bystander(unixSocket, conns))
	}
	l.add("1000 idle, shm, CPU", cpuPercent, atMost(0.5), idle(shm, 1000, true))
	l.add("1000 idle, shm, memory each", resident, atMost(128<<10), idle(shm, 1000, false))
	l.add("1000 idle, software rdma, CPU", cpuPercent, atMost(0.5), idle(rdma, 1000, true))
	l.add("1000 idle, software rdma, memory each", resident, target{}, idle(rdma, 1000, false))

	l.add("dial, exchange and close, shm", mean, atMost(1), dialing(verblineStack, verblineStack, true), dialing(netStack, netStack, true))
	l.add("dial that falls back to tcp", mean, atMost(1.5), dialing(verblineStack, netStack, false), dialing(netStack, netStack, false))
	l.add("dial by net, accepted over tcp", mean, atMost(1.5), dialing(netStack, verblineStack, false), dialing(netStack, netStack, false))
}

// noAllocations allows for the few dozen that conducting a round takes.
var noAllocations = atMost(0.1)

func (l *rowList) steadyState() {
	for _, path := range []verbline.Path{shm, rdma, tcp} {
		name := path.String()
		if path == rdma {
			name = "software rdma"
		}
		for _, api := range bench.UsualAPIs() {
			t := one(path, api, bench.Latency, small)
			if path == rdma {
				t.stretch = 4 // or a round would have too few round trips to outweigh the allocations of conducting it
			}
			l.add(fmt.Sprintf("allocations, %s %s", name, api), allocations, noAllocations, t)
		}
	}
	l.perMessage("software rdma, 64 B send", one(rdma, bench.Stream, bench.Rate, small), atMost(1))
	l.perMessage("software rdma, 64 B round trip", one(rdma, bench.Stream, bench.Latency, small), target{})
}

// perMessage adds the counts that carry over to an adapter. On the kernel's
// devices a call to the driver is a cgo call. Those other than posts are polls
// and arms, so their number grows with the time spent waiting.
func (l *rowList) perMessage(name string, t *trial, calls target) {
	l.add(name+", work requests", workRequests, target{}, t)
	l.add(name+", completions", completions, target{}, t)
	l.add(name+", posts", postCalls, target{}, t)
	l.add(name+", driver calls", driverCalls, calls, t)
}

func (l *rowList) guests() {
	const piece = 64 << 10
	between := func(c bench.Case) *trial {
		t := raw(rdma, c, 1)
		t.name, t.guests, t.stretch = "guests "+t.name, true, guestStretch
		return t
	}
	trip := between(bench.Case{API: bench.Stream, Test: bench.Latency, Size: small})
	send := between(bench.Case{API: bench.Stream, Test: bench.Rate, Size: small})
	bulk := between(bench.Case{API: bench.Stream, Test: bench.Bandwidth, Size: piece})
	write := between(bench.Case{API: bench.Remote, Test: bench.Bandwidth, Size: piece, Write: true})
	l.add("guests, 64 B round trip", mean, atMost(1), trip, rstreamLatency(small))
	l.add("guests, 64 KiB bandwidth", bandwidth, atLeast(1), bulk, rstreamBandwidth(piece))
	l.add("guests, remote write of 64 KiB", bandwidth, atLeast(0.9), write, writeBandwidth(piece))
	l.perMessage("guests, 64 B send", send, atMost(1))
	l.perMessage("guests, 64 B round trip", trip, target{})
	l.perMessage("guests, 64 KiB send", bulk, target{})
	// Soft-RoCE works in the kernel, so this is the time above the driver.
	l.add("guests, 64 B send, emulated user CPU", userCPU, target{}, send)
	l.add("guests, 64 B send, allocations", allocations, noAllocations, send)
}

// trialsOf lists the trials of rows, each once, with peers side by side.
func trialsOf(rows []row) []*trial {
	var trials []*trial
	for _, r := range rows {
		for _, t := range append([]*trial{r.ours}, r.peers...) {
			if !slices.ContainsFunc(trials, func(other *trial) bool { return other.name == t.name }) {
				trials = append(trials, t)
			}
		}
	}
	return trials
}

// trialNamed finds a trial that another copy of this program has named.
func trialNamed(name string) *trial {
	trials := trialsOf(table())
	return trials[slices.IndexFunc(trials, func(t *trial) bool { return t.name == name })]
}
