//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// overPath returns a trial whose far end listens on path alone. The server runs
// until the listener closes; if it fails, so does the client.
func overPath(path verbline.Path, work string, server func(*end, net.Listener), client func(*end, bench.Route) (measurement, error)) *trial {
	t := &trial{name: path.String() + " " + work, label: path.String()}
	if path == verbline.PathUnix {
		t.label = "Unix socket"
	}
	t.serve = func(e *end) (string, error) {
		at, err := e.open(path)
		if err != nil {
			return "", err
		}
		ln, err := at.Listen(e.ctx, e.node)
		if err != nil {
			return "", err
		}
		return e.spawn(ln, server), nil
	}
	t.prepare = func(e *end, addr string) (measurement, error) {
		if _, err := e.open(path); err != nil {
			return nil, err
		}
		return client(e, bench.Route{Node: e.node, Path: path, Addr: addr, Protocol: t.protocol})
	}
	return t
}

// spawn runs server on ln, and returns the address.
func (e *end) spawn(ln net.Listener, server func(*end, net.Listener)) string {
	done := make(chan struct{})
	go func() {
		defer close(done)
		server(e, ln)
	}()
	e.cleanups = append(e.cleanups, func() {
		_ = ln.Close()
		<-done
	})
	return ln.Addr().String()
}

// raw runs the loops of 'verbline bench', on conns connections at once.
func raw(path verbline.Path, c bench.Case, conns int) *trial {
	work := c.String()
	if c.Write {
		work += ", write"
	}
	if conns > 1 {
		work += fmt.Sprintf(", %d connections", conns)
	}
	t := overPath(path, work,
		func(e *end, ln net.Listener) { _ = bench.Serve(e.ctx, e.node, ln) },
		func(e *end, route bench.Route) (measurement, error) {
			loops := make([]bench.Loop, conns)
			for i := range loops {
				client, err := route.Connect(e.ctx, c)
				if err != nil {
					return nil, fmt.Errorf("connection %d: %w", i+1, err)
				}
				loops[i] = client.Loop
			}
			return e.warm(loops...)
		})
	t.size = c.Size
	if conns > 1 {
		t.conns = conns
	}
	if conns > 1000 {
		t.stretch = 3 // or each would have only a few turns
	}
	return t
}

// copying is the most that a remote read could reach: one copy in one process.
func copying(size int) *trial {
	return &trial{name: "copy", label: "copy", size: size, prepare: func(e *end, _ string) (measurement, error) {
		from, to := slices.Repeat([]byte{1}, size), make([]byte, size)
		return e.warm(bench.Batches(func(n int) error {
			for range n {
				copy(to, from)
			}
			return nil
		}))
	}}
}

// calls returns a Loop that times each call. These take microseconds, so one
// reading of the clock for each is left in, for peers and Verbline alike.
func calls(call func() error) bench.Loop { return pausedCalls(0, call) }

// pausedCalls is calls with a pause, which is not timed, after each.
func pausedCalls(pause time.Duration, call func() error) bench.Loop {
	return func(w *bench.Window) (t bench.Tally, err error) {
		for before := w.Now(); ; {
			if err := call(); err != nil {
				return t, err
			}
			now := w.Now()
			w.Times.Add(now - before)
			if t.Ops++; now >= w.Length {
				return t, nil
			}
			if before = now; pause > 0 {
				time.Sleep(pause)
				before = w.Now()
			}
		}
	}
}

// overGRPC makes unary calls to the standard health service, all on one connection.
func overGRPC(path verbline.Path, callers int) *trial {
	server := func(_ *end, ln net.Listener) {
		s := grpc.NewServer()
		grpc_health_v1.RegisterHealthServer(s, health.NewServer())
		_ = s.Serve(ln)
	}
	return overPath(path, fmt.Sprintf("grpc %d", callers), server, func(e *end, route bench.Route) (measurement, error) {
		conn, err := grpc.NewClient("passthrough:///localhost",
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return route.Dial(ctx) }))
		if err != nil {
			return nil, err
		}
		client := grpc_health_v1.NewHealthClient(conn)
		loop := calls(func() error {
			_, err := client.Check(context.Background(), new(grpc_health_v1.HealthCheckRequest))
			return err
		})
		return e.warm(slices.Repeat([]bench.Loop{loop}, callers)...)
	})
}
