//go:build linux

package main

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// A trial is one kind of work between two processes.
type trial struct {
	name  string
	label string // what does the work, when it is a row's peer
	// serve starts the far end, and returns its address. It may be nil.
	serve func(*end) (addr string, err error)
	// prepare connects and warms up, and returns the part that is measured.
	prepare func(e *end, addr string) (measurement, error)

	peer    *peer // the program that it needs, if any
	size    int   // bytes in one operation
	conns   int   // if set, memory is weighed and divided by this
	stretch int   // multiplies the length of a round
	procs   int   // if set, GOMAXPROCS at both ends
	once    bool  // one long round, in place of several
	oneCPU  bool  // both ends share a CPU
	hogs    bool  // each end has a CPU-bound goroutine for every CPU
	rivals  bool  // the far end starts a CPU-bound process for every CPU
	pooled  bool  // a round has too few calls for a p99 of its own
	guests  bool  // runs between two guests

	protocol verbline.Protocol // of the rdma path
}

type measurement func() (bench.Sample, error)

// An order is a request to a worker.
type order struct {
	Verb   verb
	Trial  string
	Length time.Duration
	Addr   string
	File   string
}

type verb int

const (
	serve   verb = iota // answered by an address
	prepare             // takes that address
	assist              // is prepare, for a further client process
	run                 // answered by a ran
	count               // answered by a usage
	weigh               // answered by a usage with its memory
	profile             // starts a profile in File; without one, stops it
)

// An end is one process's part in one trial.
type end struct {
	ctx      context.Context
	trial    *trial
	length   time.Duration
	node     *verbline.Node
	measure  measurement
	window   *bench.Window // of the last run of loops
	profile  *os.File
	cleanups []func()

	assists    bool // this end is one of another's assistants
	assistants []*bench.Child
	assisted   []ran // their last runs
}

// work carries out orders until in ends. A process that is about to exit need
// not be tidy, and saves the time of closing thousands of connections.
func work(ctx context.Context, in io.Reader, out io.Writer, tidy bool) error {
	e := new(end)
	err := bench.Answer(ctx, in, out, e.obey)
	if tidy {
		e.tidy()
	}
	return err
}

func (e *end) obey(ctx context.Context, o order) (reply any, err error) {
	switch o.Verb {
	case serve, prepare, assist:
		e.ctx, e.trial, e.length = ctx, trialNamed(o.Trial), o.Length
		if e.trial.procs > 0 {
			runtime.GOMAXPROCS(e.trial.procs)
		}
		if e.trial.hogs {
			e.hog()
		}
		if e.trial.rivals && o.Verb == serve {
			if err := e.startRivals(); err != nil {
				return nil, err
			}
		}
		if e.assists = o.Verb == assist; o.Verb != serve {
			e.measure, err = e.trial.prepare(e, o.Addr)
		} else if e.trial.serve != nil {
			return e.trial.serve(e)
		}
		return nil, err
	case run:
		return e.run()
	case count:
		return e.usage(), nil
	case weigh:
		return e.weigh()
	case profile:
		return nil, e.switchProfile(o.File)
	}
	return nil, errors.ErrUnsupported
}

// ran is a measurement, with the near end's usage on either side of it.
type ran struct {
	Sample        bench.Sample
	Before, After usage
	Placement     placement
	Spread        *spread `json:",omitempty"`
}

func (e *end) run() (r ran, err error) {
	// The probe takes both CPUs, so it is only for the trials of one quiet connection.
	probe := func() time.Duration { return 0 }
	if t := e.trial; t.size > 0 && t.conns == 0 && !t.hogs && !t.guests {
		probe = lineTrip
	}
	trip := probe()
	r.Before = e.usage()
	r.Sample, err = e.measure()
	r.After = e.usage()
	for _, other := range e.assisted {
		r.After.Entry.CPU += other.After.Entry.CPU - other.Before.Exit.CPU
	}
	r.Placement = placementOf(trip, probe())
	if e.trial.pooled {
		r.Spread = spreadOf(&e.window.Times, r.Sample.Ops)
	}
	return r, err
}

func (e *end) switchProfile(file string) (err error) {
	if e.profile != nil {
		pprof.StopCPUProfile()
		err, e.profile = e.profile.Close(), nil
	}
	if file == "" {
		return err
	}
	if e.profile, err = os.Create(file); err != nil {
		return err
	}
	return pprof.StartCPUProfile(e.profile)
}

// twin returns an end for a second kind of work, which runs at the same time.
func (e *end) twin() *end {
	t := &end{ctx: e.ctx, trial: e.trial, length: e.length}
	e.cleanups = append(e.cleanups, t.tidy)
	return t
}

func (e *end) tidy() {
	for _, cleanup := range slices.Backward(e.cleanups) {
		cleanup()
	}
}

// hog keeps every CPU busy with goroutines that never block.
func (e *end) hog() {
	stop := new(atomic.Bool)
	context.AfterFunc(e.ctx, func() { stop.Store(true) })
	for range runtime.GOMAXPROCS(0) {
		go func() {
			for x := uint64(1); x != 0 && !stop.Load(); {
				x *= 6364136223846793005
			}
		}()
	}
}

// startRivals keeps every CPU busy with other processes, which end with this one.
func (e *end) startRivals() error {
	for range runtime.NumCPU() {
		if err := program(e.ctx, "sha256sum", "/dev/zero").Start(); err != nil {
			return err
		}
	}
	return nil
}

// open gives this end a Node for the path, and returns where it would listen.
func (e *end) open(path verbline.Path) (at bench.Endpoint, err error) {
	at = bench.Endpoint{Path: path, Host: netip.MustParseAddr("127.0.0.1"), Protocol: e.trial.protocol}
	if e.trial.guests {
		at.Host = netip.MustParseAddr(secondGuest)
	} else if path == verbline.PathRDMA {
		at.Host, at.Software = bench.RandomLoopback(), true
	}
	if e.node, err = at.Open(); err == nil {
		e.cleanups = append(e.cleanups, func() { _ = e.node.Close() })
	}
	return at, err
}

// warm runs loops for a while, and returns the measurement of them.
func (e *end) warm(loops ...bench.Loop) (measurement, error) {
	first := loops[0]
	loops[0] = func(w *bench.Window) (bench.Tally, error) {
		e.window = w
		return first(w)
	}
	return func() (bench.Sample, error) { return bench.Run(e.length, loops...) }, bench.WarmUp(e.length, loops...)
}
