package main

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/units"
)

const barWidth = 16

// writeBenchTable prints the rows of each case together, with each one's speed
// as a multiple of the last's. That is a plain socket if any was measured.
func writeBenchTable(w io.Writer, rows []bench.Row) error {
	colour := paletteFor(w)
	base := rows[len(rows)-1]
	t, legend := newTable("TEST", "PATH", ">MEDIAN", ">P99"), ""
	compared := len(rows) > 1 && rows[0].Case == rows[1].Case
	if compared {
		t, legend = newTable("TEST", "PATH", ">MEDIAN", ">P99", ">× "+strings.ToUpper(base.Path), ""), " A longer bar is faster."
	}
	for rest := rows; len(rest) > 0; {
		n := slices.IndexFunc(rest, func(r bench.Row) bool { return r.Case != rest[0].Case })
		if n < 0 {
			n = len(rest)
		}
		addCase(t, colour, rest[:n])
		if rest = rest[n:]; len(rest) > 0 && compared {
			t.add()
		}
	}
	if err := t.write(w); err != nil {
		return err
	}

	notes := fmt.Sprintf("\nMedians of %d interleaved rounds.%s\n", base.Rounds, legend)
	if base.Rounds == 1 {
		notes = "\nOne round." + legend + "\n"
	}
	if base.Conns > 1 {
		notes += fmt.Sprintf("%d connections at once: rate and bandwidth are their sum.\n", base.Conns)
	}
	if base.Ranks > 0 {
		notes += fmt.Sprintf("%d ranks: round trips are between two, the rest is the sum of all sending to all.\n", base.Ranks)
	}
	if slices.ContainsFunc(rows, func(r bench.Row) bool { return r.Batch > 0 }) {
		notes += "* Too quick to time singly: these are averages over batches.\n"
	}
	if slices.ContainsFunc(rows, func(r bench.Row) bool { return r.EndsOnly }) {
		notes += "Loans: the program touches only the first and last 16 bytes of each message.\n"
	}
	if slices.ContainsFunc(rows, func(r bench.Row) bool { return r.Callers > 1 }) {
		notes += "Calls: rate and bandwidth are of up to 64 callers at once, whose requests are echoed.\n"
	}
	if slices.ContainsFunc(rows, func(r bench.Row) bool { return r.Software }) {
		notes += "A software device runs RDMA on the CPU, and says nothing about adapters.\n"
	}
	_, err := io.WriteString(w, notes)
	return err
}

func addCase(t *table, colour palette, rows []bench.Row) {
	fastest := 0.0
	for _, r := range rows {
		fastest = max(fastest, speed(r))
	}
	c := rows[0].Case
	titles := []string{string(c.API) + ", " + units.Bytes(int64(c.Size)), string(c.Test)}
	if c.Test == bench.Latency {
		titles[1] = "round trip"
	}
	for i, r := range rows {
		title, path, paint := "", r.Path, colour.dim
		if i < len(titles) {
			title = titles[i]
		}
		if r.Software {
			path += " (software)"
		} else if r.Device != "" {
			path += " (" + clean(r.Device) + ")"
		}
		if speed(r) == fastest {
			paint = colour.green
		}
		median, p99 := figures(r)
		if len(rows) == 1 {
			t.add(strings.Join(titles, " "), path, median, p99)
			return
		}
		t.add(title, path, median, p99, units.Figures(speed(r)/speed(rows[len(rows)-1])), paint(bar(speed(r)/fastest, barWidth)))
	}
}

// speed is a row's figure, turned so that more is better.
func speed(r bench.Row) float64 {
	if r.Test == bench.Latency {
		return 1 / max(r.RTTP50, 1)
	}
	return r.MessagesPerSecond + r.BytesPerSecond
}

func figures(r bench.Row) (median, p99 string) {
	switch r.Test {
	case bench.Rate:
		return units.Count(r.MessagesPerSecond) + "/s", ""
	case bench.Bandwidth:
		return units.Throughput(r.BytesPerSecond), ""
	}
	mark := ""
	if r.Batch > 0 {
		mark = "*"
	}
	return mark + units.Nanoseconds(r.RTTP50), mark + units.Nanoseconds(r.RTTP99)
}
