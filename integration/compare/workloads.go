//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/tidwall/redcon"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
)

// A stack is package net or package verbline, on its default settings.
type stack struct {
	name   string
	path   verbline.Path // between two of its own ends
	listen func(network, address string) (net.Listener, error)
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
}

var (
	netStack      = stack{"net", tcp, net.Listen, new(net.Dialer).DialContext}
	verblineStack = stack{"verbline", shm, verbline.Listen, verbline.DialContext}
)

type dialFunc func(context.Context) (net.Conn, error)

// dialer returns a function that fails if a dial falls back.
func (s stack) dialer(addr string) dialFunc {
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := s.dial(ctx, "tcp", addr)
		if err == nil && verbline.PathOf(conn) != s.path {
			return nil, fmt.Errorf("the dial took %s, not %s", verbline.PathOf(conn), s.path)
		}
		return conn, err
	}
}

// trial returns a trial whose far end runs server on this stack's listener.
func (s stack) trial(work string, server func(*end, net.Listener), client func(*end, string) (measurement, error)) *trial {
	return &trial{name: s.name + " " + work, label: "TCP", prepare: client, serve: func(e *end) (string, error) {
		ln, err := s.listen("tcp", "127.0.0.1:0")
		if err != nil {
			return "", err
		}
		return e.spawn(ln, server), nil
	}}
}

// workloads holds net/http and go-redis over shared memory against loopback TCP.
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
		l.toTCP("net/http to TCP, "+w.name, w.rate, w.on)
	}
	l.toTCP("go-redis to TCP, 32 callers", 1, redisGets)
}

func (l *rowList) toTCP(name string, least float64, on func(stack) *trial) {
	ours, theirs := on(verblineStack), on(netStack)
	l.add(name+", rate", rate, atLeast(least), ours, theirs)
	l.add(name+", p99", p99, faster(0.95), ours, theirs)
	l.add(name+", CPU a call", cpu, atMost(1), ours, theirs)
}

// redisGets has more callers than go-redis's pool has connections. The server is redcon.
func redisGets(s stack) *trial {
	const callers, poolSize = 32, 20
	value := strings.Repeat("v", small)
	server := func(_ *end, ln net.Listener) {
		_ = redcon.Serve(ln, func(conn redcon.Conn, command redcon.Command) {
			if strings.EqualFold(string(command.Args[0]), "GET") {
				conn.WriteBulkString(value)
			} else {
				conn.WriteError("ERR unknown command")
			}
		}, nil, nil)
	}
	t := s.trial("redis", server, func(e *end, addr string) (measurement, error) {
		dial := s.dialer(addr)
		client := redis.NewClient(&redis.Options{
			Addr: addr, PoolSize: poolSize, Dialer: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		})
		get := calls(func() error { return client.Get(context.Background(), "key").Err() })
		return e.warm(slices.Repeat([]bench.Loop{get}, callers)...)
	})
	t.stretch = 2
	return t
}
