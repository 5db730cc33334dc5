package main

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/doctor"
)

// testLength is how long each test of --test sends data.
const testLength = 2 * time.Second

func newDoctorCommand() *cobra.Command {
	var options doctor.Options
	cmd := &cobra.Command{
		Use:   "doctor [ADDR]",
		Short: "Say which paths work here, and what would fix the others",
		Long: `List the RDMA devices, send a byte over each path within this host, and check
libraries, permissions, ports, traffic class, memlock, cgroup limits, MTU and
the VERBLINE_ variables.

With ADDR, which is host:port or the path of a Unix socket, also dial it and say
which path that took and why not the others. Nothing is written to it. An RDMA
connection is followed by a TCP one, whose handshake shows the peer's MTU.

With --test, also send checked streams, messages and remote reads and writes over
RDMA, and open and close many connections. That takes under a minute, and the
report names the adapter, firmware and kernel, ready to paste into a bug report.
Alone, each port is tested against itself. With ADDR, the far end is
'verbline bench --listen' there, which also tests the cables and switches.

Limits and permissions are this process's, so run it as the service's user, in
its container and with its VERBLINE_ variables. The exit status is 1 if there is
a problem, or the dial or the test fails. Having no adapter is not a problem,
except for --test.`,
		Example: `  verbline doctor
  verbline doctor 192.0.2.7:9000
  verbline doctor --test
  verbline doctor --test 192.0.2.7:9000   # after 'verbline bench --listen :9000' there
  verbline doctor --json | jq '.checks[] | select(.level != "ok")'`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().DurationVar(&options.Timeout, "timeout", 10*time.Second, "give up each connection after this long")
	test := cmd.Flags().Bool("test", false, "also send checked data over RDMA, alone or to 'verbline bench --listen' at ADDR")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if options.Timeout <= 0 {
			return usagef("--timeout must be above zero")
		}
		if len(args) == 1 {
			options.Address = args[0]
			if options.Network, err = networkOf(args[0]); err != nil {
				return err
			}
		}
		status := newStatusLine(cmd.ErrOrStderr())
		if *test {
			if options.Network == "unix" {
				return usagef("--test needs the host and port of 'verbline bench --listen', since RDMA cannot reach a Unix socket")
			}
			options.TestLength = testLength
			options.TestStarting = func(name string) { status.show("testing " + name) }
		}
		node, err := verbline.Open(verbline.Config{})
		if err != nil {
			return err
		}
		defer node.Close()
		report := doctor.Examine(cmd.Context(), node, options)
		status.clear()
		if err := cmd.Context().Err(); err != nil {
			return err
		}
		if report.System != nil {
			report.System.Verbline = version()
		}
		if *asJSON {
			err = writeJSON(cmd.OutOrStdout(), report)
		} else {
			err = writeDiagnosis(cmd.OutOrStdout(), report)
		}
		if err == nil && !report.Healthy() {
			return errReported
		}
		return err
	}
	return cmd
}

func writeDiagnosis(w io.Writer, report *doctor.Report) error {
	colour := paletteFor(w)
	var tables []*table
	if report.System != nil {
		tables = append(tables, systemTable(report.System, report.Devices))
	}
	tables = append(tables, pathTable(report.Paths, colour))
	if len(report.Devices) > 0 {
		tables = append(tables, deviceTable(report.Devices, colour))
	}
	if len(report.Checks) > 0 {
		tables = append(tables, checkTable(report.Checks, colour))
	}
	if report.Dial != nil {
		tables = append(tables, dialTable(report.Dial, colour))
	}
	if report.Test != nil {
		tables = append(tables, selfTestTables(report.Test, colour)...)
	}
	for _, t := range tables {
		if err := t.write(w); err != nil {
			return err
		}
		if _, err := fmt.Fprintln(w); err != nil {
			return err
		}
	}
	_, err := fmt.Fprintln(w, verdict(report, colour))
	return err
}

// addFinding adds a row whose last cell is a cause, and one for each remedy.
func addFinding(t *table, subject, result, detail string) {
	for part := range strings.SplitSeq(clean(detail), "; ") {
		t.add(subject, result, part)
		subject, result = "", ""
	}
}

func pathTable(paths []doctor.PathReport, colour palette) *table {
	t := newTable("PATH", "WORKS", "")
	for _, p := range paths {
		works := colour.yellow("no")
		if p.Works {
			works = colour.green("yes")
		}
		addFinding(t, p.Path.String(), works, p.Detail)
	}
	return t
}

func deviceTable(devices []doctor.Device, colour palette) *table {
	t := newTable("DEVICE", "TYPE", ">PORT", "STATE", "INTERFACE", ">MTU", "ADDRESSES")
	for _, d := range devices {
		if !d.Usable {
			t.add(clean(d.Name), "-", "-", colour.red("unusable"), "-", "-", "-")
		}
		for _, p := range d.Ports {
			state, mtu := colour.red("down"), "-"
			if p.Active {
				state = colour.green("up")
			}
			if p.MTU != 0 {
				mtu = strconv.Itoa(p.MTU)
			}
			addrs := strings.Trim(fmt.Sprint(p.Addresses), "[]")
			t.add(clean(d.Name), d.Transport, strconv.Itoa(p.Number), state, cmp.Or(clean(p.Interface), "-"), mtu, cmp.Or(clean(addrs), "-"))
		}
	}
	return t
}

func checkTable(checks []doctor.Check, colour palette) *table {
	paint := map[doctor.Level]func(string) string{
		doctor.OK: colour.green, doctor.Note: colour.dim, doctor.Warning: colour.yellow, doctor.Problem: colour.red,
	}
	t := newTable("CHECK", "RESULT", "")
	for _, c := range checks {
		addFinding(t, c.Name, paint[c.Level](string(c.Level)), c.Detail)
	}
	return t
}

func dialTable(dial *doctor.Dial, colour palette) *table {
	t := newTable("DIAL", "RESULT", "")
	if dial.Path != 0 {
		t.add(dial.Path.String(), colour.green("taken"), clean(dial.Device))
	}
	for _, p := range dial.Passed {
		addFinding(t, p.Path.String(), string(p.Reason), p.Detail)
	}
	return t
}

// verdict sums the report up for whoever reads only the last lines.
func verdict(report *doctor.Report, colour palette) string {
	var working []string
	for _, p := range report.Paths {
		if p.Works {
			working = append(working, p.Path.String())
		}
	}
	count := map[doctor.Level]int{}
	for _, c := range report.Checks {
		count[c.Level]++
	}
	text := fmt.Sprintf("Working paths: %s. Problems: %d. Warnings: %d.",
		cmp.Or(strings.Join(working, ", "), "none"), count[doctor.Problem], count[doctor.Warning])
	switch d := report.Dial; {
	case d == nil:
	case d.Path == 0:
		text += "\n" + colour.red("The dial failed: ") + clean(d.Error)
	default:
		text += fmt.Sprintf("\nA dial to %s takes %s.", clean(d.Address), colour.bold(d.Path.String()))
	}
	if report.Test != nil {
		text += "\n" + selfTestVerdict(report.Test, colour)
	}
	return text
}
