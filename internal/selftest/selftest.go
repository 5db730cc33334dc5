// Package selftest sends checked data over connections to `verbline bench
// --listen`, to show whether an adapter carries Verbline's traffic intact. It
// uses only the public interface. The data is pseudo-random and never repeats,
// so a byte that is stale, misplaced or doubled shows as a wrong one.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// Outcome is how a test ended.
type Outcome string

// The outcomes.
const (
	Passed      Outcome = "passed"
	Failed      Outcome = "failed"
	Unsupported Outcome = "unsupported" // the device lacks an optional ability
	NotRun      Outcome = "not_run"
)

// A Result is the outcome of one test. Its detail may quote the peer.
type Result struct {
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	Detail  string  `json:"detail"`
	// Count is how many of the test's operations were checked, and Bytes their data.
	Count int64 `json:"count"`
	Bytes int64 `json:"bytes"`
}

// A Suite runs the tests against one server.
type Suite struct {
	Node *verbline.Node
	// Dial connects to the server.
	Dial func(context.Context) (net.Conn, error)
	// Length is how long each test goes on starting operations. It does at least one.
	Length time.Duration
	// Timeout is how much longer than that a test may take before it has failed.
	Timeout time.Duration
	// Starting, if set, is called before each test.
	Starting func(name string)
}

// A test is run by several workers at once, each with connections of its own.
type test struct {
	name    string
	unit    string // what Result.Count counts
	workers int
	work    func(*trial, context.Context) error
}

var tests = []test{
	{"round trips", "round trips", 1, (*trial).roundTrips},
	{"streams", "reads", 4, (*trial).stream},
	{"messages", "messages", 2, (*trial).messages},
	{"remote memory", "reads and writes", 1, (*trial).remoteMemory},
	{"atomics", "operations", 1, (*trial).atomics},
	{"connection churn", "connections", 4, (*trial).churn},
}

// Count returns the number of tests.
func Count() int { return len(tests) }

// Run runs every test. Once ctx has ended, or if the first test cannot even
// connect, the rest are not run.
func (s Suite) Run(ctx context.Context) (results []Result) {
	reached := false
	for i, test := range tests {
		switch {
		case ctx.Err() != nil:
			results = append(results, Result{Name: test.name, Outcome: NotRun, Detail: "no time was left"})
		case i > 0 && !reached:
			results = append(results, Result{Name: test.name, Outcome: NotRun, Detail: "the server was not reached"})
		default:
			if s.Starting != nil {
				s.Starting(test.name)
			}
			t := &trial{Suite: s}
			results = append(results, t.run(ctx, test))
			reached = reached || t.reached.Load()
		}
	}
	return results
}

// A trial is one run of one test.
type trial struct {
	Suite
	end          time.Time
	reached      atomic.Bool // the server has answered
	count, bytes atomic.Int64
}

var errStalled = errors.New("it stalled")

func (t *trial) run(ctx context.Context, test test) Result {
	began := time.Now()
	t.end = began.Add(t.Length)
	ctx, stop := context.WithTimeoutCause(ctx, t.Length+t.Timeout, errStalled)
	defer stop()
	// The first failure is the cause. It cuts the other workers short.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)

	var workers sync.WaitGroup
	for range test.workers {
		workers.Go(func() {
			if err := test.work(t, ctx); err != nil {
				fail(err)
			}
		})
	}
	workers.Wait()

	r := Result{Name: test.name, Outcome: Passed, Count: t.count.Load(), Bytes: t.bytes.Load()}
	r.Detail = fmt.Sprintf("%d %s", r.Count, test.unit)
	switch err := context.Cause(ctx); {
	case err == nil:
	case errors.Is(err, errNoAtomics):
		r.Outcome, r.Detail = Unsupported, err.Error()
	case errors.Is(err, errStalled), errors.Is(err, context.DeadlineExceeded):
		r.Outcome, r.Detail = Failed, fmt.Sprintf("no answer within %v, after %s", time.Since(began).Round(time.Second/10), r.Detail)
	case r.Count == 0:
		r.Outcome, r.Detail = Failed, err.Error()
	default:
		r.Outcome, r.Detail = Failed, fmt.Sprintf("after %s: %v", r.Detail, err)
	}
	return r
}

// repeat calls step at least once, and until the test's time is up.
func (t *trial) repeat(step func() error) error {
	for {
		if err := step(); err != nil || !time.Now().Before(t.end) {
			return err
		}
	}
}

// checked counts one operation on n bytes that came out right.
func (t *trial) checked(n int) {
	t.count.Add(1)
	t.bytes.Add(int64(n))
}

// withEcho calls use with a new connection to an echo, which the end of ctx closes.
func (t *trial) withEcho(ctx context.Context, api bench.API, size int, use func(net.Conn) error) error {
	conn, err := t.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := bench.AskEcho(conn, api, size); err != nil {
		return err
	}
	t.reached.Store(true)
	return use(conn)
}

// withChannel is withEcho for the interfaces of a Channel.
func (t *trial) withChannel(ctx context.Context, api bench.API, size int, use func(*verbline.Channel) error) error {
	return t.withEcho(ctx, api, size, func(conn net.Conn) error {
		_, fast := conn.(*verbline.Conn)
		ch, err := t.Node.NewChannel(ctx, conn, verbline.ChannelConfig{RequireDirect: fast})
		if err != nil {
			return err
		}
		defer ch.Close()
		return use(ch)
	})
}

// duplex runs send beside receive, and returns the first failure. It calls
// interrupt to end the one that is still running.
func duplex(send, receive func() error, interrupt func() error) error {
	done := make(chan error, 2)
	go func() { done <- send() }()
	go func() { done <- receive() }()
	if err := <-done; err != nil {
		_ = interrupt()
		<-done
		return err
	}
	return <-done
}
