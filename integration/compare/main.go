//go:build linux

// Command compare measures Verbline beside UCX, Open MPI and Go's own sockets,
// and says which targets it meets. Run it with 'make compare'.
//
// Every measurement has two fresh processes, and each round takes all the
// measurements once, in alternating order. A row compares medians, and
// sets rounds in which two CPUs shared a cache apart from the others. Peers that
// are not on PATH are left out. They listen on every interface, so all of this
// happens in a network namespace that has only loopback.
//
// A missed target is a result, and the exit status is still 0. It is 1 if a
// measurement fails.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"
)

// roleVariable tells a copy of this program what it is for.
const roleVariable = "VERBLINE_COMPARE_ROLE"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch os.Getenv(roleVariable) {
	case "":
		err = command(ctx, os.Args[1:])
	case "namespace":
		err = inNamespace(ctx, os.Args[1])
	case "worker":
		err = work(ctx, os.Stdin, os.Stdout, false)
	case "guest1":
		err = inFirstGuest(ctx, os.Args[1])
	case "guest2":
		err = inSecondGuest(ctx)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

// A plan says what to measure.
type plan struct {
	Trials  []string
	Rounds  int
	Length  time.Duration
	Profile string
}

func command(ctx context.Context, args []string) error {
	var p plan
	flags := flag.NewFlagSet("compare", flag.ExitOnError)
	pattern := flags.String("rows", "", "take only the rows whose names match this `regexp`")
	flags.IntVar(&p.Rounds, "rounds", 9, "take the median of this many rounds")
	flags.DurationVar(&p.Length, "length", 150*time.Millisecond, "the time of one measurement; slow ones take a multiple")
	flags.StringVar(&p.Profile, "profile", "", "write CPU profiles of both ends of the host's measurements to this `folder`")
	guests := flags.Bool("guests", false, "add the rows that run between two emulated guests")
	list := flags.Bool("list", false, "list the rows, and measure nothing")
	jsonFile := flags.String("json", "", "write every figure to this `file`")
	svgFile := flags.String("svg", "", "draw the rows that have a peer and a target to this `file`")
	from := flags.String("from", "", "take the figures from this JSON `file`, and measure nothing")
	_ = flags.Parse(args)

	chosen, err := regexp.Compile(*pattern)
	switch {
	case err != nil:
		return fmt.Errorf("-rows: %w", err)
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; choose rows with -rows", flags.Arg(0))
	case p.Rounds < 1 || p.Length < time.Millisecond:
		return errors.New("-rounds must be at least 1, and -length at least 1ms")
	}
	rows := slices.DeleteFunc(table(), func(r row) bool {
		return !chosen.MatchString(r.name) || r.ours.guests && !*guests && !*list && *from == ""
	})
	if len(rows) == 0 {
		return fmt.Errorf("no row matches %q; see -list, and -guests", *pattern)
	}
	if *list {
		for _, r := range rows {
			fmt.Println(r.name)
		}
		return nil
	}

	var rep report
	if *from != "" {
		rep, err = readReport(*from, chosen)
	} else {
		rep, err = measureRows(ctx, rows, p)
	}
	if err != nil {
		return err
	}
	rep.print(os.Stdout)
	return errors.Join(rep.save(*jsonFile, *svgFile), rep.failure())
}

// measureRows takes the trials that rows need and this machine can run.
func measureRows(ctx context.Context, rows []row, p plan) (rep report, err error) {
	if p.Profile != "" {
		if p.Profile, err = filepath.Abs(p.Profile); err == nil {
			err = os.MkdirAll(p.Profile, 0o777)
		}
		if err != nil {
			return rep, err
		}
	}
	if slices.ContainsFunc(trialsOf(rows), func(t *trial) bool { return t.peer == valkeyPrograms }) {
		buildValkey(ctx)
	}
	host, guests := p, p
	guests.Profile = ""
	rep = newReport(p)
	for _, t := range trialsOf(rows) {
		switch {
		case !rep.notePeer(ctx, t.peer):
		case t.guests:
			guests.Trials = append(guests.Trials, t.name)
		default:
			host.Trials = append(host.Trials, t.name)
		}
	}
	all := make(results)
	if len(host.Trials) > 0 {
		err = all.collect(namespaceCommand(ctx, host))
	}
	if len(guests.Trials) > 0 && err == nil {
		err = all.collect(guestsCommand(ctx, guests))
	}
	for _, r := range rows {
		rep.Rows = append(rep.Rows, r.verdicts(all)...)
	}
	return rep, err
}

func (p plan) encode() string {
	text, _ := json.Marshal(p)
	return string(text)
}
