package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbline/verbline"
)

const ssRefresh = time.Second

type ssOptions struct {
	pids      []int
	name      string
	ports     []uint
	paths     string
	processes bool
	watch     bool
	asJSON    *bool
}

func newSSCommand() *cobra.Command {
	var o ssOptions
	cmd := &cobra.Command{
		Use:   "ss",
		Short: "List the fast-path listeners and connections on this host",
		Long: `List the shm and rdma listeners and connections of the processes on this host,
and then each process's recent fallbacks and its limits. It works on a process
that is stopped or stuck. You see your own processes, and root sees all.

SEND-Q counts the bytes written that the peer's program has not read, and RECV-Q
those that this program has not read. Both are exact if the peer is listed too,
and otherwise up to a second old, or ten if the program has not used the
connection meanwhile. BLOCKED is how long a writer has been waiting for room.
MOVES counts the times that the connection has changed its link.

With --json, the output is an array of listeners and connections, or of processes
with --processes. With --watch as well, each refresh is one line.`,
		Example: `  verbline ss
  verbline ss --port 6379 --watch
  verbline ss --json | jq '.[] | select(.write_blocked_ns > 1e9)'`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.IntSliceVar(&o.pids, "pid", nil, "only the processes with these `ids`")
	flags.StringVar(&o.name, "process", "", "only the processes with this `name` or id")
	flags.UintSliceVar(&o.ports, "port", nil, "only what has one of these `ports` at either end")
	flags.StringVar(&o.paths, "path", "", "only these `paths`: shm, rdma, tcp")
	flags.BoolVar(&o.processes, "processes", false, "list only the processes, with their fallbacks and limits")
	flags.BoolVarP(&o.watch, "watch", "w", false, "refresh every second, with rates, until interrupted")
	o.asJSON = jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		filter, err := o.filter()
		if err != nil {
			return usageError{err}
		}
		return o.run(cmd.Context(), cmd.OutOrStdout(), filter)
	}
	return cmd
}

func (o *ssOptions) filter() (f ssFilter, err error) {
	f = ssFilter{pids: o.pids, name: o.name, ports: o.ports}
	for _, port := range o.ports {
		if port == 0 || port > 65535 {
			return f, fmt.Errorf("--port: %d is not between 1 and 65535", port)
		}
	}
	if o.paths != "" {
		if f.paths, err = verbline.ParsePaths(o.paths); err != nil {
			return f, fmt.Errorf("--path: %w", err)
		}
	}
	return f, nil
}

func (o *ssOptions) run(ctx context.Context, w io.Writer, filter ssFilter) error {
	var last *ssListing
	for {
		listing, err := listHost(filter)
		if err != nil {
			return err
		}
		if o.watch {
			listing.addRates(last)
		}
		if err := o.print(w, listing); err != nil || !o.watch {
			return err
		}
		last = listing
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(ssRefresh):
		}
	}
}

func (o *ssOptions) print(w io.Writer, l *ssListing) error {
	switch {
	case *o.asJSON && o.processes:
		return writeListJSON(w, l.processes, o.watch)
	case *o.asJSON:
		return writeListJSON(w, l.rows, o.watch)
	case o.watch && isTerminal(w):
		fmt.Fprint(w, "\x1b[H\x1b[2J")
	case o.watch:
		defer fmt.Fprintln(w)
	}
	if o.processes {
		return writeProcesses(w, l)
	}
	return errors.Join(writeRows(w, l, o.watch), writeProcesses(w, l))
}

// writeListJSON prints an array, also for no items.
func writeListJSON[T any](w io.Writer, items []T, oneLine bool) error {
	items = append([]T{}, items...)
	if oneLine {
		return json.NewEncoder(w).Encode(items)
	}
	return writeJSON(w, items)
}
