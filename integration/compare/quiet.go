//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// The trials here are about what a connection costs when it carries little.

// echo answers small messages on every connection.
func echo(_ *end, ln net.Listener) {
	accept(ln, func(conn net.Conn) {
		for buf := make([]byte, small); ; {
			if _, err := io.ReadFull(conn, buf); err != nil {
				return
			}
			if _, err := conn.Write(buf); err != nil {
				return
			}
		}
	})
}

// hangUp closes every connection, which tells the dialer that it was accepted.
func hangUp(_ *end, ln net.Listener) { accept(ln, func(net.Conn) {}) }

func accept(ln net.Listener, handle func(net.Conn)) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			handle(conn)
		}()
	}
}

func exchange(conn net.Conn, buf []byte) error {
	if _, err := conn.Write(buf); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, buf)
	return err
}

func awaitHangUp(conn net.Conn, buf []byte) error {
	if _, err := conn.Read(buf); !errors.Is(err, io.EOF) {
		return cmp.Or(err, errors.New("unexpected data"))
	}
	return nil
}

// paced makes one exchange each millisecond. The clock is read before and after it.
func paced(path verbline.Path) *trial { return ticking(path, false) }

// ticking is paced, and with fromTick it also times the wait for a CPU.
func ticking(path verbline.Path, fromTick bool) *trial {
	t := overPath(path, "paced", echo, func(e *end, route bench.Route) (measurement, error) {
		conn, err := route.Dial(e.ctx)
		if err != nil {
			return nil, err
		}
		buf := make([]byte, small)
		return e.warm(func(w *bench.Window) (t bench.Tally, err error) {
			ticker := time.NewTicker(time.Millisecond)
			defer ticker.Stop()
			for ; err == nil && (t.Ops == 0 || w.Now() < w.Length); t.Ops++ {
				tick := <-ticker.C
				before := w.Now()
				if fromTick {
					before -= time.Since(tick)
				}
				err = exchange(conn, buf)
				w.Times.Add(w.Now() - before)
			}
			return t, err
		})
	})
	t.stretch = 2
	return t
}

// bystander times exchanges on a Unix socket, while the same two processes keep
// conns connections busy on path. It shows whether those starve a program's sockets.
func bystander(path verbline.Path, conns int) *trial {
	crowd, socket := pingPong(conns)(path), ticking(unixSocket, true)
	t := &trial{name: crowd.name + ", bystander", label: crowd.label, stretch: 4, pooled: true}
	t.serve = func(e *end) (string, error) {
		first, err := crowd.serve(e.twin())
		if err != nil {
			return "", err
		}
		second, err := socket.serve(e)
		return first + "\n" + second, err
	}
	t.prepare = func(e *end, addrs string) (measurement, error) {
		first, second, _ := strings.Cut(addrs, "\n")
		busy, err := crowd.prepare(e.twin(), first)
		if err != nil {
			return nil, err
		}
		timed, err := socket.prepare(e, second)
		return func() (bench.Sample, error) {
			done := make(chan error)
			go func() {
				_, err := busy()
				done <- err
			}()
			s, err := timed()
			return s, cmp.Or(<-done, err)
		}, err
	}
	return t
}

// idle holds connections that have carried one exchange, with a goroutine
// waiting in Read at each end. To see rare work such as keepalives it takes one
// long round; otherwise it only shows their memory.
func idle(path verbline.Path, conns int, long bool) *trial {
	t := overPath(path, fmt.Sprintf("idle %d", conns), echo, func(e *end, route bench.Route) (measurement, error) {
		lost := make(chan error, conns)
		for i := range conns {
			buf := make([]byte, small)
			conn, err := route.Dial(e.ctx)
			if err == nil {
				err = exchange(conn, buf)
			}
			if err != nil {
				return nil, fmt.Errorf("connection %d: %w", i+1, err)
			}
			go func() { lost <- cmp.Or(awaitHangUp(conn, buf), io.EOF) }()
		}
		return e.warm(func(w *bench.Window) (bench.Tally, error) {
			select {
			case err := <-lost:
				return bench.Tally{}, fmt.Errorf("an idle connection ended: %w", err)
			case <-time.After(w.Length):
				return bench.Tally{Ops: int64(conns)}, nil
			}
		})
	})
	if long {
		t.name, t.once, t.stretch = t.name+", long", true, 4
		if path == rdma {
			t.stretch = 16 // by default, two periods of the keepalive
		}
	} else {
		t.conns = conns
	}
	return t
}

// dialing opens and closes one connection after another. Each carries one
// exchange, or else only waits to be accepted.
func dialing(from, to stack, withExchange bool) *trial {
	name, server, use := "accept", hangUp, awaitHangUp
	if withExchange {
		name, server, use = "exchange", echo, exchange
	}
	if to.path == tcp {
		from.path = tcp
	}
	return to.trial(fmt.Sprintf("dialled by %s, %s", from.name, name), server, func(e *end, addr string) (measurement, error) {
		dial, buf := from.dialer(addr), make([]byte, small)
		return e.warm(calls(func() error {
			conn, err := dial(context.Background())
			if err != nil {
				return err
			}
			defer conn.Close()
			return use(conn, buf)
		}))
	})
}
