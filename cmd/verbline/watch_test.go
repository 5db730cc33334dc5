//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline"
)

func TestWatchFollowsAConnection(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	p := spawn(t, []string{"VERBLINE_PATHS=shm,tcp"}, "watch", "--json", l.Addr().String())
	next := func(kind verbline.EventKind) (r eventRecord) {
		t.Helper()
		must(t, json.Unmarshal([]byte(p.Stdout.AwaitLine(t, `"kind":"`+string(kind))), &r))
		return r
	}
	if r := next(verbline.EventFallback); r.Path != verbline.PathSHM || r.Reason != verbline.ReasonNoListener || r.Error == "" {
		t.Errorf("%+v", r)
	}
	if r := next(eventConnected); r.Path != verbline.PathTCP || r.Addr != l.Addr().String() {
		t.Errorf("%+v", r)
	}
	conn, err := l.Accept()
	must(t, errors.Join(err, l.Close()))
	must(t, conn.Close())
	next(eventDisconnected)
	next(eventDialFailed)
	must(t, p.Signal(os.Interrupt))
	p.Wait().Expect(t, -1, "Watching")
}

func TestWatchEndsWithItsReader(t *testing.T) {
	p := spawn(t, []string{"VERBLINE_PATHS=shm"}, "watch", t.TempDir()+"/nobody")
	p.Stdout.AwaitLine(t, "dial_failed")
	must(t, p.Stdout.Close())
	if o := p.Wait(); o.Status == 0 || strings.Contains(o.Stderr, "pipe") {
		t.Errorf("%+v", o)
	}
}

// cancelAt ends a context when a text is written.
type cancelAt struct {
	text   string
	cancel func()
}

func (c cancelAt) Write(b []byte) (int, error) {
	if strings.Contains(string(b), c.text) {
		c.cancel()
	}
	return len(b), nil
}

func TestWatchReportsDroppedEvents(t *testing.T) {
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathSHM}})
	must(t, err)
	defer node.Close()
	feed, nobody := node.Events(), t.TempDir()+"/nobody"
	for range cap(feed.C) + 3 {
		_, _ = (&verbline.Dialer{Node: node}).Dial("unix", nobody)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := printEvents(ctx, eventPrinter{w: cancelAt{"3 events came faster", cancel}}, feed, nil); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestWatchLine(t *testing.T) {
	var out strings.Builder
	must(t, eventPrinter{w: &out}.print(verbline.Event{
		Time: time.Date(2026, 3, 1, 4, 5, 6, 7e6, time.UTC), Kind: verbline.EventPortDown,
		Path: verbline.PathRDMA, Device: "mlx5_0", Port: 1, Detail: "PORT_ERR", Err: errors.New("a\x1b[2J"),
	}))
	if want := `2026-03-01 04:05:06.007  port_down     mlx5_0 port 1: PORT_ERR: a\x1b[2J` + "\n"; out.String() != want {
		t.Errorf("got  %qwant %q", out.String(), want)
	}
}
