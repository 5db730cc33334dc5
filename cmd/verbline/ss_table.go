package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/units"
)

func writeRows(w io.Writer, l *ssListing, withRates bool) error {
	if len(l.rows) == 0 {
		_, err := fmt.Fprintln(w, "No listener or connection on a fast path was found. You see your own processes, and root sees all.")
		return err
	}
	headings := []string{">PID", "PROCESS", "STATE", "PATH", "DEVICE", "LOCAL", "REMOTE", ">AGE", ">READ", ">WRITTEN", ">RECV-Q", ">SEND-Q", ">BLOCKED", ">MOVES"}
	if withRates {
		headings = append(headings, ">READ/S", ">WRITTEN/S")
	}
	t := newTable(headings...)
	for _, r := range l.rows {
		cells := []string{
			strconv.Itoa(r.PID), clean(r.Process), clean(r.State), clean(r.Path), cmp.Or(clean(r.Device), "-"),
			clean(r.Local), cmp.Or(clean(r.Remote), "-"), brief(r.Age),
		}
		if r.isConnection() {
			cells = append(cells, volume(float64(r.BytesRead)), volume(float64(r.BytesWritten)),
				fmt.Sprint(r.RecvQueue), fmt.Sprint(r.SendQueue), brief(r.WriteBlocked), fmt.Sprint(r.Moves))
		}
		if r.ReadRate != nil {
			cells = append(cells, volume(*r.ReadRate), volume(*r.WriteRate))
		}
		t.add(cells...)
	}
	return t.write(w)
}

func writeProcesses(w io.Writer, l *ssListing) error {
	var out strings.Builder
	for _, p := range l.processes {
		fmt.Fprintf(&out, "\n%s\n", paletteFor(w).bold(fmt.Sprintf("Process %d, %s", p.PID, clean(p.Process))))
		fmt.Fprintf(&out, "  Limits: %s\n", clean(strings.Join(p.Limits, "; ")))
		for _, f := range p.Fallbacks {
			fmt.Fprintf(&out, "  Passed over %s for %s (%d in all), last for %s %s ago: %s\n",
				clean(f.Path), clean(f.Reason), f.Count, clean(f.Addr), brief(max(l.at.Sub(f.Time), 1)), clean(f.Detail))
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func volume(bytes float64) string { return units.Bytes(int64(min(bytes, math.MaxInt64/2))) }

// brief prints a duration to about two digits, and a dash for none.
func brief(d time.Duration) string {
	switch {
	case d == 0:
		return "-"
	case d < time.Second:
		return max(d.Round(time.Millisecond), time.Millisecond).String()
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}
