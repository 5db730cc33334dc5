//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/valkey-io/valkey-go"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/units"
)

var valkeyPrograms = &peer{"Valkey", []string{"valkey-benchmark", "valkey-server"}, []string{"valkey-benchmark", "--version"}, "it with scripts/build-valkey"}

// otherProtocols sets each protocol that is not Verbline's own beside its usual implementation.
func (l *rowList) otherProtocols() {
	const piece = 64 << 10
	rsocket := func(test bench.Test, size int) *trial {
		t := raw(rdma, bench.Case{API: bench.Stream, Test: test, Size: size}, 1)
		t.name, t.guests, t.stretch, t.protocol = "guests rsocket "+t.name, true, guestStretch, verbline.ProtocolRsocket
		return t
	}
	l.add("guests, rsocket, 64 B round trip", mean, atMost(1), rsocket(bench.Latency, small), rstreamLatency(small))
	l.add("guests, rsocket, 64 KiB bandwidth", bandwidth, atLeast(1), rsocket(bench.Bandwidth, piece), rstreamBandwidth(piece))

	for _, s := range []sets{{small, 1, 2 * time.Millisecond}, {small, 16, 200 * time.Microsecond}, {piece, 1, 20 * time.Millisecond}} {
		l.add("guests, valkey, "+s.String(), rate, atLeast(1), s.byValkeyGo(), s.byValkeyBenchmark())
	}
}

// buildValkey puts Valkey's programs on PATH. If that fails, their rows are left out.
func buildValkey(ctx context.Context) {
	script, err := findScript("build-valkey")
	if err != nil {
		return
	}
	cmd := program(ctx, script)
	cmd.Stderr = os.Stderr
	if folder, err := cmd.Output(); err == nil {
		_ = os.Setenv("PATH", strings.TrimSpace(string(folder))+":"+os.Getenv("PATH"))
	}
}

// sets is a run of SET commands on one connection to a real server. They are not
// GETs, on which the valkey-benchmark of release 9.1 can hang.
type sets struct {
	size, pipeline int
	usual          time.Duration // roughly what one command takes; it bears on no result
}

func (s sets) String() string {
	if s.pipeline > 1 {
		return fmt.Sprintf("%s SET, %d at a time", units.Bytes(int64(s.size)), s.pipeline)
	}
	return units.Bytes(int64(s.size)) + " SET"
}

func (s sets) trial(client string, prepare func(e *end, port string) (measurement, error)) *trial {
	return &trial{
		name: fmt.Sprint(client, " ", s), label: client, peer: valkeyPrograms, size: s.size, guests: true, stretch: guestStretch, prepare: prepare,
		serve: func(e *end) (string, error) {
			port := sparePort()
			line := words("valkey-server --port 0 --rdma-bind %s --rdma-port %d --protected-mode no --save", secondGuest, port)
			return e.background(append(line, ""), port, words("rdma resource show cm_id"))
		},
	}
}

func (s sets) byValkeyGo() *trial {
	return s.trial("valkey-go", func(e *end, port string) (measurement, error) {
		if _, err := e.open(rdma); err != nil {
			return nil, err
		}
		dialer := verbline.Dialer{Node: e.node, Protocol: verbline.ProtocolValkey}
		client, err := valkey.NewClient(valkey.ClientOption{
			InitAddress: []string{net.JoinHostPort(secondGuest, port)},
			DialCtxFn: func(ctx context.Context, addr string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
				return dialer.DialContext(ctx, "tcp", addr)
			},
		})
		if err != nil {
			return nil, err
		}
		e.cleanups = append(e.cleanups, client.Close)
		commands, value := make(valkey.Commands, s.pipeline), strings.Repeat("x", s.size)
		pipelines := calls(func() error {
			for i := range commands {
				commands[i] = client.B().Set().Key("key").Value(value).Build()
			}
			for _, result := range client.DoMulti(context.Background(), commands...) {
				if err := result.Error(); err != nil {
					return err
				}
			}
			return nil
		})
		return e.warm(func(w *bench.Window) (bench.Tally, error) {
			tally, err := pipelines(w)
			tally.Ops *= int64(s.pipeline)
			return tally, err
		})
	})
}

// With --csv, the second column is requests a second.
const valkeyBenchmarkResult = `(?m)^"SET","([\d.]+)"`

func (s sets) byValkeyBenchmark() *trial {
	return s.trial("valkey-benchmark", func(e *end, port string) (measurement, error) {
		n := e.iterations(s.usual*time.Duration(s.pipeline)) * s.pipeline
		line := words("valkey-benchmark --rdma -h %s -p %s -t set -c 1 -P %d -d %d --csv -n", secondGuest, port, s.pipeline, s.size)
		run := func(n int) ([]float64, error) { return e.numbers(append(line, fmt.Sprint(n)), valkeyBenchmarkResult) }
		_, err := run(n / 4) // warms the server, as the other client does
		return func() (bench.Sample, error) {
			got, err := run(n)
			if err != nil {
				return bench.Sample{}, err
			}
			return sampleOf(n, 1e9/got[0]), nil
		}, err
	})
}
