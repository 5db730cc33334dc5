//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// httpWork is a load on net/http. By default, each caller fetches 64 bytes by
// HTTP/1.1 on a connection of its own.
type httpWork struct {
	callers   int           // in each client process
	processes int           // client processes, if more than one
	pause     time.Duration // of a caller, between its calls
	compute   time.Duration // in the handler
	file      int64         // the size of a file that http.ServeFile sends instead
	redial    bool          // each call has a new connection
}

func overHTTP(path verbline.Path, callers int) *trial { return httpWork{callers: callers}.over(path) }

// over is a workload.
func (h httpWork) over(path verbline.Path) *trial {
	name := fmt.Sprintf("http %d", h.callers)
	if h != (httpWork{callers: h.callers}) {
		name = fmt.Sprintf("http %+v", h)
	}
	t := overPath(path, name, h.serve, func(e *end, route bench.Route) (measurement, error) {
		if h.processes > 1 && !e.assists {
			return e.withAssistants(h.processes-1, route.Addr, func() (measurement, error) { return h.prepare(e, route) })
		}
		return h.prepare(e, route)
	})
	if h.pause > 0 || h.file > 0 || h.processes > 1 {
		t.stretch = 3
	}
	return t
}

func (h httpWork) serve(_ *end, ln net.Listener) {
	body := make([]byte, small)
	handler := func(w http.ResponseWriter, _ *http.Request) {
		if h.compute > 0 {
			for start := time.Now(); time.Since(start) < h.compute; { //nolint:revive // the loop is the work
			}
		}
		_, _ = w.Write(body)
	}
	if h.file > 0 {
		file, err := os.CreateTemp("", "compare")
		if err == nil {
			defer os.Remove(file.Name())
			_, err = file.Write(make([]byte, h.file))
			err = errors.Join(err, file.Close())
		}
		handler = func(w http.ResponseWriter, r *http.Request) {
			if err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return
			}
			http.ServeFile(w, r, file.Name())
		}
	}
	_ = http.Serve(ln, http.HandlerFunc(handler))
}

func (h httpWork) prepare(e *end, route bench.Route) (measurement, error) {
	client := &http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return route.Dial(ctx) },
		MaxIdleConnsPerHost: h.callers,
		DisableKeepAlives:   h.redial,
	}}
	loop := pausedCalls(h.pause, func() error {
		response, err := client.Get("http://localhost/")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		n, err := io.Copy(io.Discard, response.Body)
		if err == nil && n != max(small, h.file) {
			err = fmt.Errorf("%s with %d bytes", response.Status, n)
		}
		return err
	})
	return e.warm(slices.Repeat([]bench.Loop{loop}, h.callers)...)
}

// withAssistants has n more processes do this end's work at the same time. Their
// rates add up, and the p99 is the mean of the processes'.
func (e *end) withAssistants(n int, addr string, prepareOwn func() (measurement, error)) (measurement, error) {
	for range n {
		assistant, err := startWorker(e.ctx, e.trial)
		if err != nil {
			return nil, err
		}
		e.assistants, e.cleanups = append(e.assistants, assistant), append(e.cleanups, assistant.Stop)
		if err := assistant.Ask(e.ctx, order{Verb: assist, Trial: e.trial.name, Length: e.length, Addr: addr}, nil); err != nil {
			return nil, err
		}
	}
	own, err := prepareOwn()
	return func() (sum bench.Sample, _ error) {
		runs, errs := make([]ran, n+1), make([]error, n+1)
		var running sync.WaitGroup
		for i, assistant := range e.assistants {
			running.Go(func() { errs[i] = assistant.Ask(e.ctx, order{Verb: run}, &runs[i]) })
		}
		runs[n].Sample, errs[n] = own()
		running.Wait()
		for _, r := range runs {
			sum.Ops, sum.Elapsed = sum.Ops+r.Sample.Ops, max(sum.Elapsed, r.Sample.Elapsed)
			sum.P50, sum.P99 = sum.P50+r.Sample.P50/float64(n+1), sum.P99+r.Sample.P99/float64(n+1)
		}
		e.assisted = runs[:n]
		return sum, errors.Join(errs...)
	}, err
}

// workloads holds net/http over shared memory against loopback TCP.
func (l *rowList) workloads() {
	const handler = 100 * time.Microsecond
	for _, w := range []struct {
		name string
		rate float64
		httpWork
	}{
		{"1 caller", 4, httpWork{callers: 1}},
		{"64 callers", 1.3, httpWork{callers: 64}},
		{"8 processes of 1 caller", 1.5, httpWork{callers: 1, processes: 8}},
		{"8 processes of 8 callers", 1.2, httpWork{callers: 8, processes: 8}},
		{"8 callers that pause 1 ms", 0.95, httpWork{callers: 8, pause: time.Millisecond}},
		{"1 caller, 100 µs handler", 1.2, httpWork{callers: 1, compute: handler}},
		{"4 processes of 4, 100 µs handler", 1.1, httpWork{callers: 4, processes: 4, compute: handler}},
		{"4 callers, 8 MiB file", 2, httpWork{callers: 4, file: 8 << 20}},
		{"4 callers, new connections", 1, httpWork{callers: 4, redial: true}},
	} {
		name := "net/http to TCP, " + w.name
		l.add(name+", rate", rate, atLeast(w.rate), w.over(shm), w.over(tcp))
		l.add(name+", p99", p99, faster(0.95), w.over(shm), w.over(tcp))
		l.add(name+", CPU a call", cpu, atMost(1), w.over(shm), w.over(tcp))
	}
}
