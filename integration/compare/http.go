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

func overHTTP(path verbline.Path, callers int) *trial {
	h := httpWork{callers: callers}
	return overPath(path, fmt.Sprintf("http %d", callers), h.serve, func(e *end, route bench.Route) (measurement, error) {
		return h.prepare(e, route.Dial)
	})
}

func (h httpWork) on(s stack) *trial {
	t := s.trial(fmt.Sprintf("http %+v", h), h.serve, func(e *end, addr string) (measurement, error) {
		own := func() (measurement, error) { return h.prepare(e, s.dialer(addr)) }
		if h.processes > 1 && !e.assists {
			return e.withAssistants(h.processes-1, addr, own)
		}
		return own()
	})
	if t.stretch = 2; h.file > 0 || h.processes > 1 {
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

func (h httpWork) prepare(e *end, dial dialFunc) (measurement, error) {
	client := &http.Client{Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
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
