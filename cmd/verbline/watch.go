package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbline/verbline"
)

// Kinds of events that the command adds to the Node's.
const (
	eventConnected    verbline.EventKind = "connected"
	eventDisconnected verbline.EventKind = "disconnected"
	eventDialFailed   verbline.EventKind = "dial_failed"
	eventDropped      verbline.EventKind = "dropped"
)

const firstRedial, lastRedial = time.Second, 30 * time.Second

func newWatchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch [ADDR]",
		Short: "Print device, port and connection events as they happen",
		Long: `Open every RDMA device, now and when one appears, and print its events until
interrupted: ports going down and up, devices failing, addresses changing.

Other processes report their events through Node.Events and their logger, and
'verbline ss' lists their connections. With ADDR, the command holds an idle
connection of its own, dials again whenever that ends, and prints each path
that it takes or passes over.

With --json, each event is one line of JSON.`,
		Example: `  verbline watch
  verbline watch 192.0.2.7:9000
  verbline watch --json | jq 'select(.kind == "port_down")'`,
		Args: cobra.MaximumNArgs(1),
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var network string
		if len(args) == 1 {
			if network, err = networkOf(args[0]); err != nil {
				return err
			}
		}
		node, err := verbline.Open(verbline.Config{})
		if err != nil {
			return err
		}
		defer node.Close()
		feed := node.Events()
		if err := node.WatchDevices(); err != nil {
			fmt.Fprintln(cmd.ErrOrStderr(), cleanLines(err.Error()))
		}
		fmt.Fprintln(cmd.ErrOrStderr(), "Watching for events; Ctrl-C stops.")

		var holding sync.WaitGroup
		defer holding.Wait()
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		own := make(chan verbline.Event)
		if len(args) == 1 {
			holding.Go(func() { holdConnection(ctx, node, network, args[0], own) })
		}
		return printEvents(ctx, eventPrinter{cmd.OutOrStdout(), *asJSON}, feed, own)
	}
	return cmd
}

// printEvents prints until ctx ends. The feed goes first, since what it holds
// led to the command's own event.
func printEvents(ctx context.Context, p eventPrinter, feed *verbline.Feed, own <-chan verbline.Event) error {
	var dropped uint64
	for {
		var batch []verbline.Event
		select {
		case <-ctx.Done():
			return ctx.Err()
		case e := <-feed.C:
			batch = append(batch, e)
		case e := <-own:
			for range len(feed.C) {
				batch = append(batch, <-feed.C)
			}
			batch = append(batch, e)
		}
		if total := feed.Dropped(); total > dropped {
			batch = append(batch, verbline.Event{Time: time.Now(), Kind: eventDropped,
				Detail: fmt.Sprintf("%d events came faster than they could be printed", total-dropped)})
			dropped = total
		}
		for _, e := range batch {
			if err := p.print(e); err != nil {
				return err
			}
		}
	}
}

// holdConnection keeps a connection open until ctx ends. It dials less and less
// often while connections fail or do not last.
func holdConnection(ctx context.Context, node *verbline.Node, network, address string, events chan<- verbline.Event) {
	tell := func(e verbline.Event) {
		e.Time, e.Addr = time.Now(), address
		if ctx.Err() == nil {
			select {
			case events <- e:
			case <-ctx.Done():
			}
		}
	}
	dialer := verbline.Dialer{Node: node}
	for pause := firstRedial; ; pause = min(2*pause, lastRedial) {
		attempt, cancel := context.WithTimeout(ctx, lastRedial)
		conn, err := dialer.DialContext(attempt, network, address)
		cancel()
		if err != nil {
			tell(verbline.Event{Kind: eventDialFailed, Err: err})
		} else {
			start, path := time.Now(), verbline.PathOf(conn)
			tell(verbline.Event{Kind: eventConnected, Path: path})
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			_, err = io.Copy(io.Discard, conn)
			stop()
			_ = conn.Close()
			tell(verbline.Event{Kind: eventDisconnected, Path: path, Err: err})
			if time.Since(start) > pause {
				pause = firstRedial
			}
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// An eventRecord is an event as --json prints it.
type eventRecord struct {
	Time   time.Time          `json:"time"`
	Kind   verbline.EventKind `json:"kind"`
	Path   verbline.Path      `json:"path,omitzero"`
	Device string             `json:"device,omitzero"`
	Port   int                `json:"port,omitzero"`
	Addr   string             `json:"addr,omitzero"`
	Reason verbline.Reason    `json:"reason,omitzero"`
	Detail string             `json:"detail,omitzero"`
	Error  string             `json:"error,omitzero"`
}

type eventPrinter struct {
	w    io.Writer
	json bool
}

func (p eventPrinter) print(e verbline.Event) error {
	r := eventRecord{e.Time, e.Kind, e.Path, e.Device, e.Port, e.Addr, e.Reason, e.Detail, ""}
	if e.Err != nil {
		r.Error = e.Err.Error()
	}
	if p.json {
		return json.NewEncoder(p.w).Encode(r)
	}
	colour, kind := paletteFor(p.w), fmt.Sprintf("%-12s", r.Kind)
	switch r.Kind {
	case verbline.EventDeviceDown, verbline.EventPortDown, verbline.EventConnFailed, eventDialFailed:
		kind = colour.red(kind)
	case verbline.EventDeviceUp, verbline.EventPortUp, eventConnected:
		kind = colour.green(kind)
	}
	_, err := fmt.Fprintf(p.w, "%s  %s  %s\n", colour.dim(r.Time.Format(time.DateTime+".000")), kind, clean(r.describe()))
	return err
}

// describe says what the event is about, and then what is known of it.
func (r eventRecord) describe() string {
	var subject []string
	if r.Device != "" {
		subject = append(subject, r.Device)
	} else if r.Path != 0 {
		subject = append(subject, r.Path.String())
	}
	if r.Port != 0 {
		subject = append(subject, fmt.Sprint("port ", r.Port))
	}
	var parts []string
	for _, part := range []string{strings.TrimSpace(strings.Join(append(subject, r.Addr), " ")), string(r.Reason), r.Detail, r.Error} {
		if part != "" {
			parts = append(parts, part)
		}
	}
	return strings.Join(parts, ": ")
}
